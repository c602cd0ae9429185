"""Serve a program that runs under trio, as the SDK does. Core needs asyncio, so the run gets a thread of its own."""

import asyncio
import concurrent.futures
import functools
import inspect
import os
import threading
from collections.abc import AsyncIterable, Coroutine
from typing import Any, TypeVar

import anyio
from claude_agent_sdk import ClaudeAgentOptions

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import AgentKeywords

from ._builtin import Builtin

T = TypeVar("T")


async def on_asyncio(work: Coroutine[Any, Any, T], *, shield: bool = False) -> T:
    """Await `work` here or, under trio, on an event loop in another thread. `shield` ignores trio's cancellation."""
    if _is_asyncio():
        return await work
    future = asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))
    try:
        with anyio.CancelScope(shield=shield):
            await anyio.to_thread.run_sync(concurrent.futures.wait, [future], abandon_on_cancel=True)
    finally:
        future.cancel()
    return future.result()


def check(prompt: object, options: ClaudeAgentOptions | None, keywords: AgentKeywords) -> None:
    """Under trio, refuse a run that would await the program's own code, since it would do so under asyncio."""
    if _is_asyncio():
        return
    options = options or ClaudeAgentOptions()
    servers = options.mcp_servers.values() if isinstance(options.mcp_servers, dict) else ()
    tools = keywords.get("tools") or ()
    builtins = [one for one in (*tools, *(options.tools or ())) if isinstance(one, Builtin)]
    code = {
        "hooks": options.hooks,
        "can_use_tool": options.can_use_tool,
        "session_store": options.session_store,
        "an in-process MCP server": any(server.get("type") == "sdk" for server in servers),
        "a stream of prompts": isinstance(prompt, AsyncIterable),
        "tools=": any(not isinstance(item, Builtin) for item in tools),
        "an async approval_callback": inspect.iscoroutinefunction(keywords.get("approval_callback")),
        "an async on_wait": inspect.iscoroutinefunction(keywords.get("on_wait")),
        "an async requires_approval": any(inspect.iscoroutinefunction(one.requires_approval) for one in builtins),
    }
    if found := next((name for name, given in code.items() if given), None):
        raise ConfigError(f"Under trio, a durable run cannot have {found}. Run the program with asyncio.run.")


def _is_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


@functools.cache
def _loop(_process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="flyte-agents-claude", daemon=True).start()
    return loop
