"""The SDK's `ClaudeSDKClient`, as one durable run."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Self, TypeAlias, TypeVar, Unpack

import claude_agent_sdk as sdk
from claude_agent_sdk.types import SDKControlSetPermissionModeResponse

from flyteplugins.agents.core import ConfigError, RunResult
from flyteplugins.agents.core.adapter import AgentKeywords

from . import _builtin, _sdk
from ._prompts import Prompts, as_message
from ._query import check_arguments, check_loop, run_for_program

T = TypeVar("T")
_Request: TypeAlias = Callable[[sdk.ClaudeSDKClient], Awaitable[T]]

# How long `disconnect` lets a response go on, as in the SDK.
_GRACE_SECONDS = 5


class ClaudeSDKClient(sdk.ClaudeSDKClient):
    """The SDK's client, with all its `query` calls in one durable run.

    A restarted program sends the same prompts again, and gets the recorded messages of those that were answered. The
    run starts with the first prompt, which is part of its identity. It finishes when the client is disconnected with
    every prompt answered, unless an exception is why.

    Args:
        options: The SDK's options. They are never changed.
        transport: Refused. A durable run needs the CLI to be a process of its own.
        **keywords: `run_id`, `labels`, `budget`, `folder`, `tools` and the other `AgentKeywords`, as for `run_agent`.

    Example:
        ```python
        async with ClaudeSDKClient(options, run_id="chat-7") as client:
            await client.query("What is in this folder?")
            async for message in client.receive_response():
                print(message)
        ```
    """

    def __init__(
        self, options: sdk.ClaudeAgentOptions | None = None, transport: None = None, **keywords: Unpack[AgentKeywords]
    ) -> None:
        check_arguments("ClaudeSDKClient", transport, keywords)
        super().__init__(options)
        self._keywords = keywords
        self._connection: _Connection | None = None

    async def connect(self, prompt: str | AsyncIterable[dict[str, Any]] | None = None) -> None:
        """Connect, and send a prompt or start on a stream of them, if one is given."""
        check_loop("ClaudeSDKClient")
        await self.disconnect()
        self._connection = connection = _Connection(self.options, self._keywords)
        try:
            if isinstance(prompt, AsyncIterable):
                connection.start(prompt)
            elif prompt is not None:
                await self.query(prompt)
            elif self.options.cli_path and not await asyncio.to_thread(Path(self.options.cli_path).exists):
                await self.get_server_info()  # So that the SDK raises its own error now.
        except BaseException:
            await self.disconnect()
            raise

    async def query(self, prompt: str | AsyncIterable[dict[str, Any]], session_id: str = "default") -> None:
        """Send a prompt, or each of a stream of the SDK's user messages."""
        if isinstance(prompt, str):
            await self._connected.send(as_message(prompt, session_id))
            return
        async for message in prompt:
            await self._connected.send({"session_id": session_id, **message})

    async def receive_messages(self) -> AsyncIterator[sdk.Message]:
        """Yield every message until the client is disconnected. Raises the error that ends the run, if one does."""
        connection = self._connected
        while message := await connection.receive():
            yield message

    async def receive_response(self) -> AsyncIterator[sdk.Message]:
        """Yield the messages up to and including the next `ResultMessage`."""
        async for message in self.receive_messages():
            yield message
            if isinstance(message, sdk.ResultMessage):
                return

    async def interrupt(self) -> None:
        """Interrupt the response in progress. A replay ends it at the same point, whenever this is called."""
        await self._connected.interrupt()

    async def set_permission_mode(self, mode: sdk.PermissionMode) -> SDKControlSetPermissionModeResponse | None:
        """Change the permission mode."""
        return await self._connected.change(lambda client: client.set_permission_mode(mode))

    async def set_model(self, model: str | None = None) -> None:
        """Change the model for the turns that follow."""
        await self._connected.change(lambda client: client.set_model(model))

    async def toggle_mcp_server(self, server_name: str, enabled: bool) -> None:
        """Turn an MCP server on or off."""
        await self._connected.change(lambda client: client.toggle_mcp_server(server_name, enabled))

    async def reconnect_mcp_server(self, server_name: str) -> None:
        """Connect again to an MCP server that has failed."""
        await self._connected.ask(lambda client: client.reconnect_mcp_server(server_name))

    async def get_mcp_status(self) -> sdk.McpStatusResponse:
        """Return the state of each MCP server."""
        return await self._connected.ask(lambda client: client.get_mcp_status())

    async def get_context_usage(self) -> sdk.ContextUsageResponse:
        """Return how the context window is used."""
        return await self._connected.ask(lambda client: client.get_context_usage())

    async def get_server_info(self) -> dict[str, Any] | None:
        """Return the CLI's commands, output styles and capabilities."""
        return await self._connected.ask(lambda client: client.get_server_info())

    async def rewind_files(self, user_message_id: str) -> NoReturn:
        """Refused. Pass `folder=`, which records the files after each call."""
        raise ConfigError(
            "rewind_files() cannot be recorded, since a new CLI has no checkpoints of the edits that it replays. Pass "
            "folder=, and get the files of any step from `flyte agents files`."
        )

    async def stop_task(self, task_id: str) -> NoReturn:
        """Refused. Use `interrupt`."""
        raise ConfigError("stop_task() stops work in the background, which a durable run never has. Use interrupt().")

    async def disconnect(self) -> None:
        """End the CLI. If an exception is being handled, or a response is unfinished, the run stays resumable."""
        await self._close(failed=sys.exception() is not None)

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> bool:
        await self._close(failed=exc_type is not None)
        return False

    @property
    def _connected(self) -> "_Connection":
        if self._connection is None:
            raise sdk.CLIConnectionError("Not connected. Call connect() first.")
        return self._connection

    async def _close(self, *, failed: bool) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close(failed=failed)


