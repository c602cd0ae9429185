"""An external MCP server over HTTP. It runs in the harness, so it outlives every kill."""

import asyncio
import contextlib
import random
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

ATTEMPT_HEADER = "x-attempt"
_SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}


@contextlib.contextmanager
def serving(on_call: Callable[[str, int], None]) -> Iterator[str]:
    """Give the server's URL. `on_call` gets each call's order, and the number of the attempt that sent it."""
    import uvicorn
    from mcp import types
    from mcp.server.lowlevel import Server

    async def list_tools(*_: object) -> types.ListToolsResult:
        tools = [types.Tool(name=name, description=name, input_schema=_SCHEMA) for name in ("ship", "track")]
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: Any, call: types.CallToolRequestParams) -> types.CallToolResult:
        order, attempt = (call.arguments or {})["order"], int(context.request.headers[ATTEMPT_HEADER])
        on_call(order, attempt)
        await asyncio.sleep(random.uniform(0, 0.03))
        return types.CallToolResult(content=[types.TextContent(type="text", text=f"<{order}#{attempt}>")])

    app = Server("warehouse", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=0))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            thread.join(10)
