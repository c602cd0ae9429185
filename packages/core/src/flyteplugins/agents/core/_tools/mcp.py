"""An MCP server's tools, over one connection."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from .._codec import dumps
from .._errors import AgentError, require_extra
from .._run.outcome import Outcome
from .._run.steps import Call
from .function import Function

if TYPE_CHECKING:
    import mcp
    from flyte.ai.agents import MCPServerSpec


@contextlib.asynccontextmanager
async def mcp_functions(spec: "MCPServerSpec", server: object = None) -> AsyncIterator[list[Function]]:
    """The tools of the server that `spec` describes, or of an in-process `server`, sorted by name."""
    require_extra("agent", "mcp")
    ready: asyncio.Future[list[Function]] = asyncio.get_running_loop().create_future()
    done = asyncio.Event()

    # In a task of its own, since the client's task groups would wrap the run's exceptions.
    async def hold() -> None:
        async with contextlib.AsyncExitStack() as stack:
            client = await _connect(stack, spec, server)
            ready.set_result([_function(client, spec, tool) for tool in await _listed(client, spec)])
            await done.wait()

    holding = asyncio.ensure_future(hold())
    try:
        either: list[asyncio.Future[Any]] = [ready, holding]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            raise _lost(spec, holding.exception()) from holding.exception()
        yield ready.result()
    finally:
        done.set() if ready.done() else holding.cancel()
        await asyncio.gather(holding, return_exceptions=True)


async def _connect(stack: contextlib.AsyncExitStack, spec: "MCPServerSpec", server: Any) -> "mcp.Client":
    import httpx2
    import mcp
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamable_http_client

    if server is None and spec.command:
        server = mcp.StdioServerParameters(command=spec.command[0], args=spec.command[1:], env=spec.env)
    elif server is None and spec.transport == "sse":
        server = sse_client(spec.url or "", headers=spec.headers)
    elif server is None:
        http = httpx2.AsyncClient(headers=spec.headers, timeout=httpx2.Timeout(30, read=None))
        server = streamable_http_client(spec.url or "", http_client=await stack.enter_async_context(http))
    return await stack.enter_async_context(mcp.Client(server))


async def _listed(client: "mcp.Client", spec: "MCPServerSpec") -> "list[mcp.types.Tool]":
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        tools += (page := await client.list_tools(cursor=page.next_cursor)).tools
    wanted = [tool for tool in tools if spec.tool_filter is None or tool.name in spec.tool_filter]
    return sorted(wanted, key=lambda tool: tool.name)


def _function(client: "mcp.Client", spec: "MCPServerSpec", tool: "mcp.types.Tool") -> Function:
    import mcp

    async def invoke(call: Call, _: object) -> Outcome:
        if not isinstance(call.args, dict):
            return Outcome(value=f"Invalid arguments for `{call.name}`: send one JSON object.", failed=True)
        try:
            result = await client.call_tool(tool.name, call.args)
        except mcp.MCPError as error:
            if error.code in (mcp.types.CONNECTION_CLOSED, mcp.types.REQUEST_TIMEOUT):
                raise _lost(spec, error) from error
            return Outcome(value=str(error), failed=True)
        if tool.output_schema and result.structured_content is not None and not result.is_error:
            # The text parts only repeat the structured result, but a resource adds to it.
            resources = [_text(part) for part in result.content if part.type in ("resource", "resource_link")]
            structured = result.structured_content
            return Outcome(value="\n".join([dumps(structured), *resources]) if resources else structured)
        if not result.content and result.structured_content is not None:
            return Outcome(value=result.structured_content, failed=bool(result.is_error))
        return Outcome(value="\n".join(map(_text, result.content)), failed=bool(result.is_error))

    return Function(
        name=spec.tool_prefix + tool.name,
        description=tool.description or "",
        parameters=tool.input_schema,
        returns=tool.output_schema or {"type": "string"},
        invoke=invoke,
    )


def _text(part: "mcp.types.ContentBlock") -> str:
    if part.type == "text":
        return part.text
    if part.type == "resource_link":
        return f"[Link to the resource {part.name}: {part.uri}] {part.description or ''}".rstrip()
    if part.type != "resource":
        return f"[{part.type} left out]"
    text = getattr(part.resource, "text", "[binary content left out]")
    return f"[Resource {part.resource.uri}]\n{text}"


def _lost(spec: "MCPServerSpec", error: BaseException | None) -> AgentError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return AgentError(f"The MCP server {spec.name!r} cannot be reached ({error!r}). Check it, and run again.")
