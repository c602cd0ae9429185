"""The `memory` argument of Flyte's agents: a list of messages, or a `MemoryStore`."""

from typing import Any

from .._codec import Json, jsonable
from .._errors import ConfigError
from .._run.run import Run


class History:
    """The messages that come before a run, as given with `memory=`."""

    def __init__(self, memory: Any) -> None:
        from flyte.ai.agents import MemoryStore

        self._store = memory if isinstance(memory, MemoryStore) else None
        self._messages: list[Json] = [] if self._store or memory is None else memory
        if not (isinstance(self._messages, list) and all(isinstance(m, dict) and "role" in m for m in self._messages)):
            raise ConfigError(
                'memory takes a MemoryStore, or a list of messages such as {"role": ..., "content": ...}.'
            )

    def identity(self, input: object) -> object:
        """The input by which a retry finds the run.

        A `MemoryStore` counts only by its key, because a retry may find it saved with this run's own messages in it.
        """
        earlier = {"store": self._store.key} if self._store else self._messages
        return [earlier, input] if earlier else input

    async def read(self, run: Run) -> list[Json]:
        async def stored() -> Json:
            return jsonable(self._store and self._store.messages)

        self._messages = await run.once("store", stored) if self._store else self._messages
        return self._messages

    def add(self, run: Run, new: list[Json]) -> None:
        """Add a run's messages to the `MemoryStore`, except those that an earlier attempt has added."""
        if self._store is None or run.forked:
            return
        later = self._store.messages[len(self._messages) :]
        for start in range(len(later) + 1):
            found = later[start : start + len(new)]
            if found == new[: len(found)]:
                self._store.extend(new[len(found) :])
                return
