"""The journal on an object store."""

import contextlib
import uuid
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from .._codec import Json
from .._errors import RunConflictError, UnreadableRunError
from .._process import PerProcess
from .._records import encoding
from .._records.entries import FORMAT
from .._records.state import RunState
from . import object_index, object_removal, object_rewrite
from .bucket import Bucket
from .lease import is_alive
from .log import Listing, Log, state_from
from .object_chunks import ObjectChunks
from .object_folder import Batch, RunFolder, holding_claim, origin_of, seal, unseal
from .object_index import Markers
from .object_log import ClusterTask, ObjectLog
from .protocol import LAST_NAME, Edit, FoundRun, Index, StoredRun, added_meanwhile

# The runs that this process is writing. Attempts of one task take over from each other, but not within a process.
_live = PerProcess(dict[tuple[str, str], object])
_format_checked = weakref.WeakSet[Bucket]()
_RUNS_REMEMBERED = 10_000

T = TypeVar("T")


class ObjectJournal:
    """A `Store` in a bucket or a folder. `task` is the cluster task that writes, if there is one."""

    def __init__(self, bucket: Bucket, task: ClusterTask | None = None) -> None:
        self._bucket = bucket
        self._task = task
        self.location = bucket.url
        self.url: str | None = bucket.url
        self.records = _ObjectRecords(bucket)
        self.chunks = ObjectChunks(bucket)
        self._last_read: dict[str, tuple[int, int, str]] = {}

    @contextlib.asynccontextmanager
    async def open(self, run_id: str, origin: str) -> AsyncIterator[Log]:
        live, key, attempt = _live(), (self.location, run_id), object()
        if live.setdefault(key, attempt) is not attempt:
            raise RunConflictError(f"Run {run_id!r} is already running here. Wait for it, or use another run_id=.")
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(live.pop, key)
            await self._check_format()
            log = ObjectLog(RunFolder(self._bucket, run_id), origin)
            stack.push_async_callback(log.close)
            await log.take_over(self._task)
            yield log

    async def _check_format(self) -> None:
        if self._bucket not in _format_checked:
            if not await object_index.is_indexed(self._bucket):
                await object_index.mark_if_empty(self._bucket)
            _format_checked.add(self._bucket)

    async def with_origin(self, origin: str) -> Sequence[str]:
        folder = object_index.origin_folder(origin)
        found = (await self._bucket.read(folder, await self._bucket.names(folder))).values()
        return [run_id for run_id in map(bytes.decode, found) if (self.location, run_id) not in _live()]

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        if not await object_index.is_indexed(self._bucket):
            await object_index.migrate(self._bucket)
        yield

    async def get(self, run_id: str, *, summary: bool = False) -> FoundRun | None:
        return await self._reading(run_id, lambda folder: self._get(folder, summary=summary))

    async def _reading(self, run_id: str, read: Callable[[RunFolder], Awaitable[T]]) -> T:
        """Read a run, and again if a deletion or an erasure has removed objects since they were listed."""
        folder = await self._folder(run_id)
        while True:
            try:
                return await read(folder)
            except UnreadableRunError:
                if not await folder.has_lost_objects():
                    raise

    async def _get(self, folder: RunFolder, *, summary: bool) -> FoundRun | None:
        run_id = folder.run_id
        if summary and (state := state_from((await folder.last_head()).get("summary"))):
            return FoundRun(state, False, await object_index.children(folder))
        batches = await folder.batches()
        state = RunState.of(run_id, origin_of(batches), await folder.entries(batches, results=False))
        if not state.length:
            return None
        live = await self._is_live(folder, batches)
        if holding_claim(batches) and not live and (await self._folder(run_id)).length > folder.length:
            return await self.get(run_id, summary=summary)  # Its attempt ended while we were reading.
        return FoundRun(state, live, await object_index.children(folder))

    def query(
        self,
        index: Index,
        *,
        after: RunState | None = None,
        labels: Mapping[str, str] | None = None,
        cancelled: bool = False,
    ) -> AsyncIterator[list[str]]:
        return object_index.query(self._bucket, index, after)

    async def ids_starting(self, prefix: str, limit: int | None = None) -> list[str]:
        return (await object_index.ids_starting(self._bucket, prefix))[:limit]

    async def children(self, run_id: str) -> list[str]:
        return await object_index.children(await self._folder(run_id))

    async def read(self, run_id: str, *, after: int = 0) -> StoredRun:
        return await self._reading(run_id, lambda folder: self._read(folder, after))

    async def _read(self, folder: RunFolder, after: int) -> StoredRun:
        run_id = folder.run_id
        objects, entries, origin = self._last_read.get(run_id, (0, 0, ""))
        if after and (objects, entries) == (folder.length, after):  # So a watcher's idle poll fetches no object.
            return StoredRun(run_id, origin, [])
        batches = await folder.batches()
        if len(self._last_read) >= _RUNS_REMEMBERED:
            self._last_read.clear()
        self._last_read[run_id] = folder.length, sum(len(batch.bodies) for batch in batches), origin_of(batches)
        return StoredRun(run_id, origin_of(batches), await folder.entries(batches, after=after))

    async def add(self, runs: Sequence[StoredRun]) -> None:
        await self._check_format()
        added = {run.id for run in runs}
        for run in reversed(runs):
            folder, listing = await self._folder(run.id), Listing.of(run.state())
            await folder.finish_deletion()
            batches = await folder.batches()
            if any(batch.bodies for batch in batches):
                raise added_meanwhile(run.id)
            # With no origin, since it is no attempt on this store that left the run behind.
            markers = Markers(self._bucket, run.id, "")
            outermost = listing.parent not in added and await markers.is_outermost(listing)
            await markers.create(markers.permanent(listing, outermost=outermost) | markers.changing(listing))
            encoded = [encoding.encode(entry)[0] for entry in run.entries]
            await folder.store_blobs(entry.blob for entry in encoded)
            head = {"writer": uuid.uuid4().hex, "run": run.id, "origin": run.origin, "format": FORMAT, "ended": True}
            batch = seal(head | {"summary": listing.summary}, (entry.body for entry in encoded))
            if not await folder.create_after(batches[-1].head if batches else {}, batch):
                raise added_meanwhile(run.id)

    async def remove(self, run_ids: Sequence[str]) -> None:
        await object_removal.remove(self._bucket, run_ids)

    async def finish_removals(self) -> None:
        await object_removal.finish_removals(self._bucket)

    async def rewrite(self, run_id: str, edit: Edit) -> bool:
        return await object_rewrite.rewrite(await self._folder(run_id), edit)

    async def wipe(self) -> None:
        await self._bucket.remove_unfinished()

    async def _folder(self, run_id: str) -> RunFolder:
        return await RunFolder.listed(self._bucket, run_id)

    async def _is_live(self, folder: RunFolder, batches: Sequence[Batch]) -> bool:
        claim = holding_claim(batches)
        return claim is not None and await is_alive(self._bucket, folder.path, claim)


