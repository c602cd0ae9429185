"""A lock that all processes on a store share, and that ends with its holder's process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from .._errors import RunConflictError, UnreadableRunError
from .protocol import Store

_RETRY_SECONDS = 0.1


@contextlib.asynccontextmanager
async def exclusively(store: Store, name: str) -> AsyncIterator[None]:
    """Hold the claim on a run that does not exist. Start `name` with a tab, which no run's id can have."""
    async with contextlib.AsyncExitStack() as stack:
        while True:
            with contextlib.suppress(RunConflictError):
                try:
                    await stack.enter_async_context(store.open(name, ""))
                    break
                except UnreadableRunError:  # A lock's log holds nothing that is worth keeping.
                    await store.remove([name])
            await asyncio.sleep(_RETRY_SECONDS)
        yield
    with contextlib.suppress(RunConflictError):
        await store.remove([name])
