"""Close toolsets and plug-ins as ADK's runner does, but only when no other run is still using them."""

import contextlib
import threading
from collections import Counter
from collections.abc import AsyncIterator

from google.adk.apps import App
from google.adk.plugins import BasePlugin
from google.adk.tools.base_toolset import BaseToolset

from ._refusals import reachable_agents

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
    await item.close()
