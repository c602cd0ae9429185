"""Flyte's own keyed memory store."""

from typing import TYPE_CHECKING

from .._text import logger

if TYPE_CHECKING:
    from flyte.ai.agents import MemoryStore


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
