"""Replay the nodes of one parent in the order in which they first ended.

ADK numbers the runs of a node in the order in which other nodes trigger it, and the last write to a state key wins. In
another order, a replay would give a node the record of another input.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator

from flyteplugins.agents.core.adapter import Json

from ._notes import read_note
from ._scope import Scope

logger = logging.getLogger("flyteplugins.agents")

# How long to wait for a node that today's code may no longer start.
_PATIENCE_SECONDS = 10
# Rounds of the event loop, in which the parent learns that a node has ended, before the next one may.
_LEAD_ROUNDS = 16


class EndOrder:
    """The order in which the children of one node end."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._count: int | None = None
        self._to_replay: list[str] = []
        self._failed: set[str] = set()
        self._started = Counter[str]()
        self._changed = asyncio.Condition()
        self._writing = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def turn_of(self, name: str) -> AsyncIterator[bool]:
        """Start the block when the nodes that ended before this one have been replayed. Yields whether it had ended."""
        await self._load()
        self._started[name] += 1
        try:
            await self._wait_for(name)
            yield name in self._to_replay
        finally:
            self._started[name] -= 1
            if name in self._to_replay:
                self._to_replay.remove(name)
                async with self._changed:
                    self._changed.notify_all()

    async def record_end(self, name: str, *, failed: bool) -> None:
        async def read() -> Json:
            return {"node": name, "failed": failed}

        async with self._writing:
            assert self._count is not None
            await _give_lead()
            await self._scope.run.once(self._note(self._count + 1), read)
            self._count += 1

    async def _load(self) -> None:
        async with self._writing:
            if self._count is not None:
                return
            ends: list[Json] = []
            with contextlib.suppress(LookupError):
                while True:
                    ends.append(await read_note(self._scope.run, self._note(len(ends) + 1)))
            self._to_replay = list(dict.fromkeys(end["node"] for end in ends if not end["failed"]))
            self._failed, self._count = {end["node"] for end in ends if end["failed"]}, len(ends)

    async def _wait_for(self, name: str) -> None:
        # A node that failed runs again at once, since its parent may have started others because it failed.
        if not self._to_replay or (name in self._failed and name not in self._to_replay):
            return
        async with self._changed:
            while self._to_replay and self._to_replay[0] != name:
                first = self._to_replay[0]
                try:
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        await self._changed.wait()
                except TimeoutError:
                    if self._to_replay[:1] == [first] and not self._started[first]:
                        logger.warning("Run %r has not come back to its node %s.", self._scope.run.id, first)
                        self._to_replay = [one for one in self._to_replay if self._started[one]]
                        self._changed.notify_all()
        await _give_lead()

    def _note(self, number: int) -> str:
        return "/".join([*self._scope.prefix, f"ended-{number}"])


async def _give_lead() -> None:
    for _ in range(_LEAD_ROUNDS):
        await asyncio.sleep(0)
