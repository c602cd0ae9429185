"""An external MCP server, over HTTP or stdio. It runs in the harness, so it outlives every kill."""

import asyncio
import contextlib
import random
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from flyteplugins.agents.core.testing import McpServer

if TYPE_CHECKING:
    from mcp.server.lowlevel import Server

# Gets each call's order, and the number of the attempt that sent it.
OnCall: TypeAlias = Callable[[str, int], None]

_ATTEMPT_HEADER = "x-attempt"
_SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}


def serving(on_call: OnCall, *, stdio: bool) -> contextlib.AbstractContextManager[int]:
    """Give the port to pass to `address`."""
    return _over_stdio(on_call) if stdio else _over_http(on_call)


def address(port: int, attempt: int, *, stdio: bool) -> McpServer:
    """How an attempt reaches the server."""
    if stdio:
        relay = str(Path(__file__).with_name("relay.py"))
        return McpServer(command=sys.executable, args=["-I", "-S", relay, str(port), str(attempt)])
    return McpServer(url=f"http://127.0.0.1:{port}/mcp", headers={_ATTEMPT_HEADER: str(attempt)})


def _server(on_call: OnCall, attempt_of: Callable[[Any], str]) -> "Server[Any]":
    from mcp import types
    from mcp.server.lowlevel import Server

    async def list_tools(*_: object) -> types.ListToolsResult:
        tools = [types.Tool(name=name, description=name, input_schema=_SCHEMA) for name in ("ship", "track")]
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: Any, call: types.CallToolRequestParams) -> types.CallToolResult:
        order, attempt = (call.arguments or {})["order"], int(attempt_of(context))
        on_call(order, attempt)
        await asyncio.sleep(random.uniform(0, 0.03))
        return types.CallToolResult(content=[types.TextContent(type="text", text=f"<{order}#{attempt}>")])

    return Server("warehouse", on_list_tools=list_tools, on_call_tool=call_tool)


@contextlib.contextmanager
def _over_http(on_call: OnCall) -> Iterator[int]:
    import uvicorn

    app = _server(on_call, lambda context: context.request.headers[_ATTEMPT_HEADER]).streamable_http_app()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=0))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(10)


@contextlib.contextmanager
def _over_stdio(on_call: OnCall) -> Iterator[int]:
    import anyio
    from mcp.server.stdio import stdio_server

    async def serve(relay: socket.socket) -> None:
        with relay.makefile("r") as incoming, relay.makefile("w") as outgoing:
            attempt = incoming.readline()
            server = _server(on_call, lambda _: attempt)
            async with stdio_server(anyio.wrap_file(incoming), anyio.wrap_file(outgoing)) as (read, write):
                await server.run(read, write, server.create_initialization_options())

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            try:
                asyncio.run(serve(self.request))
            except* (ConnectionError, anyio.BrokenResourceError):
                pass  # Its attempt has been killed.

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield listener.server_address[1]
        finally:
            listener.shutdown()