class _Connection:
    """The run behind a connected client. It has a task of its own, so that the program's code is never within it."""

    def __init__(self, options: sdk.ClaudeAgentOptions, keywords: AgentKeywords) -> None:
        self._options = options
        self._keywords = keywords
        self._prompts = Prompts()
        self._messages = asyncio.Queue[sdk.Message | None]()
        self._run: asyncio.Task[RunResult[Any]] | None = None
        self._is_closed = False
        self._has_raised = False
        self._lock = asyncio.Lock()
        self._preview = contextlib.AsyncExitStack()
        self._preview_client: sdk.ClaudeSDKClient | None = None

    def start(self, stream: AsyncIterable[dict[str, Any]] | None = None) -> None:
        def ended(_: object) -> None:
            self._messages.put_nowait(None)
            self._prompts.notify()

        work = run_for_program(stream, self._options, self._keywords, self._prompts, self._messages.put_nowait)
        self._run = asyncio.ensure_future(work)
        self._run.add_done_callback(ended)

    async def send(self, prompt: dict[str, Any]) -> None:
        async with self._lock:
            self._check_running()
            self._prompts.add(prompt)
            if self._run is None:
                await self._preview.aclose()
                self.start()
        await self._until(lambda: self._prompts.client)

    async def receive(self) -> sdk.Message | None:
        if not self._is_closed and (message := await self._messages.get()):
            return message
        self._messages.put_nowait(None)  # For any other reader.
        if not self._is_closed and self._run and not self._run.cancelled() and self._run.exception():
            self._check_running()
        return None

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
        if self._prompts.has_first:
            await self._until(lambda: self._prompts.client)
            interrupting = asyncio.ensure_future(self._prompts.interrupt())
            try:
                await self._until(interrupting.done, also=interrupting)
                await interrupting
            finally:
                interrupting.cancel()

    async def close(self, *, failed: bool) -> None:
        self._is_closed, prompts, run = True, self._prompts, self._run
        self._messages.put_nowait(None)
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
