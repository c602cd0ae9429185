"""The SDK's `ClaudeSDKClient`, as one durable run."""

import shutil
import sys
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any, Self, Unpack

import claude_agent_sdk as sdk
from claude_agent_sdk.types import SDKControlSetPermissionModeResponse

from flyteplugins.agents.core.adapter import AgentKeywords, unrecordable

from . import _refusals, _trio_program
from ._connection import Connection
from ._prompts import as_message
from ._query import check_arguments
from ._trio import on_asyncio

_INSTEAD_OF_STOP = "A replay could not stop the task at the same point. Use interrupt()."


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
        self._connection: Connection | None = None

    async def connect(self, prompt: str | AsyncIterable[dict[str, Any]] | None = None) -> None:
        """Connect, and send a prompt or start on a stream of them, if one is given."""
        options, keywords = _trio_program.adapt(self.options, self._keywords)
        _refusals.check_checkpointing(options, keywords)
        await self.disconnect()
        self._connection = connection = Connection(options, keywords)
        try:
            if isinstance(prompt, AsyncIterable):
                await on_asyncio(connection.start(_trio_program.adapt_prompt(prompt)))
            elif prompt is not None:
                await self.query(prompt)
            elif self.options.cli_path and not shutil.which(self.options.cli_path):
                await self.get_server_info()  # So that the SDK raises its own error now.
        except BaseException:
            await self.disconnect()
            raise

    async def query(self, prompt: str | AsyncIterable[dict[str, Any]], session_id: str = "default") -> None:
        """Send a prompt, or each of a stream of the SDK's user messages."""
        if isinstance(prompt, str):
            await on_asyncio(self._connected.send(as_message(prompt, session_id)))
            return
        async for message in prompt:
            await on_asyncio(self._connected.send({"session_id": session_id, **message}))

    async def receive_messages(self) -> AsyncIterator[sdk.Message]:
        """Yield every message until the client is disconnected. Raises the error that ends the run, if one does."""
        connection = self._connected
        while await on_asyncio(connection.wait_for_message()):
            if connection.inbox.unread:  # Under trio, another reader may have been quicker.
                yield connection.inbox.unread.popleft()

    async def receive_response(self) -> AsyncIterator[sdk.Message]:
        """Yield the messages up to and including the next `ResultMessage`."""
        async for message in self.receive_messages():
            yield message
            if isinstance(message, sdk.ResultMessage):
                return

    async def interrupt(self) -> None:
        """Interrupt the response in progress. A replay ends it at the same point."""
        await on_asyncio(self._connected.interrupt())

    async def set_permission_mode(self, mode: sdk.PermissionMode) -> SDKControlSetPermissionModeResponse | None:
        """Change the permission mode."""
        return await on_asyncio(self._connected.change(lambda client: client.set_permission_mode(mode)))

    async def set_model(self, model: str | None = None) -> None:
        """Change the model for the turns that follow."""
        await on_asyncio(self._connected.change(lambda client: client.set_model(model)))

    async def toggle_mcp_server(self, server_name: str, enabled: bool) -> None:
        """Turn an MCP server on or off."""
        await on_asyncio(self._connected.change(lambda client: client.toggle_mcp_server(server_name, enabled)))

    async def reconnect_mcp_server(self, server_name: str) -> None:
        """Connect again to an MCP server that has failed."""
        await on_asyncio(self._connected.ask(lambda client: client.reconnect_mcp_server(server_name)))

    async def get_mcp_status(self) -> sdk.McpStatusResponse:
        """Return the state of each MCP server."""
        return await on_asyncio(self._connected.ask(lambda client: client.get_mcp_status()))

    async def get_context_usage(self) -> sdk.ContextUsageResponse:
        """Return how the context window is used."""
        return await on_asyncio(self._connected.ask(lambda client: client.get_context_usage()))

    async def get_server_info(self) -> dict[str, Any] | None:
        """Return the CLI's commands, output styles and capabilities."""
        return await on_asyncio(self._connected.ask(lambda client: client.get_server_info()))

    async def rewind_files(self, user_message_id: str) -> None:
        """Put the edited files back as they were at a prompt. Refused unless the client has `durable=False`."""
        self._refuse_if_durable("rewind_files()", _refusals.INSTEAD_OF_REWIND)
        await on_asyncio(self._connected.ask(lambda client: client.rewind_files(user_message_id)))

    async def stop_task(self, task_id: str) -> None:
        """Stop a task of the CLI's. Refused unless the client has `durable=False`."""
        self._refuse_if_durable("stop_task()", _INSTEAD_OF_STOP)
        await on_asyncio(self._connected.ask(lambda client: client.stop_task(task_id)))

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
    def _connected(self) -> Connection:
        if self._connection is None:
            raise sdk.CLIConnectionError("Not connected. Call connect() first.")
        return self._connection

    def _refuse_if_durable(self, what: str, instead: str) -> None:
        if self._keywords.get("durable", True):
            raise unrecordable(what, instead)

    async def _close(self, *, failed: bool) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await on_asyncio(connection.close(failed=failed), shield=True)
