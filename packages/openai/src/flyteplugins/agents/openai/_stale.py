"""Go on when a provider refuses items that it gave earlier, as it can after a late resume or with a memory."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from flyteplugins.agents.core.adapter import Json

T = TypeVar("T")

# Claude binds a thinking block to the instructions, tools and messages before it. A Code Interpreter call names its
# container, which expires after 20 idle minutes. Neither error has a code of its own.
_REFUSAL = re.compile("bound to a different conversation|container is expired", re.IGNORECASE)


class StaleItems:
    """Remembers how many of a run's items, from the first, have to be sent without the provider's own state."""

    def __init__(self) -> None:
        self._count = 0

    async def send(self, items: str | list[Any], send: Callable[[str | list[Any]], Awaitable[T]]) -> T:
        """Send a request's input. If the provider refuses it as stale, send it once more without that state."""
        if isinstance(items, str):
            return await send(items)
        sent = [*_without_provider_state(items[: self._count]), *items[self._count :]]
        try:
            return await send(sent)
        except Exception as error:
            if not _REFUSAL.search(str(error)) or (plain := _without_provider_state(items)) == sent:
                raise
        self._count = len(items)
        return await send(plain)


def _without_provider_state(items: list[Json]) -> list[Json]:
    return [_plain(item) for item in items if item.get("type") != "reasoning"]


def _plain(item: Json) -> Json:
    """Drop the id that ties an item to its reasoning, and whatever names a container."""
    if item.get("type") == "code_interpreter_call":
        logs = "".join(f"\nOutput:\n{output['logs']}" for output in item.get("outputs") or () if "logs" in output)
        return {"role": "assistant", "content": f"I ran this code in an earlier container:\n{item['code']}{logs}"}
    if item.get("type") == "function_call":
        return {name: value for name, value in item.items() if name != "id"}
    if item.get("role") == "assistant" and isinstance(item.get("content"), list):
        text = "".join(part.get("text") or part.get("refusal") or "" for part in item["content"])
        return {"role": "assistant", "content": text} | ({"phase": item["phase"]} if item.get("phase") else {})
    return item
