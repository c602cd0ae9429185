"""Record tool calls as steps, whether they run in this process or in the CLI."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from flyteplugins.agents.core.adapter import Branch, Call, Json, Outcome

from . import _cli, _hook_output

Execute: TypeAlias = Callable[[], Awaitable[Outcome]]

# A CLI that is being killed invents results for the calls that it abandons. It exits within this many seconds.
_SHUTDOWN_SECONDS = 5


@dataclass
class AfterHooks:
    """What a replay needs to act for the hooks that ran after a call of the CLI's. It is stored with the outcome.

    Attributes:
        event: The fields of the hooks' input that describe the result. It is empty if no hook only observed.
        from_commands: The decisions of hooks from settings files and plugins, by the kind of event.
    """

    event: dict[str, Json] = field(default_factory=dict)
    from_commands: dict[str, list[Json]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._replaced: dict[str, Json] = {}

    def add(self, event: Json, output: Json) -> None:
        """Take the input and the output of one of the user's callbacks."""
        if not _hook_output.decides(output):
            names = ("hook_event_name", "tool_input", "tool_response", "error", "is_interrupt", "duration_ms")
            self.event = {name: event[name] for name in names if name in event}
        self._note_replacement(output)

    def add_command(self, kind: str, output: Json) -> None:
        if _hook_output.decides(output):
            self.from_commands.setdefault(kind, []).append(output)
        self._note_replacement(output)

    def to_json(self) -> Json:
        fields = {"event": self.event and self.event | self._replaced, "from_commands": self.from_commands}
        return {name: value for name, value in fields.items() if value}

    @property
    def replaced_result(self) -> bool:
        return bool(self._replaced)

    def _note_replacement(self, output: Json) -> None:
        # A hook may replace a result because it holds a secret, so the original is not stored.
        for name in _hook_output.specific(output).keys() & {"updatedToolOutput", "updatedMCPToolOutput"}:
            self._replaced = {"tool_response": _hook_output.specific(output)[name]}


