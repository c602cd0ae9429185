"""Record tool calls as steps, whether they run in this process or in the CLI."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from flyteplugins.agents.core.adapter import Branch, Call, Json, Outcome

from . import _cli

Execute: TypeAlias = Callable[[], Awaitable[Outcome]]

# A CLI that is being killed invents results for the calls that it abandons. It exits within this many seconds.
_SHUTDOWN_SECONDS = 5


class Step:
    """One call that the model asked for.

    A call to an in-process tool goes through `run`. A call that the CLI runs starts with `open`, from the CLI's hook,
    and lasts until the CLI reports its result. A call that never reaches a tool, because it is invalid or forbidden,
    is recorded by `ensure_recorded`, so that it fails the same way in a retry.
    """

    def __init__(self, branch: Branch, call: Call) -> None:
        loop = asyncio.get_running_loop()
        self.call = call
        self.task: asyncio.Task[Outcome] | None = None
        self.result: asyncio.Future[Json] = loop.create_future()
        self.sub_agent: asyncio.Future[str] = loop.create_future()
        self._branch = branch
        self._runs_in_process = False
        self._ended = False
        self._reported: Json = None

    @property
    def restored(self) -> Json:
        """The recorded result to send instead of the CLI's, if the call was replayed and the CLI did not run it."""
        if self._runs_in_process or not self._finished or not (outcome := self._finished).replayed:
            return None
        block = {"type": "tool_result", "tool_use_id": self.call.id}
        if isinstance(outcome.extra, dict):
            return {**block, **outcome.extra, "content": outcome.value}
        return {**block, "content": outcome.text, "is_error": outcome.failed}

    @property
    def _finished(self) -> Outcome | None:
        return self.task.result() if self.task and self.task.done() and not self.task.cancelled() else None

    async def run(self, execute: Execute) -> Outcome:
        self._runs_in_process = True
        return await self._start(execute)

    async def open(self, execute: Execute) -> bool:
        """Start the step, and return whether the CLI may run the tool. If it may, `execute` waits for `result`."""
        live = asyncio.get_running_loop().create_future()

        async def started() -> Outcome:
            live.set_result(None)
            return await execute()

        task = self._start(started)
        await asyncio.wait([task, live], return_when=asyncio.FIRST_COMPLETED)
        if live.done():
            return True
        # A skill that used tokens ran as a sub-agent.
        return self.call.name in _cli.CLI_STATE_TOOLS and not task.result().failed and not task.result().tokens.requests

    def end(self) -> None:
        """Note that the CLI's tool has returned."""
        self._ended = True

    def report(self, block: Json) -> None:
        """Take the result block that the CLI reported for the call."""
        self._reported = block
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
        flags = {"is_error": block["is_error"]} if block.get("is_error") is not None else {}
        return Outcome(value=block.get("content") or "", failed=bool(block.get("is_error")), extra=flags)

    def _accept(self, block: Json) -> None:
        if not self.result.done():
            self.result.set_result(block)

    def _start(self, execute: Execute) -> asyncio.Task[Outcome]:
        self.task = asyncio.ensure_future(self._branch.call(self.call, execute))
        return self.task
