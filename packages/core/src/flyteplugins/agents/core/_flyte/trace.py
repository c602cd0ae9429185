"""Shows a step as a Flyte trace."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import flyte

from .._text import shorten

T = TypeVar("T")

# Far below Flyte's 10 MiB cap on a trace's output. The journal has the whole value.
_MAX_OUTPUT_LENGTH = 65_536


async def traced(name: str, key: str, work: Callable[[], Awaitable[T]], show: Callable[[T], str]) -> T:
    """Run `work` inside a `flyte.trace` called `name`. The trace's input is `key`, and its output `show(result)`."""
    if not flyte.ctx():
        return await work()
    results: list[T] = []

    async def body() -> str:
        results.append(await work())
        return shorten(show(results[0]), _MAX_OUTPUT_LENGTH).encode("utf-8", "replace").decode()

    # Do not edit this function. Flyte hashes its source into each trace's id, so unfinished runs would lose their
    # traces.
    async def step(key: str) -> str:
        return await body()

    step.__name__ = step.__qualname__ = name
    await flyte.trace(step)(key)
    # Flyte skips the body of a trace that it has recorded. The journal may still lack that step, so run it anyway.
    return results[0] if results else await work()
