"""Which captures stop counting in a retry, because their steps will run again."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .._folder import tree
from .._folder.history import Capture, History, StepKey, Steps, call_of, work_of
from .._journal import questions
from .._records.entries import CallFinished, Entry, UnsafeResolved, UnsafeStarted, Value
from .attempt import Attempt


@dataclass
class Unfinished:
    """What the logs say of the steps that earlier attempts left unfinished.

    Attributes:
        dropped: The captures that no longer count, since their steps will run again.
        postponed: Those of them that are of finished steps, within a call that had changed files before them.
        unsafe: The steps down to a call that is not retry-safe, if one was interrupted and may not simply run again.
    """

    attempt: Attempt
    dropped: list[Capture] = field(default_factory=list)
    postponed: list[Capture] = field(default_factory=list)
    unsafe: Steps = ()
    _logs: dict[str, list[Entry]] = field(default_factory=dict)

    async def find(self, history: History) -> None:
        is_redone = starts_anew(self.attempt, history)
        for capture in (one for one in history.standing() if one.steps):
            if is_redone or await self.runs_again(capture.steps):
                self.dropped.append(capture)
            elif any(one.steps[-1] in capture.steps for one in self.dropped) and not self.is_unsafe(capture.steps):
                self.dropped.append(capture)
                self.postponed.append(capture)

    def is_unsafe(self, steps: Steps) -> bool:
        return bool(self.unsafe) and self.unsafe[-1] in steps

    async def runs_again(self, steps: Steps) -> bool:
        """Whether the last of these steps has no result, and its work is to be undone."""
        call = call_of(steps)
        if not steps or (call and not self.attempt.state.open_calls.get(call)):
            return False
        for count, step in enumerate(steps, 1):
            if await self._has_result(step):
                return False
            if await self._is_outcome_unknown(step):
                self.unsafe = steps[:count]
                return False
        return True

    async def _has_result(self, step: StepKey) -> bool:
        results = (entry for entry in await self._log(step.run) if isinstance(entry, CallFinished | Value))
        return any((entry.path, entry.generation) == step[1:] for entry in results)

    async def _is_outcome_unknown(self, step: StepKey) -> bool:
        """Whether a tool that is not retry-safe has started in this step, and nobody has said that it may run again."""
        entries = (entry for entry in await self._log(step.run) if isinstance(entry, UnsafeStarted | UnsafeResolved))
        for entry in {entry.path: entry for entry in entries if entry.path.parent == step.path}.values():
            answer = vars(entry)
            if isinstance(entry, UnsafeStarted):
                answer = await questions.answer_to(self.attempt.stores.shared.records, entry.id) or {}
            if not answer.get("retry"):
                return True
        return False

    async def _log(self, run: str) -> list[Entry]:
        if run not in self._logs:
            attempt = self.attempt
            assert attempt.journal
            entries = (await attempt.journal.read(run or attempt.run_id)).entries
            self._logs[run] = entries or (await attempt.stores.shared.read(run)).entries
        return self._logs[run]


def starts_anew(attempt: Attempt, history: History) -> bool:
    """Whether `on_drift="rerun"` has started the whole run anew since its last capture."""
    return attempt.generation > history.captures[-1].entry.generation


def mixed_files(history: History, dropped: Sequence[Capture]) -> set[str]:
    """The files in which the work of an unfinished call lies under later work that stands."""
    numbers, half_done, mixed = {one.number for one in dropped}, set[str](), set[str]()
    for capture in history.standing():
        if capture.number in numbers:
            half_done |= {path for path in work_of([capture]) if not tree.is_ignored(capture.changes[path])}
        else:
            mixed |= {path for path in half_done & capture.changes.keys() if tree.content_key(capture.changes[path])}
    return mixed
