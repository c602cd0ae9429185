"""A step's face in the Flyte UI."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import flyte

from .._text import shorten

T = TypeVar("T")

# Far below Flyte's 10 MiB cap on a trace's output. The journal has the whole value.
_SHOWN = 65_536


async def traced(name: str, key: str, work: Callable[[], Awaitable[T]], show: Callable[[T], str]) -> T:
    """Do `work` inside a `flyte.trace` called `name`, whose input is `key` and whose output is `show(result)`."""
    if not flyte.ctx():
        return await work()
    results: list[T] = []

    async def body() -> str:
        results.append(await work())
        return shorten(show(results[0]), _SHOWN).encode("utf-8", "replace").decode()

    # Flyte hashes this function's source into each trace's identity: an edit orphans the traces of runs in flight.
    async def step(key: str) -> str:
        return await body()

    step.__name__ = step.__qualname__ = name
    await flyte.trace(step)(key)
    # The journal is the truth. If Flyte remembers a step that the journal lacks, the step still has to be done.
    return results[0] if results else await work()
