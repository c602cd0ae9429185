"""An open run, as an adapter uses it."""

import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from .._codec import Json, snapshot
from .._errors import AgentError, ConfigError
from .._records.paths import ROOT, StepPath
from .._records.state import PIPELINE
from .._usage import RunResult
from . import files, files_resume, lifecycle, moved
from .attempt import Attempt
from .branch import Branch
from .generated import restore_output
from .memory import Memory, Recalled, recall, remember
from .options import RunOptions
from .order import Place
from .scope import current_call
from .step import record_once

T = TypeVar("T")


class Run:
    """An open run. The adapter sends each model call and tool call through a `branch`, and ends with `finish`.

    Attributes:
        memory: The conversation so far, to put before the input; or `None` without a `memory_key`.
    """

    def __init__(self, sdk: str, attempt: Attempt, generation: int) -> None:
        self.memory: Memory | None = None
        self._sdk = sdk
        self._attempt = attempt
        self._generation = generation
        self._branches: dict[tuple[str, ...], Branch] = {}
        self._recalled: Recalled | None = None
        self._added: Memory | None = None
        self._result: RunResult[Any] | None = None
        self._stored_output: object = None

    @property
    def id(self) -> str:
        return self._attempt.run_id

    @property
    def options(self) -> RunOptions:
        return self._attempt.options

    @property
    def streaming(self) -> bool:
        """Whether somebody is waiting for text as it arrives."""
        return self._attempt.streaming

    @property
    def suspending(self) -> bool:
        """Whether the cancellation that is passing through the SDK only ends this attempt, which is no error."""
        attempt = self._attempt
        return attempt.activity.supervisor.is_stopped and not any(one.cancellation for one in attempt.with_outer())

    @property
    def leaves_pauses_to_sdk(self) -> bool:
        """Whether an SDK's own entry point should pause in the SDK's own way, and not wait at the approval gate.

        That is so unless the run has an `approval_callback` or an `on_wait`, or is in a job.
        """
        options = self.options
        return not (options.approval_callback or options._was_given("on_wait") or self._attempt.is_in_job)

    @property
    def forked(self) -> bool:
        """Whether this run is a fork, or is within one. It must then write to no session of the user's."""
        return self._attempt.forked

    @property
    def revision(self) -> int:
        """A number that stays the same over replays, and rises whenever a recorded step is redone."""
        return self._attempt.state.newest_generation

    async def once(self, name: str, read: Callable[[], Awaitable[Json]]) -> Json:
        """Return what `read` returned the first time that this run asked for `name`, so that every retry sees it."""
        return await record_once(self._attempt, ROOT.note(quote(name, safe="")), read, generation=self._generation)

    def resting(self) -> contextlib.AbstractContextManager[None]:
        """Mark a block in which the run only waits for its caller's next prompt, so that a job can be suspended."""
        return self._attempt.activity.resting()

    async def before_prompt(self, *, is_recorded: bool) -> None:
        """Call this after `resting`, before recording the next prompt or else replaying one that `is_recorded`.

        The caller may have changed the run's folder meanwhile. In a replay, that would overwrite later steps' work.
        """
        await files_resume.before_prompt(self._attempt, is_recorded=is_recorded)

    def at_end(self, callback: Callable[[], object]) -> None:
        """Call `callback` once this attempt has stopped all its work, and before another attempt can start."""
        self._attempt.resources.callback(callback)

    def track(self, keyword: str, value: object) -> None:
        """Record and restore what tools change in `value`, as in a `context`. It does not identify the caller.

        Call this before the first step. `keyword` names the object in the records and in messages.
        """
        attempt = self._attempt
        if attempt.journal and not any(value is other for other in attempt.contexts):
            # It may share parts with a context. With two users, its tracker makes records that are safe to apply after
            # that context's, as it does for an object that two runs share.
            for _ in range(2):
                attempt.context.track(attempt.resources, {keyword: value})

    def works_in(self, folder: Path) -> None:
        """Say where the run's tools work, which is where a retry looks for the files that `Branch.call` was told of."""
        self._attempt.edits.base = folder

    def relocated(self, args: Json) -> Json:
        """Return a call's arguments with the path that the run's folder has now, in place of any that it had before.

        An adapter that calls this must do so for every call. Under any other, a call that names an old path is refused.
        """
        self._attempt.relocates = True
        return moved.relocated(self._attempt, args)

    def branch(self, *names: str) -> Branch:
        """The run's main conversation or, with names that are the same in every attempt, one that runs beside it."""
        if names not in self._branches:
            self._branches[names] = Branch(self._attempt, StepPath.of_branch(*names), self._attempt.generation)
        return self._branches[names]

    def finish(self, output: T, native: object, memory: Memory | None = None) -> RunResult[T]:
        """Set the run's result. It is recorded when the `open_run` block ends without an exception.

        Args:
            output: What `run_agent` returns. If the run had finished before, it gets back, in place, the ids and times
                that a `default_factory` made then.
            native: The SDK's own result.
            memory: What the run adds to its conversation. These messages must be valid after any other run's: the
                input comes first, and each tool call has its result.
        """
        if self._sdk != PIPELINE:  # A pipeline's output is made of recorded values, and grows if steps are added.
            restore_output(self._attempt, output)
        self._added, self._stored_output = memory, output
        self._result = RunResult(output=output, usage=self._attempt.usage, run_id=self.id, native=native)
        return self._result

    async def _recall(self) -> None:
        if (key := self.options.memory_key) is not None:
            self._recalled = await recall(self._attempt, "memory", self._sdk, key, self.options.memory_window)
            self.memory = self._recalled.memory

    async def _record_result(self, place: Place) -> None:
        if self._result is None:
            raise AgentError("The adapter left `open_run` without calling `finish`.")
        await files_resume.capture_at_end(self._attempt)
        if (call := current_call.get()) and call.address.path:
            await files.hand_edits_to_outer_call(self._attempt)
        await self._attempt.edits.warn_if_missing(self.id, self._attempt.state)
        if self._recalled:
            if self._added is None:
                raise ConfigError(f"The {self._sdk} adapter keeps no memory. Leave out memory_key=.")
            await remember(self._attempt, self._recalled, self._added)
        output = snapshot(self._stored_output) if self._attempt.journal else None
        await lifecycle.record_success(self._attempt, output, await place.finish())
