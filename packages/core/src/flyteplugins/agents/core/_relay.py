"""Turn a coroutine that reports through a callback into an async iterator."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, Self, TypeVar

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


class Relay(Generic[ItemT, ResultT]):
    """Run `work` in a task, and iterate over the items that it emits, as they arrive.

    Iteration ends when `work` does. Leaving the `async with` block cancels `work` and waits for it to stop.

    Args:
        work: An async function. Its argument is a callback that emits one item, and is safe to call from any thread.

    Example:
        ```python
        async with Relay(lambda emit: ask_model(request, on_event=emit)) as events:
            async for event in events:
                yield event
            response = await events.result()
        ```
    """

    def __init__(self, work: Callable[[Callable[[ItemT], None]], Awaitable[ResultT]]) -> None:
        self._work = work
        # Each item is wrapped in a tuple, so that `None` can mark the end.
        self._queue: asyncio.Queue[tuple[ItemT] | None] = asyncio.Queue()

    async def __aenter__(self) -> Self:
        loop = asyncio.get_running_loop()

        def put(entry: tuple[ItemT] | None) -> None:
            loop.call_soon_threadsafe(self._queue.put_nowait, entry)

        self._task = asyncio.ensure_future(self._work(lambda item: put((item,))))
        self._task.add_done_callback(lambda _: put(None))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ItemT:
        if (entry := await self._queue.get()) is None:
            self._queue.put_nowait(None)  # A later loop over this relay must end too.
            raise StopAsyncIteration
        return entry[0]

    async def result(self) -> ResultT:
        """Wait for `work` to end, and return or raise what it did."""
        return await self._task