class Step:
    """One call that the model asked for.

    A call to an in-process tool goes through `run`. A call that the CLI runs starts with `open`, from the CLI's hook,
    and lasts until the CLI reports its result. A call that never reaches a tool, because it is invalid or forbidden,
    is recorded by `ensure_recorded`, so that it fails the same way in a retry.

    Attributes:
        key: Names the call within its conversation, in the same way in every attempt.
        announced: The CLI has called the `PreToolUse` hooks, which it does only for a call that it finds valid.
        skipped: The call finished in an earlier attempt, and the CLI does not run it again.
        was_finished: The call had an outcome before this attempt came to it.
        stand_in: The CLI was given another command in place of this one, which changes only the shell's folder.
        start_folder: Where a replay must have put the shell before this call runs.
        grants: The permission updates that came of the call, or of the calls of its sub-agent.
        notices: What the hooks that ran after the call told the model.
        over: The CLI's tool has returned, or the CLI has reported that it did not run.
        move: What the call did to the shell's folder, in the form that is recorded.
        deciding: The user's `PreToolUse` hooks that have been called for it.
        reply: What our `PreToolUse` hook answers, once the CLI may go on.
        permitted: The arguments with which `can_use_tool` allowed a call that has yet to pass `builtin`'s options.
        admitted: The call has passed all that could keep it from running.
        final_input: The arguments with which the CLI ran it.
        amend: Corrects the CLI's result.
        shown: What the program got of the call besides its result. A replay of `query` yields that again.
    """

    def __init__(self, branch: Branch, call: Call, key: str) -> None:
        loop = asyncio.get_running_loop()
        self.call = call
        self.key = key
        self.announced = False
        self.skipped = False
        self.was_finished = call in branch.finished_calls()
        self.stand_in = False
        self.start_folder: Path | None = None
        self.move: Json = None
        self.grants: list[Json] = []
        self.notices: list[str] = []
        self.deciding: list[asyncio.Future[Json]] = []
        self.reply: asyncio.Future[Json] = loop.create_future()
        self.permitted: asyncio.Future[Json] = loop.create_future()
        self.admitted: asyncio.Future[None] = loop.create_future()
        self.final_input: Json = None
        self.amend: Callable[[Json], Json] | None = None
        self.shown: dict[str, Json] = {}
        self._denied = False
        self.after_hooks = AfterHooks()
        self.task: asyncio.Task[Outcome] | None = None
        self.result: asyncio.Future[Json] = loop.create_future()
        self.over: asyncio.Future[None] = loop.create_future()
        self.sub_agent: asyncio.Future[str] = loop.create_future()
        self._branch = branch
        self._runs_in_process = False
        self._ended = False
        self._reported: Json = None

    @property
    def restored(self) -> Json:
        """The recorded result to send instead of the CLI's, if the call was replayed and the CLI did not run it.

        It has the extra key `refused` if the call never reached its tool.
        """
        if self._runs_in_process or not (outcome := self._finished):
            return None
        if not (outcome.replayed or self._denied or self.amend):
            return None
        block = {"type": "tool_result", "tool_use_id": self.call.id}
        if isinstance(outcome.extra, dict):
            refused = {"refused": True} if outcome.extra.get("refused") else {}
            return {**block, **_error_flag(outcome.extra), **refused, "content": outcome.value}
        return {**block, "content": outcome.text, "is_error": outcome.failed}

    @property
    def running(self) -> bool:
        """Whether the CLI has begun the call, and has not yet reported its result."""
        return bool(self.task and not self.task.done() and not self._runs_in_process and not self._reported)

    @property
    def _finished(self) -> Outcome | None:
        return self.task.result() if self.task and self.task.done() and not self.task.cancelled() else None

    @property
    def has_outcome(self) -> bool:
        return self._finished is not None

    @property
    def used_model(self) -> bool:
        """Whether the call has finished and made model requests, as a sub-agent does."""
        return bool(self._finished and self._finished.tokens.requests)

    @property
    def has_ended(self) -> bool:
        """Whether the call's tool returned, as opposed to being refused or interrupted."""
        return self._ended

    def recorded(self, name: str, default: Json) -> Json:
        """Return one of the values that are recorded beside the result, if the call has finished."""
        outcome = self._finished
        return outcome.extra.get(name, default) if outcome and isinstance(outcome.extra, dict) else default

    async def run(self, execute: Execute) -> Outcome:
        self._runs_in_process = True
        try:
            return await self._start(execute, writes=True)
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            return Outcome(value="The call was interrupted.", failed=True)  # By `abandon`. The CLI no longer listens.

    async def replay(self) -> Outcome:
        """Return the outcome of a call that `was_finished`."""
        return await (self.task or self._start(self.outcome))

    async def deny(self, outcome: Outcome) -> None:
        """Record `outcome` as the result of a call that may not run."""
        self._denied = True
        await self._start(lambda: asyncio.sleep(0, outcome))

    async def open(self, execute: Execute, writes: bool | Sequence[Path]) -> bool:
        """Start the step, and return whether the CLI may go on with the call.

        `execute` calls `admit` and waits for `result`, or else returns an outcome in place of the tool's.
        """
        task = self.task if self.task and self.was_finished else self._start(execute, writes=writes)
        await asyncio.wait([task, self.reply], return_when=asyncio.FIRST_COMPLETED)
        if self.reply.done():
            return True
        outcome = task.result()
        self._denied = not outcome.replayed
        # A skill that used tokens ran as a sub-agent.
        if self.call.name in _cli.CLI_STATE_TOOLS and not outcome.failed and not outcome.tokens.requests:
            return True
        self.skip(outcome)
        return False

    def release(self, reply: Json) -> None:
        """Let our `PreToolUse` hook answer."""
        if not self.reply.done():
            self.reply.set_result(reply)

    def admit(self, reply: Json) -> None:
        """Let the CLI run the call."""
        self.release(reply)
        self.admitted.set_result(None)

    async def await_admission(self, args: Json) -> Outcome | None:
        """Pass on the arguments that `can_use_tool` allowed. Returns the call's outcome if it still may not run."""
        assert self.task is not None
        self.permitted.set_result(args)
        either: list[asyncio.Future[Json]] = [self.task, self.admitted]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if self.admitted.done():
            return None
        self._denied = True
        return self.task.result()

    def abandon(self) -> None:
        """Stop a call that an interrupt has cut short, unless it only waits for the CLI's result."""
        if self.task and not self._ended and (self._runs_in_process or not self.admitted.done()):
            self.task.cancel()

    def skip(self, outcome: Outcome) -> None:
        """Note that the CLI does not run this finished call, and load what a replay must do in its place."""
        extra = outcome.extra if isinstance(outcome.extra, dict) else {}
        self.skipped, self.after_hooks = True, AfterHooks(**extra.get("hooks", {}))
        self.grants = extra.get("grants", [])

    def end(self, args: Json) -> None:
        """Note that the CLI's tool has returned, after a call with `args`."""
        self._ended, self.final_input = True, args
        self._note_over()

    def report(self, block: Json) -> None:
        """Take the result block that the CLI reported for the call."""
        self._reported = block
        self._note_over()
        if self._ended:
            self._accept(block)
        elif self.task and not self.task.done():
            asyncio.get_running_loop().call_later(_SHUTDOWN_SECONDS, self._accept, block)

    async def wait_until_recorded(self) -> None:
        """If the call has ended, wait until its outcome is recorded."""
        if self.task and self._ended:
            # The timeout is for a CLI that holds a result back until a later call has started.
            await asyncio.wait([self.task], timeout=_SHUTDOWN_SECONDS)
            _ = self._finished

    async def ensure_recorded(self, block: Json) -> Json:
        """Record the outcome, now that the CLI is about to send it as `block`. Returns `restored`."""
        if block and not self._reported:
            self._reported = {**block, "content": _cli.split_reminders(block.get("content", ""))[0]}
        if self._reported:
            self._accept(self._reported)
        elif self.task:
            self.task.cancel()
        if self.task:
            await asyncio.wait([self.task])
        if self._reported and not self._finished:
            self._runs_in_process = False
            await self._start(self.outcome)
        return self.restored

    async def outcome(self) -> Outcome:
        block = await asyncio.shield(self.result)
        extra = _error_flag(block)
        if not self._ended:
            extra["refused"] = True
        if self.move is not None:
            extra["move"] = self.move
        if self.grants:
            extra["grants"] = self.grants
        if hooks := self.after_hooks.to_json():
            extra["hooks"] = hooks
        if self.shown:
            extra["shown"] = self.shown
        content = block.get("content") or ""
        return Outcome(
            value=self.amend(content) if self.amend else content, failed=bool(block.get("is_error")), extra=extra
        )

    def _note_over(self) -> None:
        if not self.over.done():
            self.over.set_result(None)

    def _accept(self, block: Json) -> None:
        if not self.result.done():
            self.result.set_result(block)

    def _start(self, execute: Execute, *, writes: bool | Sequence[Path] = False) -> asyncio.Task[Outcome]:
        self.task = asyncio.ensure_future(self._branch.call(self.call, execute, writes=writes))
        return self.task


def _error_flag(block: Json) -> dict[str, Json]:
    return {"is_error": block["is_error"]} if block.get("is_error") is not None else {}
