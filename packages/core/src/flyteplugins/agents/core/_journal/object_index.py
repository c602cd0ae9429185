"""The index of runs on an object store: one small marker object for each list that a run is in.

A marker is created before the entry that calls for it, and deleted after the entry that ends the need. So a crash can
leave a marker too many, which readers ignore, but never one too few.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence

from .._codec import digest
from .._errors import JournalError, UnreadableRunError
from .._records.encoding import NewerFormatError
from .._records.entries import FORMAT
from .._records.state import RunState
from .._text import logger
from .bucket import Bucket
from .log import Listing
from .object_folder import RUNS, RunFolder, folder_name, unseal
from .pool import for_each
from .protocol import Index

_FORMAT_OBJECT = "format"
_CHILD = "child-"
_FAR_FUTURE_MS = 10**14
# An id of up to this many bytes fits in a marker's name. A longer one has to be read from the marker.
_ID_BYTES = 60
_AT_ONCE = 16


def marker_name(run_id: str, started: float) -> str:
    """These names sort newest first."""
    spelled = run_id.encode()[: _ID_BYTES + 1].hex()
    return f"{_FAR_FUTURE_MS - 1 - round(started * 1000):014}-{folder_name(run_id)}-{spelled}"


def origin_folder(origin: str) -> str:
    """The name is from format 1, which listed a run here only until it finished."""
    return f"unfinished/{digest(origin, 32)}"


class Markers:
    """The paths of one run's markers."""

    def __init__(self, bucket: Bucket, run_id: str, origin: str) -> None:
        self._bucket = bucket
        self._run_id = run_id
        self._origin = origin

    def permanent(self, listing: Listing, *, outermost: bool) -> set[str]:
        name = marker_name(self._run_id, listing.started)
        paths = {f"index/{index}/{name}" for index in ([Index.ALL, Index.OUTERMOST] if outermost else [Index.ALL])}
        paths |= {f"{origin_folder(self._origin)}/{folder_name(self._run_id)}"} if self._origin else set()
        return paths | ({f"{RUNS}/{folder_name(listing.parent)}/{_CHILD}{name}"} if listing.parent else set())

    def changing(self, listing: Listing) -> set[str]:
        name = marker_name(self._run_id, listing.started)
        paths = {f"index/{Index.ASKING}/{name}"} if listing.asking else set()
        if not listing.finished:
            paths.add(f"index/{Index.UNFINISHED}/{name}")
        return paths

    def every(self, listing: Listing) -> list[str]:
        """All the markers that the run could have."""
        open_listing = Listing(listing.started, listing.parent, asking=True)
        return sorted(self.permanent(listing, outermost=True) | self.changing(open_listing))

    async def is_outermost(self, listing: Listing) -> bool:
        """A run whose parent is not stored, or is in another store, counts as outermost in this one."""
        return not (listing.parent and await self._bucket.get(f"{RUNS}/{folder_name(listing.parent)}/{1:09}"))

    async def create(self, paths: Iterable[str]) -> None:
        await asyncio.gather(*(self._bucket.create(path, self._run_id.encode()) for path in paths))


async def query(bucket: Bucket, index: Index, after: RunState | None) -> AsyncIterator[list[str]]:
    folder = f"index/{index}"
    async for names in bucket.pages(folder, marker_name(after.id, after.started) if after else ""):
        for start in range(0, len(names), _AT_ONCE):
            yield await _ids(bucket, folder, names[start : start + _AT_ONCE])


async def ids_starting(bucket: Bucket, prefix: str) -> list[str]:
    folder, spelled = f"index/{Index.ALL}", prefix.encode()[:_ID_BYTES].hex()
    names = [name for name in await bucket.names(folder) if name.rpartition("-")[2].startswith(spelled)]
    return sorted({run_id for run_id in await _ids(bucket, folder, names) if run_id.startswith(prefix)})


async def children(folder: RunFolder) -> list[str]:
    names = [name for name in reversed(folder.names) if name.startswith(_CHILD)]
    return list(dict.fromkeys(await _ids(folder.bucket, folder.path, names)))


async def markers_of(folder: RunFolder) -> list[str]:
    """Search the index for the markers of a run whose log cannot say which it has."""
    return [f"index/{path}" for path in await folder.bucket.names("index") if f"-{folder.name}-" in path]


async def _ids(bucket: Bucket, folder: str, names: Sequence[str]) -> list[str]:
    spelled = {name: bytes.fromhex(name.rpartition("-")[2]) for name in names}
    long_ones = [name for name in names if len(spelled[name]) > _ID_BYTES]
    found = await bucket.read(folder, long_ones) if long_ones else {}
    return [found.get(name, spelled[name]).decode(errors="replace") for name in names]


async def is_indexed(bucket: Bucket) -> bool:
    """Whether the index has all the store's runs. Raises `JournalError` for a store in a newer format."""
    if (version := await bucket.get(_FORMAT_OBJECT)) is None:
        return False
    if version.strip() != b"%d" % FORMAT:
        raise JournalError(f"The store {bucket.url} {NewerFormatError(version.decode(errors='replace').strip())}")
    return True


async def mark_if_empty(bucket: Bucket) -> None:
    """Say that a new store needs no migration. One that has runs is left for its first reader to index."""
    async for names in bucket.pages(RUNS):
        if names:
            return
    await bucket.create(_FORMAT_OBJECT, b"%d" % FORMAT)


async def migrate(bucket: Bucket) -> None:
    """Index the runs of format 1. This only adds objects, so if it is killed, the next reader just does it again."""
    folders: dict[str, RunFolder] = {}
    for path in await bucket.names(RUNS):
        name, _, file = path.partition("/")
        folders.setdefault(name, RunFolder(bucket, "", name)).names.append(file)
    if folders:
        await for_each((folder for folder in folders.values() if folder.length), _index_run, at_once=_AT_ONCE)
        await bucket.create(_FORMAT_OBJECT, b"%d" % FORMAT)


async def _index_run(folder: RunFolder) -> None:
    head: dict[str, str] = {}
    with contextlib.suppress(ValueError):
        head = unseal(await folder.bucket.get(f"{folder.path}/{1:09}") or b"").head
    if "run" not in head:
        logger.warning("The run at %s/%s has lost its id, so it cannot be listed.", folder.bucket.url, folder.path)
        return
    folder.run_id = head["run"]
    try:
        state = RunState.of(head["run"], "", await folder.entries(await folder.batches(), results=False))
    except UnreadableRunError:  # It is listed all the same, and whoever reads it is told why.
        state = RunState(id=head["run"], length=1)
    if state.length:
        markers, listing = Markers(folder.bucket, state.id, ""), Listing.of(state)
        outermost = await markers.is_outermost(listing)
        await markers.create(markers.permanent(listing, outermost=outermost) | markers.changing(listing))
