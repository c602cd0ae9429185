"""The chunks of captured files, on an object store."""

from collections.abc import Collection, Sequence

from .._records.blobs import Blob
from .bucket import Bucket
from .object_folder import RunFolder
from .pool import for_each

_FOLDER = "chunks"
_AT_ONCE = 16
_DELETED_TOGETHER = 100


class ObjectChunks:
    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    async def missing(self, digests: Collection[str]) -> set[str]:
        return set(digests) - await self._bucket.existing(_FOLDER, digests)

    async def put(self, chunks: Sequence[Blob]) -> None:
        await for_each(
            chunks, lambda chunk: self._bucket.create(f"{_FOLDER}/{chunk.digest}", chunk.content), at_once=_AT_ONCE
        )

    async def get(self, digests: Collection[str]) -> dict[str, bytes]:
        return await self._bucket.read(_FOLDER, digests)

    async def names(self) -> list[str]:
        return await self._bucket.names(_FOLDER)

    async def delete(self, digests: Collection[str]) -> None:
        names = list(digests)
        groups = (names[start : start + _DELETED_TOGETHER] for start in range(0, len(names), _DELETED_TOGETHER))
        await for_each(groups, lambda group: self._bucket.delete(_FOLDER, group), at_once=_AT_ONCE)

    def beat(self, run_id: str, content: bytes) -> None:
        self._bucket.overwrite(self._heartbeat(run_id), content)

    async def last_beat(self, run_id: str) -> bytes | None:
        return await self._bucket.get(self._heartbeat(run_id))

    async def delete_beat(self, run_id: str) -> None:
        """It is in the run's own folder, and has gone with that."""

    def _heartbeat(self, run_id: str) -> str:
        return f"{RunFolder(self._bucket, run_id).path}/writing"
