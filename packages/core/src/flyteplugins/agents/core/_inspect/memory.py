"""Reading and deleting conversations from outside a run."""

from typing import Any

from .._journal import conversations
from .._journal.choice import Stores, store_at
from .._journal.protocol import Store
from .._values.packed import without_types
from .deletion import delete_conversation


async def read_memory(memory_key: str, *, store: str | None = None) -> list[dict[str, Any]]:
    """Return a conversation's exchanges, oldest first. Each has its `run`, `time`, `sdk`, `messages` and `state`.

    Args:
        memory_key: The `memory_key=` that the runs were given.
        store: The URL of a store. By default, the current store.

    Raises:
        ConfigError: `memory_key` is not text.
        JournalError: The store cannot be used.
    """
    found = await conversations.read(_store(store), conversations.folder_of(memory_key))
    return [
        {name: one[name] for name in ("run", "time", "sdk", "messages")} | {"state": without_types(one["state"])}
        for one in found.exchanges
    ]


async def delete_memory(memory_key: str, *, store: str | None = None) -> int:
    """Delete a conversation, and return how many exchanges it had.

    No later run sees it. The exchanges that a stored run has read are kept for its replay, until that run is deleted.

    Args:
        memory_key: The `memory_key=` that the runs were given.
        store: The URL of a store. By default, the current store.

    Raises:
        ConfigError: `memory_key` is not text.
        JournalError: The store cannot be used.
    """
    source = _store(store)
    async with source.connected():
        return await delete_conversation(source, memory_key)


def _store(url: str | None) -> Store:
    return store_at(url) if url else Stores().shared
