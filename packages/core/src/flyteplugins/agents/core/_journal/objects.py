"""The journal on an object store.

A run's log is a sequence of numbered objects, each created once. A writer takes a run over by creating the next number,
which is the very one that any older writer needs for its next write.
"""

import asyncio
import contextlib
import json
import shlex
import threading
import uuid
import zlib
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence
from concurrent.futures import Future

from .._codec import Json, digest, dumps
from .._errors import JournalError, RunConflictError
from . import encoding
from .bucket import Bucket
from .protocol import Entry, Log

_BLOB = "blob-"
_live: set[tuple[str, str]] = set()
_live_lock = threading.Lock()


class ObjectJournal:
    """`holder` names the Flyte action that writes, and `attempt` is its number: an older one cannot take a run back."""

    def __init__(self, bucket: Bucket, holder: str = "", attempt: int = 0) -> None:
        self._bucket = bucket
        self._holder = {"holder": holder, "attempt": attempt}
        self.location = bucket.url
        self.option = f" --store {shlex.quote(bucket.url)}"
        self.records = _ObjectRecords(bucket)

    @contextlib.asynccontextmanager
    async def open(self, run_id: str, origin: str) -> AsyncIterator[Log]:
        key = self.location, run_id
        with _live_lock:
            if key in _live:
                raise RunConflictError(f"Run {run_id!r} is already running here. Wait for it, or use another run_id=.")
            _live.add(key)
        log = _ObjectLog(self._bucket, run_id, origin)
        try:
            await log.take_over(self._holder)
            yield log
        finally:
            try:
                await log.close()
            finally:
                _live.remove(key)

    async def unfinished(self, origin: str) -> Sequence[str]:
        folder = _unfinished_folder(origin)
        found = (await self._bucket.read(folder, await self._bucket.names(folder))).values()
        return [run_id for run_id in map(bytes.decode, found) if (self.location, run_id) not in _live]


class _ObjectLog:
    def __init__(self, bucket: Bucket, run_id: str, origin: str) -> None:
        self._bucket = bucket
        self._run_id = run_id
        self._origin = origin
        self._folder = f"runs/{digest(run_id, 32)}"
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
        claim = _sealed({"writer": self._writer, "run": self._run_id, "origin": self._origin, **holder}, [])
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
        bodies = [body for batch in batches for body in self._unsealed(batch)[1]]
        names = [f"{_BLOB}{blob}" if (blob := json.loads(body).get("blob")) else "" for body in bodies]
        blobs = await self._bucket.read(self._folder, set(names) - {""})
        try:
            return [encoding.decode(body, blobs.get(name)) for body, name in zip(bodies, names, strict=True)]
        except ValueError as error:
            raise self._damaged(str(error)) from error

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
        marker = _unfinished_folder(self._origin), self._folder.rpartition("/")[2]
        before = [self._bucket.create(f"{self._folder}/{_BLOB}{blob.digest}", blob.content) for blob in blobs]
        if self._is_new and self._origin:
            before.append(self._bucket.create("/".join(marker), self._run_id.encode()))
        await asyncio.gather(*before)
        batch = _sealed({"writer": self._writer}, bodies)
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
            return _unsealed(batch)
        except ValueError as error:
            raise self._damaged(str(error)) from error

    def _damaged(self, how: str) -> JournalError:
        where = f"{self._bucket.url}/{self._folder}"
        return JournalError(f"Run {self._run_id!r} at {where} is damaged ({how}). Restore it, or use another run_id=.")

    def _taken_over(self) -> RunConflictError:
        return RunConflictError(f"Run {self._run_id!r} has been taken over by a newer attempt, so this one stops.")


class _ObjectRecords:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    async def create(self, folder: str, name: str, value: Json) -> Json:
        return self._parsed(folder, name, await self._bucket.create(f"{folder}/{name}", _sealed(value, [])))

    async def names(self, folder: str) -> list[str]:
        return await self._bucket.names(folder)

    async def read(self, folder: str, names: Iterable[str]) -> dict[str, Json]:
        found = await self._bucket.read(folder, names)
        return {name: self._parsed(folder, name, content) for name, content in found.items()}

    async def delete(self, folder: str, names: Iterable[str]) -> None:
        await self._bucket.delete(folder, names)

    def _parsed(self, folder: str, name: str, content: bytes) -> Json:
        try:
            return _unsealed(content)[0]
        except ValueError as error:
            raise JournalError(f"{self._bucket.url}/{folder}/{name} is damaged. Restore it, or delete it.") from error


def _sealed(head: Json, bodies: Iterable[str]) -> bytes:
    """Lines of JSON, after a line with their checksum."""
    content = "\n".join([dumps(head), *bodies]).encode()
    return b"%d\n%s" % (zlib.crc32(content), content)


def _unsealed(sealed: bytes) -> tuple[Json, list[bytes]]:
    checksum, _, content = sealed.partition(b"\n")
    if checksum != b"%d" % zlib.crc32(content):
        raise ValueError("an object is altered")
    head, *bodies = content.split(b"\n")
    return json.loads(head), bodies


def _unfinished_folder(origin: str) -> str:
    return f"unfinished/{digest(origin, 32)}"
