"""Close toolsets and plug-ins as ADK's runner does, but only when no other run is still using them."""

import asyncio
import contextlib
import logging
import threading
from collections import Counter
from collections.abc import AsyncIterator

from google.adk.apps import App
from google.adk.plugins import BasePlugin
from google.adk.tools.base_toolset import BaseToolset

from ._refusals import reachable_agents

_logger = logging.getLogger("flyteplugins.agents")
# ADK allows a toolset this long.
_CLOSE_SECONDS = 10
_users: Counter[int] = Counter()
_lock = threading.Lock()


@contextlib.asynccontextmanager
async def closing(app: App) -> AsyncIterator[None]:
    tools = [tool for node in reachable_agents(app.root_agent) for tool in getattr(node, "tools", ())]
    shared: list[BasePlugin | BaseToolset] = [*app.plugins, *(t for t in tools if isinstance(t, BaseToolset))]
    async with contextlib.AsyncExitStack() as stack:
        for item in shared:
            with _lock:
                _users[id(item)] += 1
            stack.push_async_callback(_release, item)
        yield


async def _release(item: BasePlugin | BaseToolset) -> None:
    with _lock:
        _users[id(item)] -= 1
        if _users[id(item)]:
            return
        del _users[id(item)]
    try:
        async with asyncio.timeout(_CLOSE_SECONDS):
            await item.close()
    except Exception:  # In ADK, a run's answer does not depend on what closes after it.
        _logger.warning("Could not close the %s.", type(item).__name__, exc_info=True)
