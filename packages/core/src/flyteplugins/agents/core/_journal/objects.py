"""The journal on an object store."""

import contextlib
import shlex
import threading
from collections.abc import AsyncIterator, Iterable, Sequence

from .._codec import Json
from .._errors import JournalError, RunConflictError
from .._text import logger
from . import encoding
from .bucket import Bucket
from .object_log import RUNS, ObjectLog, sealed, unfinished_folder, unsealed
from .protocol import Listed, Log, StoredRun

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
        log = ObjectLog(self._bucket, run_id, origin)
        try:
            await log.take_over(self._holder)
            yield log
        finally:
            try:
                await log.close()
            finally:
                _live.remove(key)

    async def unfinished(self, origin: str) -> Sequence[str]:
        folder = unfinished_folder(origin)
        found = (await self._bucket.read(folder, await self._bucket.names(folder))).values()
        return [run_id for run_id in map(bytes.decode, found) if (self.location, run_id) not in _live]

    async def listing(self) -> list[Listed]:
        folders: dict[str, list[str]] = {}
        for path in await self._bucket.names(RUNS):
            if path.rpartition("/")[2].isdecimal():
                folders.setdefault(path.rpartition("/")[0], []).append(path)
        # An object at either end may be a claim, which has no entry.
        ends = await self._bucket.read(RUNS, {path for paths in folders.values() for path in (*paths[:2], paths[-1])})
        return list(filter(None, [await self._listed(paths, ends) for paths in folders.values()]))

    async def _listed(self, paths: list[str], read: dict[str, bytes]) -> Listed | None:
        async def bodies(order: Iterable[str]) -> list[bytes]:
            for path in order:
                if found := unsealed(read.get(path) or (await self._bucket.read(RUNS, [path]))[path])[1]:
                    return found
            return []

        try:
            head, first, last = unsealed(read[paths[0]])[0], await bodies(paths), await bodies(reversed(paths))
            ends = map(encoding.decode_head, (*first[:1], *last[-1:]))
            return Listed(head["run"], head["origin"], next(ends), next(ends)) if first else None
        except (KeyError, ValueError):
            logger.warning("The run at %s/%s/%s is damaged, and is left out.", self.location, RUNS, paths[0])
            return None

    async def load(self, run_id: str) -> StoredRun:
        return await ObjectLog(self._bucket, run_id, "").stored()

    async def add(self, runs: Sequence[StoredRun]) -> None:
        for run in reversed(runs):
            await ObjectLog(self._bucket, run.id, run.origin).create(run.entries)

    async def remove(self, run_ids: Sequence[str]) -> None:
        for run_id in run_ids:
            await ObjectLog(self._bucket, run_id, "").remove()


class _ObjectRecords:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    async def create(self, folder: str, name: str, value: Json) -> Json:
        return self._parsed(folder, name, await self._bucket.create(f"{folder}/{name}", sealed(value, [])))

    async def names(self, folder: str) -> list[str]:
        return await self._bucket.names(folder)

    async def folders(self, parent: str) -> list[str]:
        return sorted({f"{parent}/{path.rpartition('/')[0]}" for path in await self._bucket.names(parent)})

    async def read(self, folder: str, names: Iterable[str]) -> dict[str, Json]:
        found = await self._bucket.read(folder, names)
        return {name: self._parsed(folder, name, content) for name, content in found.items()}

    async def delete(self, folder: str, names: Iterable[str]) -> None:
        await self._bucket.delete(folder, names)

    def _parsed(self, folder: str, name: str, content: bytes) -> Json:
        try:
            return unsealed(content)[0]
        except ValueError as error:
            raise JournalError(f"{self._bucket.url}/{folder}/{name} is damaged. Restore it, or delete it.") from error
