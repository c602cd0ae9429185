"""Replacing entries in a run's log on an object store. Only an erasure does that."""

from collections.abc import Iterable

from .._records import encoding
from .object_folder import RunFolder, seal
from .protocol import Edit


async def rewrite(folder: RunFolder, edit: Edit) -> bool:
    batches = await folder.batches()
    changes = {index: encoding.encode(entry)[0] for index, entry in edit(await folder.entries(batches)).items()}
    await folder.store_blobs(entry.blob for entry in changes.values())
    used, dropped = set[str](), set[str]()
    end = sum(len(batch.bodies) for batch in batches)
    # The last object goes first. Later entries repeat what earlier ones hold, and are recognised by those.
    for number, batch in reversed(list(enumerate(batches, 1))):
        end -= len(old := [body.decode() for body in batch.bodies])
        new = [changes[index].body if index in changes else body for index, body in enumerate(old, end)]
        gone = _blobs(old).difference(_blobs(new)).union(batch.head.get("dropped", ()))
        if new != old or (changes and batch.head.get("summary")):
            await folder.replace(number, seal(batch.head | {"summary": None, "dropped": sorted(gone)}, new))
        used |= _blobs(new)
        dropped |= gone
    await folder.delete_blobs(dropped - used)
    return bool(changes)


def _blobs(bodies: Iterable[str]) -> set[str]:
    return {blob for _, blob in map(encoding.parse, bodies) if blob}
