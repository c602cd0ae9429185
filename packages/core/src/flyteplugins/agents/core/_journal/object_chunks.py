"""The chunks of captured files, on an object store."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import TypeVar

from .._records.blobs import Blob
from .bucket import Bucket
from .object_folder import RunFolder

T = TypeVar("T")

_FOLDER = "chunks"
_AT_ONCE = 16
_DELETED_TOGETHER = 100


class ObjectChunks:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    async def missing(self, digests: Collection[str]) -> set[str]:
        return set(digests) - await self._bucket.existing(_FOLDER, digests)

    async def put(self, chunks: Sequence[Blob]) -> None:
        await _for_each(chunks, lambda chunk: self._bucket.create(f"{_FOLDER}/{chunk.digest}", chunk.content))

    async def get(self, digests: Collection[str]) -> dict[str, bytes]:
        return await self._bucket.read(_FOLDER, digests)

    async def names(self) -> list[str]:
        return await self._bucket.names(_FOLDER)

    async def delete(self, digests: Collection[str]) -> None:
        names = list(digests)
        groups = (names[start : start + _DELETED_TOGETHER] for start in range(0, len(names), _DELETED_TOGETHER))
        await _for_each(groups, lambda group: self._bucket.delete(_FOLDER, group))

    def beat(self, run_id: str, content: bytes) -> None:
        self._bucket.overwrite(self._heartbeat(run_id), content)

    async def last_beat(self, run_id: str) -> bytes | None:
        return await self._bucket.get(self._heartbeat(run_id))

    async def delete_beat(self, run_id: str) -> None:
        """It is in the run's own folder, and has gone with that."""

    def _heartbeat(self, run_id: str) -> str:
        return f"{RunFolder(self._bucket, run_id).path}/writing"


async def _for_each(items: Iterable[T], request: Callable[[T], Awaitable[object]]) -> None:
    pending = iter(items)

    async def work() -> None:
        for item in pending:
            await request(item)

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
