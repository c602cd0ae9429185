"""Keeps the chunks of captured files for as long as any run needs them. All runs in a store share its chunks.

A run claims a chunk before it relies on it, and a sweep deletes the chunks that have no claim. Each of the two writes
its own record before it looks for the other's, so either the sweep sees the claim, or the run waits for the sweep.
"""

import uuid
from collections.abc import Awaitable, Callable, Collection

from .._codec import digest
from .exclusive import exclusively
from .protocol import Store, read_folder

_CLAIMS = "chunk-claims"
_SWEEPS = "chunk-sweeps"
_LOCK = "\tsweep"
_PREFIX = 16  # A claim has only the start of each digest. If two chunks share that, one is kept longer than it needs.


async def claim(store: Store, run_id: str, digests: Collection[str]) -> set[str]:
    """Keep these chunks until the run is deleted. Return those that the store lacks, which the caller must put."""
    if not digests:
        return set()
    await store.records.create(_folder(run_id), uuid.uuid4().hex, "".join(one[:_PREFIX] for one in digests))
    if await store.records.names(_SWEEPS):
        async with exclusively(store, _LOCK):  # Any record that is still there is that of a killed sweep.
            await store.records.delete(_SWEEPS, await store.records.names(_SWEEPS))
    return await store.chunks.missing(digests)


async def release(store: Store, run_ids: Collection[str], is_stored: Callable[[str], Awaitable[bool]]) -> None:
    """Delete the chunks that only these deleted runs had. If this is killed, calling it again finishes the work."""
    if not run_ids:
        return
    for run_id in run_ids:
        names = await store.records.names(_folder(run_id))
        if not await is_stored(run_id):  # It may have been started again.
            await store.records.delete(_folder(run_id), names)
            await store.chunks.delete_beat(run_id)
    async with exclusively(store, _LOCK):
        await store.records.create(_SWEEPS, uuid.uuid4().hex, True)
        unclaimed: dict[str, list[str]] = {}
        for name in await store.chunks.names():
            unclaimed.setdefault(name[:_PREFIX], []).append(name)
        for folder in await store.records.folders(_CLAIMS):
            for claimed in (await read_folder(store.records, folder)).values():
                for start in range(0, len(claimed), _PREFIX):
                    unclaimed.pop(claimed[start : start + _PREFIX], None)
        await store.chunks.delete([name for names in unclaimed.values() for name in names])
        await store.records.delete(_SWEEPS, await store.records.names(_SWEEPS))


async def has_claims(store: Store, run_id: str) -> bool:
    return bool(await store.records.names(_folder(run_id)))


def _folder(run_id: str) -> str:
    return f"{_CLAIMS}/{digest(run_id, 32)}"
