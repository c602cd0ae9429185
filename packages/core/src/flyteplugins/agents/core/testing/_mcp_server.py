"""The suite's MCP server. Run as a script it speaks stdio, so it imports nothing of ours: that would slow its start."""

import asyncio
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

_SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}


def make(ledger_port: int, folder: Path) -> Server[Any]:
    """`folder` has the log of what the server saw. A file `reversed` in it reverses the order of the tools."""

    async def list_tools(*_: object) -> types.ListToolsResult:
        note(folder, "list")
        names = sorted(["ship", "track"], reverse=(folder / "reversed").exists())
        tools = [types.Tool(name=name, description=f"{name} an order", input_schema=_SCHEMA) for name in names]
        return types.ListToolsResult(tools=tools)

    async def call_tool(_: object, call: types.CallToolRequestParams) -> types.CallToolResult:
        reader, writer = await asyncio.open_connection("127.0.0.1", ledger_port)
        report = {"tool": call.name, "args": call.arguments, "pid": os.getpid(), "action": None}
        writer.write(json.dumps(report).encode() + b"\n")
        count = (await reader.readline()).decode().strip()
        writer.close()
        text = f"{call.name} #{count} done" if count else "The run has crashed."
        return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=not count)

    return Server("warehouse", on_list_tools=list_tools, on_call_tool=call_tool)


def note(folder: Path, line: str) -> None:
    with (folder / "log").open("a") as log:
        print(line, file=log)


def noting_tokens(app: Callable[..., Any], folder: Path) -> Callable[..., Any]:
    async def serve(scope: dict[str, Any], *channels: object) -> None:
        if scope["type"] == "http":
            note(folder, dict(scope["headers"]).get(b"authorization", b"").decode())
        await app(scope, *channels)

    return serve


async def main(ledger_port: int, folder: Path) -> None:
    note(folder, "start")
    server = make(ledger_port, folder)
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), Path(sys.argv[2])))
