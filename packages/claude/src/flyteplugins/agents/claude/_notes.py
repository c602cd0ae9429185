"""Small values that a conversation records beside its turns and calls, such as what a hook decided."""

import asyncio
import collections

from flyteplugins.agents.core.adapter import Json, Run


class _NotRecordedError(Exception):
    """Raised in place of a value, so that looking a note up does not record one."""


class Notes:
    """Lists of values, by name. A list only grows, and a retry reads what the earlier attempts added."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._locks = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def read(self, name: str) -> list[Json]:
        async def missing() -> Json:
            raise _NotRecordedError

        values: list[Json] = []
        try:
            while True:
                values.append(await self._run.once(f"{name}-{len(values) + 1}", missing))
        except _NotRecordedError:
            return values

    async def add(self, name: str, value: Json) -> None:
        async def given() -> Json:
            return value

        async with self._locks[name]:
            await self._run.once(f"{name}-{len(await self.read(name)) + 1}", given)
