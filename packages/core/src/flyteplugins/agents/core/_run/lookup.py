"""Lets an adapter that chooses its runs' ids find those that it has chosen before."""

from .._journal.choice import Stores


async def recorded_runs(prefix: str) -> list[str]:
    """Return the ids of the recorded runs that start with `prefix`, in the store that runs with a `run_id` use."""
    store = Stores().shared
    async with store.connected():
        return await store.ids_starting(prefix)
