"""Make the callbacks of a trio program fit to be awaited by a run, which works under asyncio."""

import copy
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import replace
from typing import Any, TypeVar

import claude_agent_sdk as sdk
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import AgentKeywords, Json, Relay

from . import _tools, _trio
from ._builtin import Builtin
from ._trio import on_trio

T = TypeVar("T")


def adapt(options: sdk.ClaudeAgentOptions, keywords: AgentKeywords) -> tuple[sdk.ClaudeAgentOptions, AgentKeywords]:
    """Return copies whose callbacks run in the caller's trio loop. Under asyncio, nothing is changed."""
    if not _trio.is_running():
        return options, keywords
    hooks = {
        event: [replace(matcher, hooks=list(map(on_trio, matcher.hooks))) for matcher in matchers]
        for event, matchers in (options.hooks or {}).items()
    }
    servers, tools, keywords = options.mcp_servers, options.tools, keywords.copy()
    store: Any = None if options.session_store is None else _Store(options.session_store)
    if given := keywords.get("tools"):
        keywords["tools"] = list(map(_tool, given))
    if approver := keywords.get("approval_callback"):
        keywords["approval_callback"] = _if_async(approver)
    return replace(
        options,
        hooks=hooks or None,
        can_use_tool=on_trio(options.can_use_tool) if options.can_use_tool else None,
        session_store=store,
        mcp_servers={name: _server(name, one) for name, one in servers.items()}
        if isinstance(servers, dict)
        else servers,
        tools=list(map(_tool, tools)) if isinstance(tools, list) else tools,
    ), keywords


def adapt_prompt(prompt: T) -> T | AsyncIterator[Json]:
    """Under trio, return a stream of prompts as one that asyncio can read. Anything else is returned as it is."""
    if not (_trio.is_running() and isinstance(prompt, AsyncIterable)):
        return prompt

    @on_trio
    async def read(emit: Callable[[Json], None]) -> None:
        # One task reads it all, since a generator may yield within a cancel scope.
        async for message in prompt:
            emit(copy.deepcopy(message))

    async def stream() -> AsyncIterator[Json]:
        async with Relay[Json, None](read) as messages:
            async for message in messages:
                yield message
            await messages.result()

    return stream()


def _if_async(func: Any) -> Any:
    return on_trio(func) if _tools.is_async(func) else func


def _tool(item: Any) -> Any:
    if isinstance(item, Builtin):
        return replace(item, requires_approval=_if_async(item.requires_approval))
    if isinstance(item, sdk.SdkMcpTool) and not _tools.core_tool_of(item):
        return replace(item, handler=on_trio(item.handler))
    if not isinstance(item, str):
        _tools.check_under_trio(_tools.tool_factory.convert([item])[0].handler)
    return item


def _server(name: str, config: Any) -> Any:
    if config.get("type") != "sdk":
        return config
    entry = config["instance"].get_request_handler("tools/call")
    if not (entry and getattr(entry.handler, "__module__", "").startswith(f"{sdk.__name__}.")):
        raise ConfigError(
            f"Under trio, a durable run cannot have the in-process MCP server {name!r}, whose session would belong to "
            "asyncio. Make it with create_sdk_mcp_server, or run the program with asyncio.run."
        )
    call = on_trio(_call_tool)

    async def middleware(ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
        return await (call(ctx, call_next) if ctx.method == "tools/call" else call_next(ctx))

    server = copy.copy(config["instance"])
    server.middleware = [*server.middleware, middleware]
    return {**config, "instance": server}


async def _call_tool(ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
    outcome = _tools.from_result(result := await call_next(ctx))
    if outcome.failed and outcome.value == _trio.NO_LOOP:  # The SDK's server has turned the exception into a result.
        raise RuntimeError(_trio.NO_LOOP)
    return result


class _Store:
    """A `session_store` whose methods run under trio. The SDK looks at which of the optional ones it has."""

    def __init__(self, store: sdk.SessionStore) -> None:
        for name, default in vars(sdk.SessionStore).items():
            is_own = hasattr(store, name) and getattr(type(store), name, None) is not default
            if is_own and inspect.iscoroutinefunction(default):
                setattr(self, name, on_trio(getattr(store, name)))