class _ObjectRecords:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    async def create(self, folder: str, name: str, value: Json) -> Json:
        return self._parse(folder, name, await self._bucket.create(f"{folder}/{name}", seal(value)))

    async def replace(self, folder: str, name: str, value: Json) -> None:
        await self._bucket.replace(f"{folder}/{name}", seal(value))

    async def names(self, folder: str, *, after: str = "", before: str = LAST_NAME) -> list[str]:
        if not after and before == LAST_NAME:
            return await self._bucket.names(folder)
        found: list[str] = []
        async for page in self._bucket.pages(folder, after):
            found += (name for name in page if name < before)
            if page and page[-1] >= before:
                break
        return found

    async def folders(self, parent: str) -> list[str]:
        return sorted({f"{parent}/{path.rpartition('/')[0]}" for path in await self._bucket.names(parent)})

    async def read(self, folder: str, names: Iterable[str]) -> dict[str, Json]:
        found = await self._bucket.read(folder, names)
        return {name: self._parse(folder, name, content) for name, content in found.items()}

    async def delete(self, folder: str, names: Iterable[str]) -> None:
        await self._bucket.delete(folder, names)

    def _parse(self, folder: str, name: str, content: bytes) -> Json:
        try:
            return unseal(content).head
        except ValueError as error:
            path = f"{self._bucket.url}/{folder}/{name}"
            raise UnreadableRunError(f"{path} is damaged. Restore it, or delete it.") from error
