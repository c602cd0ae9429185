"""Small public helpers for adapter authors. Nothing in core or in our adapters uses them."""

from typing import TYPE_CHECKING, Any

import flyte.report

from ._report.tab import _TAB
from ._text import logger

if TYPE_CHECKING:
    from flyte.ai.agents import MemoryStore


class ReportTimeline(flyte.report.Timeline):
    """Rows in a tab of the task report, by default "Agent". Outside a task it writes nothing."""

    def __init__(self, tab_name: str = _TAB) -> None:
        super().__init__(tab_name)


def abbrev(value: Any, limit: int = 300) -> str:
    """`value` as escaped HTML for a report row. Past `limit` characters it is a preview that expands on a click."""
    return flyte.report.abbreviate(value, limit)


def duration_ms(start_iso: Any, end_iso: Any) -> str:
    """The time between two ISO 8601 timestamps as `"<n> ms"`, or `""` if either cannot be read."""
    return flyte.report.duration_ms(start_iso, end_iso)


async def resolve_memory(memory_key: str | None, audit: bool = True) -> "MemoryStore | None":
    """Open or create Flyte's `MemoryStore` for a key, from inside a task.

    Best effort: without a key, or where no store can be had (no org, project or domain; a key that Flyte refuses),
    this logs why and returns `None`.
    """
    if not memory_key:
        logger.debug("No memory key was given, so no memory store is opened.")
        return None
    from flyte.ai.agents import MemoryStore

    try:
        store: MemoryStore = await MemoryStore.get_or_create.aio(key=memory_key, audit=audit)
    except Exception as error:  # noqa: BLE001 - best effort is this function's contract
        logger.warning("The memory store %r is unavailable: %s", memory_key, error)
        return None
    return store
