"""The run behind a connected `ClaudeSDKClient`."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import claude_agent_sdk as sdk

from flyteplugins.agents.core import RunResult
from flyteplugins.agents.core.adapter import AgentKeywords

from . import _builtin, _sdk
from ._inbox import Inbox
from ._prompts import Prompts
from ._query import run_for_program

T = TypeVar("T")
_Request: TypeAlias = Callable[[sdk.ClaudeSDKClient], Awaitable[T]]

# How long `disconnect` lets a response go on, as in the SDK.
_GRACE_SECONDS = 5


class Connection:
    """Starts the run at the first prompt, in a task of its own, so that the program's code is never within it."""

    def __init__(self, options: sdk.ClaudeAgentOptions, keywords: AgentKeywords) -> None:
        self._options = options
        self._keywords = keywords
        self._prompts = Prompts()
        self.inbox = Inbox(self._prompts.notify)
        self._prompts.hold_messages = self.inbox.hold
        self._run: asyncio.Task[RunResult[Any]] | None = None
        self._is_closed = False
        self._has_raised = False
        self._lock = asyncio.Lock()
        self._preview = contextlib.AsyncExitStack()
        self._preview_client: sdk.ClaudeSDKClient | None = None

    async def start(self, stream: AsyncIterable[dict[str, Any]] | None = None) -> None:
        """Start the run. Its prompts come from `stream` or from `send`."""
        work = run_for_program(stream, self._options, self._keywords, self._prompts, self.inbox.put)
        self._run = asyncio.ensure_future(work)
        self._run.add_done_callback(lambda _: self.inbox.release_all())

    async def send(self, prompt: dict[str, Any]) -> None:
        async with self._lock:
            self._check_running()
            is_durable = self._keywords.get("durable", True)  # If not, only the run knows whether it uses the gateway.
            self._prompts.add(prompt, check_command=is_durable and not self._options.verbatim_prompts)
            if self._run is None:
                await self._preview.aclose()
                await self.start()
        await self._until(lambda: self._prompts.client)

    async def wait_for_message(self) -> bool:
        """Wait until a message is unread, and return `False` if no more will come. Raises what has ended the run."""
        unread = self.inbox.unread
        await self._prompts.until(lambda: unread or self._is_closed or (self._run and self._run.done()))
        if self._is_closed:
            return False
        if not unread and self._run and not self._run.cancelled() and self._run.exception():
            self._check_running()
        return bool(unread)

    async def ask(self, request: _Request[T]) -> T:
        """Make a request of the run's CLI or, before the first prompt, of one that is started only for that."""
        async with self._lock:
            if self._run is None or not self._prompts.has_first:
                if self._preview_client is None:
                    self._preview_client = await self._preview.enter_async_context(_preview(self._options))
                return await request(self._preview_client)
        await self._until(lambda: self._prompts.client)
        assert self._prompts.client is not None
        return await request(self._prompts.client)

    async def change(self, request: _Request[T]) -> T:
        """As `ask`, for a request that the run's CLI must get too."""
        is_early = not self._prompts.has_first
        answer = await self.ask(request)
        self._prompts.setup += [request] if is_early else []
        return answer

    async def interrupt(self) -> None:
        if self._prompts.has_first and not self.inbox.release():
            self._prompts.note_interrupt()
            await self._until(lambda: self._prompts.client)
            interrupting = asyncio.ensure_future(self._prompts.interrupt())
            try:
                await self._until(interrupting.done, also=interrupting)
                await interrupting
            finally:
                interrupting.cancel()

    async def close(self, *, failed: bool) -> None:
        """End the CLI. The run finishes unless the program has `failed` or a response is still unfinished."""
        self._is_closed, prompts, run = True, self._prompts, self._run
        prompts.notify()
        try:
            await self._preview.aclose()
            if run and not failed and prompts.has_first:
                prompts.close()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_GRACE_SECONDS):
                        await prompts.until(lambda: prompts.is_idle or run.done())
                    await asyncio.wait([run])
        finally:
            if run:
                run.cancel()
                await asyncio.gather(run, return_exceptions=True)
        error = run.exception() if run and not run.cancelled() else None
        # The program has had a failed response as a `ResultMessage`, and the SDK raises nothing more.
        if error and not (failed or self._has_raised or isinstance(error, sdk.ResultError)):
            raise error

    async def _until(self, condition: Callable[[], object], also: asyncio.Future[None] | None = None) -> None:
        """Wait for something of the run's, or raise what has ended it."""
        if also:
            also.add_done_callback(lambda _: self._prompts.notify())
        await self._prompts.until(lambda: condition() or (self._run and self._run.done()))
        self._check_running()

    def _check_running(self) -> None:
        if self._run and self._run.done():
            self._has_raised = True
            raise (not self._run.cancelled() and self._run.exception()) or sdk.CLIConnectionError("The run has ended.")


def _preview(options: sdk.ClaudeAgentOptions) -> contextlib.AbstractAsyncContextManager[sdk.ClaudeSDKClient]:
    """Start a CLI that gets no prompt and writes to no session."""
    flags = options.extra_args | {"no-session-persistence": None}
    resumed = None if options.session_store else options.resume
    options = replace(
        _builtin.add_to(options, ())[0], extra_args=flags, resume=resumed, session_id=None, session_store=None
    )
    return _sdk.client(_sdk.Control(), replace(options, continue_conversation=False, fork_session=False))
