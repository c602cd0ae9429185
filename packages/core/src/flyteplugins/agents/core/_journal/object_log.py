"""One run's log on an object store.

A run's log is a sequence of numbered objects, each created once. A writer takes a run over by creating the next number,
which is the very one that any older writer needs for its next write.
"""

import asyncio
import json
import uuid
import zlib
from collections import deque
from collections.abc import Awaitable, Iterable, Sequence
from concurrent.futures import Future

from .._codec import Json, digest, dumps
from .._errors import JournalError, RunConflictError
from . import encoding
from .bucket import Bucket
from .protocol import Entry, StoredRun

_BLOB = "blob-"
RUNS = "runs"


class ObjectLog:
    def __init__(self, bucket: Bucket, run_id: str, origin: str) -> None:
        self._bucket = bucket
        self._run_id = run_id
        self._origin = origin
        self._folder = f"{RUNS}/{digest(run_id, 32)}"
        self._writer = uuid.uuid4().hex
        self._batches: list[bytes] = []
        self._length = 0
        self._is_new = True
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[str, encoding.Blob | None, bool, Future[None]]] = deque()
        self._flushing: asyncio.Task[None] | None = None
        self._broken: Exception | None = None
        self._closed = False

    async def take_over(self, holder: dict[str, Json]) -> None:
        self._batches = await self._load()
        claim = sealed({"writer": self._writer, "run": self._run_id, "origin": self._origin, **holder}, [])
        for batch in self._batches:
            self._notice(batch, holder)
        while (standing := await self._bucket.create(self._path(len(self._batches) + 1), claim)) != claim:
            self._notice(standing, holder)
            self._batches.append(standing)
        self._length = len(self._batches) + 1

    def _notice(self, batch: bytes, holder: dict[str, Json]) -> None:
        head, bodies = self._unsealed(batch)
        self._is_new &= not bodies
        if head.get("holder") == holder["holder"] and head["attempt"] > holder["attempt"]:
            raise self._taken_over()

    async def _load(self) -> list[bytes]:
        names = [name for name in await self._bucket.names(self._folder) if name.isdecimal()]
        found = await self._bucket.read(self._folder, names)
        wanted = [f"{number:09}" for number in range(1, len(names) + 1)]
        if missing := [name for name in wanted if name not in found]:
            raise self._damaged(f"object {missing[0]} is missing")
        return [found[name] for name in wanted]

    async def read(self) -> Sequence[Entry]:
        # What the take-over read is handed out once, so that memory does not grow with the run.
        batches, self._batches = self._batches if len(self._batches) + 1 == self._length else await self._load(), []
        return await self._entries(batches)

    async def _entries(self, batches: list[bytes]) -> list[Entry]:
        bodies = [body for batch in batches for body in self._unsealed(batch)[1]]
        names = [f"{_BLOB}{blob}" if (blob := json.loads(body).get("blob")) else "" for body in bodies]
        blobs = await self._bucket.read(self._folder, set(names) - {""})
        try:
            return [encoding.decode(body, blobs.get(name)) for body, name in zip(bodies, names, strict=True)]
        except ValueError as error:
            raise self._damaged(str(error)) from error

    async def stored(self) -> StoredRun:
        """The run as it is, for somebody who is not its writer."""
        batches = await self._load()
        origin = self._unsealed(batches[0])[0]["origin"] if batches else ""
        return StoredRun(self._run_id, origin, await self._entries(batches))

    async def create(self, entries: Sequence[Entry]) -> None:
        """Store a whole new run as one object."""
        bodies, blobs = zip(*map(encoding.encode, entries), strict=True)
        await asyncio.gather(*map(self._store_blob, filter(None, blobs)))
        batch = sealed({"writer": self._writer, "run": self._run_id, "origin": self._origin}, bodies)
        names = [name for name in await self._bucket.names(self._folder) if name.isdecimal()]
        if await self._bucket.create(self._path(len(names) + 1), batch) != batch:
            raise RunConflictError(f"Run {self._run_id!r} is being written by somebody else.")

    async def remove(self) -> None:
        """From the first object on, so that a run that is half gone reads as damaged and not as less work."""
        origin = (await self.stored()).origin
        await self._bucket.delete(self._folder, await self._bucket.names(self._folder))
        await self._bucket.delete(unfinished_folder(origin), [self._folder.rpartition("/")[2]])

    def _store_blob(self, blob: encoding.Blob) -> Awaitable[bytes]:
        return self._bucket.create(f"{self._folder}/{_BLOB}{blob.digest}", blob.content)

    async def append(self, entry: Entry, *, finished: bool = False) -> None:
        if self._closed:
            raise JournalError(f"This attempt of run {self._run_id!r} has ended, so it can record nothing more.")
        done: Future[None] = Future()
        self._waiting.append((*encoding.encode(entry), finished, done))
        self._loop.call_soon_threadsafe(self._start_flushing)  # A tool may write from a loop of its own.
        await asyncio.shield(asyncio.wrap_future(done))

    def _start_flushing(self) -> asyncio.Task[None]:
        if self._flushing is None or self._flushing.done():
            self._flushing = self._loop.create_task(self._flush())
        return self._flushing

    async def _flush(self) -> None:
        """Entries that wait together share one object."""
        while self._waiting:
            batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
            bodies, blobs, finished, waiters = zip(*batch, strict=True)
            try:
                await self._write(bodies, filter(None, blobs), any(finished))
            except Exception as error:  # noqa: BLE001 - raised again in each `append`
                self._broken = error  # The object may exist all the same, so the next number is unknown.
            for waiter in waiters:
                waiter.set_exception(self._broken) if self._broken else waiter.set_result(None)

    async def _write(self, bodies: Iterable[str], blobs: Iterable[encoding.Blob], finished: bool) -> None:
        if self._broken:
            return
        marker = unfinished_folder(self._origin), self._folder.rpartition("/")[2]
        before = list(map(self._store_blob, blobs))
        if self._is_new and self._origin:
            before.append(self._bucket.create("/".join(marker), self._run_id.encode()))
        await asyncio.gather(*before)
        batch = sealed({"writer": self._writer}, bodies)
        if await self._bucket.create(self._path(self._length + 1), batch) != batch:
            raise self._taken_over()
        self._length, self._is_new = self._length + 1, False
        if finished and self._origin:
            await self._bucket.delete(marker[0], [marker[1]])

    async def close(self) -> None:
        self._closed = True
        await asyncio.shield(self._start_flushing())

    def _path(self, number: int) -> str:
        return f"{self._folder}/{number:09}"

    def _unsealed(self, batch: bytes) -> tuple[Json, list[bytes]]:
        try:
            return unsealed(batch)
        except ValueError as error:
            raise self._damaged(str(error)) from error

    def _damaged(self, how: str) -> JournalError:
        where = f"{self._bucket.url}/{self._folder}"
        return JournalError(f"Run {self._run_id!r} at {where} is damaged ({how}). Restore it, or use another run_id=.")

    def _taken_over(self) -> RunConflictError:
        return RunConflictError(f"Run {self._run_id!r} has been taken over by a newer attempt, so this one stops.")


def sealed(head: Json, bodies: Iterable[str]) -> bytes:
    """Lines of JSON, after a line with their checksum."""
    content = "\n".join([dumps(head), *bodies]).encode()
    return b"%d\n%s" % (zlib.crc32(content), content)


def unsealed(sealed: bytes) -> tuple[Json, list[bytes]]:
    checksum, _, content = sealed.partition(b"\n")
    if checksum != b"%d" % zlib.crc32(content):
        raise ValueError("an object is altered")
    head, *bodies = content.split(b"\n")
    return json.loads(head), bodies


def unfinished_folder(origin: str) -> str:
    return f"unfinished/{digest(origin, 32)}"
