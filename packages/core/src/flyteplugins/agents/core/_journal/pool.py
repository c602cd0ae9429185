"""Many requests to a store, a few at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


async def for_each(items: Iterable[T], request: Callable[[T], Awaitable[object]], *, at_once: int) -> None:
    """Await `request` for every item, with no more than `at_once` under way."""
    pending = iter(listed := list(items))

    async def work() -> None:
        for item in pending:
            await request(item)

    await asyncio.gather(*(work() for _ in listed[:at_once]))
