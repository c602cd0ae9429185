"""Turn functions and Flyte tasks into the SDK's tools, and record the calls to in-process MCP servers."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any, TypeAlias, Unpack, overload

from claude_agent_sdk import SdkMcpTool
from mcp.server import Server
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import Call, Json, Outcome, Tool, ToolFactory

from . import _cli, _trio
from ._calls import Execute
from ._keywords import ToolKeywords

RunInProcess: TypeAlias = Callable[[Call, Execute], Awaitable[Outcome]]

# Higher than the length at which core cuts a result. Beyond this limit, the CLI gives the model a file's path instead.
_RESULT_LIMIT = 250_000
_WHOLE_RESULT = "mcp"
# The SDK's server turns any exception into a tool error, so our tools also put one that must fail the attempt here.
_faults: ContextVar[list[Exception]] = ContextVar("flyteplugins.agents.claude.faults")


@overload
def tool(func: Callable[..., Any], **options: Unpack[ToolKeywords]) -> SdkMcpTool[Any]: ...
@overload
def tool(func: None = None, **options: Unpack[ToolKeywords]) -> Callable[[Callable[..., Any]], SdkMcpTool[Any]]: ...
def tool(func: Callable[..., Any] | None = None, **options: Unpack[ToolKeywords]) -> Any:
    """Make an `SdkMcpTool` from a Flyte task or any callable. Use it bare, with options, or as a call.

    Args:
        func: A task runs as a child action, with its own container, resources and retries.
        **options: `name`, `description`, `params`, `requires_approval`, `retry_safe` and `on_replay`, as under every
            SDK. Also the SDK's `annotations`. Calls in one turn run side by side only with `readOnlyHint`.

    Raises:
        ConfigError: `func` is a tool already, or its signature cannot be shown to a model.

    Example:
        ```python
        @tool(requires_approval=True)
        async def refund(order: str) -> str: ...
        ```
    """
    return tool_factory.tool(func, **options)


def _make_tool(func: Callable[..., Any], options: dict[str, Any]) -> SdkMcpTool[Any]:
    annotations = options.pop("annotations", None)
    core_tool = Tool(func, **options)
    # The SDK reads a schema that has no `properties` as a mapping of names to types.
    made = SdkMcpTool(
        core_tool.name,
        core_tool.description,
        {"properties": {}, **core_tool.parameters},
        _Handler(core_tool, is_async=is_async(func) or is_async(options.get("requires_approval"))),
        annotations,
    )
    core_tool.expose(made)
    return made


tool_factory = ToolFactory(make=_make_tool, sdk_types=(SdkMcpTool,), name_of=lambda made: made.name)


def core_tool_of(made: SdkMcpTool[Any]) -> Tool | None:
    """Return core's `Tool` for an SDK tool that `tool` made, or `None` for any other."""
    return made.handler.tool if isinstance(made.handler, _Handler) else None


def is_async(func: object) -> bool:
    return inspect.iscoroutinefunction(func) or inspect.iscoroutinefunction(type(func).__call__)


def check_under_trio(handler: object) -> None:
    """Refuse a tool that `tool` made from a trio program's async code, which core would await under asyncio."""
    if isinstance(handler, _Handler) and handler.is_async:
        raise ConfigError(
            f"Under trio, a durable run cannot have the tool `{handler.tool.name}`, whose async code would run under "
            "asyncio. Make it with the SDK's own @tool or from a sync function, or run the program with asyncio.run."
        )


class _Handler:
    """The handler of a tool that `tool` made. It also works under the SDK's own `query`."""

    def __init__(self, core_tool: Tool, *, is_async: bool) -> None:
        self.tool = core_tool
        self.is_async = is_async

    async def __call__(self, args: Json) -> dict[str, Json]:
        try:
            if _faults.get(None) is not None and _trio.is_running():  # A run has sent its server's call to trio.
                check_under_trio(self)
                outcome = await _trio.on_asyncio(self.tool.invoke(args))
            else:
                outcome = await self.tool.invoke(args)
        except Exception as error:
            _faults.get([]).append(error)
            raise
        return {"content": _to_result(outcome)["content"], "is_error": outcome.failed}


def recorded(
    server: Server[Any], run_in_process: RunInProcess, tools: Mapping[str, SdkMcpTool[Any]] | None
) -> Server[Any]:
    """Copy `server`, so that its calls go through `run_in_process`.

    `tools` are those of our own server, whose results have core's limit. A user's server keeps the CLI's.
    """

    async def execute(context: ServerRequestContext[Any, Any], call_next: CallNext) -> Outcome:
        params = context.params or {}
        if tools and (known := tools.get(params["name"])) and (core_tool := core_tool_of(known)):
            # Core checks the arguments, as it does under every SDK.
            return await core_tool.invoke(params.get("arguments") or {})
        _faults.set(faults := list[Exception]())
        try:
            outcome = from_result(await call_next(context))
        except Exception as error:  # noqa: BLE001 - the MCP server would send it to the model as well
            outcome = Outcome(value=str(error), failed=True)
        if faults:
            raise faults[0]
        return outcome

    async def middleware(ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
        if ctx.method == "tools/call":
            params = ctx.params or {}
            call = Call(params.get("_meta", {}).get(_cli.CALL_ID, ""), params["name"], params.get("arguments") or {})
            return _to_result(await run_in_process(call, lambda: execute(ctx, call_next)), cut=bool(tools))
        result = await call_next(ctx)
        return _with_result_limit(_as_json(result)) if tools and ctx.method == "tools/list" else result

    copied = copy.copy(server)
    copied.middleware = [middleware, *server.middleware]
    return copied


def _with_result_limit(listing: Json) -> Json:
    tools = [{**one, "_meta": {_cli.RESULT_LIMIT: _RESULT_LIMIT, **one.get("_meta", {})}} for one in listing["tools"]]
    return {**listing, "tools": tools}


def _as_json(result: HandlerResult) -> Json:
    if result is None or isinstance(result, dict):
        return result or {}
    return result.model_dump(by_alias=True, mode="json", exclude_none=True)


def from_result(handled: HandlerResult) -> Outcome:
    result = _as_json(handled)
    content, failed = result.get("content", []), bool(result.get("isError"))
    if [part["type"] for part in content] == ["text"] and "structuredContent" not in result:
        return Outcome(value=content[0]["text"], failed=failed)
    return Outcome(value=result, failed=failed, extra=_WHOLE_RESULT)


def _to_result(outcome: Outcome, *, cut: bool = True) -> dict[str, Json]:
    if outcome.extra == _WHOLE_RESULT:
        content = outcome.value.get("content", [])
        return {**outcome.value, "content": list(map(_truncated, content)) if cut else content}
    if not cut and isinstance(outcome.value, str) and not outcome.media_type:
        return {"content": [{"type": "text", "text": _valid_utf8(outcome.value)}], "isError": outcome.failed}
    image = {"type": "image", "data": outcome.value, "mimeType": outcome.media_type}
    part = image if outcome.is_image else {"type": "text", "text": outcome.text}
    return {"content": [part], "isError": outcome.failed}


def _valid_utf8(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def _truncated(part: Json) -> Json:
    return {**part, "text": Outcome(value=part["text"]).text} if part["type"] == "text" else part
