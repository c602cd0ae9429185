"""One run's folder on an object store, and how it is read.

The log is a sequence of numbered objects, each created once. An object has a line with a checksum, a line about its
writer (the head), and a line for each entry. Blobs, heartbeats and a marker for each child run lie beside them.
"""

import asyncio
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .._codec import Json, digest, dumps
from .._errors import UnreadableRunError
from .._records import encoding
from .._records.blobs import Blob, BlobReader
from .._records.entries import FORMAT, Entry
from .bucket import Bucket
from .lease import is_alive

RUNS = "runs"
_BLOBS_AT_ONCE = 8
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Batch:
    """One numbered object.

    A head with "run" is a claim: its writer holds the run from there on. With "ended", its writer has let go, and may
    have left a "summary". With "deleted", its writer is deleting the run, along with the index markers that it lists.
    "dropped" names the blobs that its entries had before an erasure replaced them.
    """

    head: dict[str, Json]
    bodies: Sequence[bytes] = ()


def seal(head: Json, bodies: Iterable[str] = ()) -> bytes:
    content = "\n".join([dumps(head), *bodies]).encode()
    return b"%d\n%s" % (zlib.crc32(content), content)


def unseal(sealed: bytes) -> Batch:
    """Raises `ValueError` if the object is not what `seal` made."""
    checksum, _, content = sealed.partition(b"\n")
    if checksum != b"%d" % zlib.crc32(content):
        raise ValueError("it is altered")
    head, *bodies = content.split(b"\n")
    return Batch(json.loads(head), bodies)


def folder_name(run_id: str) -> str:
    return digest(run_id, 32)


class RunFolder:
    """`names` are the folder's objects as `refresh` last saw them."""

    def __init__(self, bucket: Bucket, run_id: str, name: str | None = None) -> None:
        self.bucket = bucket
        self.run_id = run_id
        self.name = name or folder_name(run_id)
        self.path = f"{RUNS}/{self.name}"
        self.names: list[str] = []

    @classmethod
    async def listed(cls, bucket: Bucket, run_id: str) -> "RunFolder":
        """A run's folder, with the names of the objects that it has now."""
        folder = cls(bucket, run_id)
        await folder.refresh()
        return folder

    async def refresh(self) -> None:
        self.names = await self.bucket.names(self.path)

    @property
    def length(self) -> int:
        """The number of the last object."""
        return max((int(name) for name in self.names if name.isdecimal()), default=0)

    async def last_head(self) -> dict[str, Json]:
        """The head of the last object, or an empty one if that cannot be read."""
        try:
            return unseal((self.length and await self.bucket.get(self._numbered(self.length))) or b"").head
        except ValueError:
            return {}

    async def _read_listed(self) -> tuple[list[str], dict[str, bytes]]:
        """The names that the log's objects must have, and the content of those that are there."""
        wanted = [f"{number:09}" for number in range(1, self.length + 1)]
        return wanted, await self.bucket.read(self.path, set(wanted) & set(self.names))

    async def batches(self) -> list[Batch]:
        """Every object of the log. A run that is being deleted has only the one that says so."""
        wanted, found = await self._read_listed()
        missing_before: set[str] = set()
        # Somebody may be deleting the run, so a gap counts as damage only if a second look finds the same one.
        while (missing := set(wanted) - found.keys()) and missing != missing_before:
            missing_before = missing
            await self.refresh()
            wanted, found = await self._read_listed()
        if wanted and wanted[-1] in found and b'\n{"deleted":' in found[wanted[-1]][:24]:
            wanted = wanted[-1:]
        batches: list[Batch] = []
        for name in wanted:
            try:
                batches.append(unseal(found[name]))
            except (KeyError, ValueError) as error:
                position = sum(len(batch.bodies) for batch in batches) + 1
                raise self.damaged(position, f"object {name} is missing or altered") from error
            if batches[-1].head.get("format", FORMAT) > FORMAT:
                newer = encoding.NewerFormatError(batches[-1].head["format"])
                raise self._too_new(newer) from newer
        return batches

    async def entries(self, batches: Sequence[Batch], *, after: int = 0, results: bool = True) -> list[Entry]:
        slots = asyncio.Semaphore(_BLOBS_AT_ONCE)
        parsed = [encoding.parse(body, results=results) for batch in batches for body in batch.bodies][after:]

        async def fetch(position: int, record: Json, blob: str) -> None:
            async with slots:
                await self.bucket.stream(f"{self.path}/blob-{blob}", (reader := BlobReader(blob)).feed)
            try:
                record["value"] = reader.value()
            except ValueError as error:
                raise self.damaged(position, str(error)) from error

        await asyncio.gather(*(fetch(at, record, blob) for at, (record, blob) in enumerate(parsed, after + 1) if blob))
        entries: list[Entry] = []
        try:
            for record, _ in parsed:
                entries.append(encoding.from_record(record))
        except encoding.NewerFormatError as error:
            raise self._too_new(error) from error
        except ValueError as error:
            raise self.damaged(after + len(entries) + 1, str(error)) from error
        return entries

    async def create(self, number: int, content: bytes) -> bool:
        """Create a numbered object. Return `False` if another writer has."""
        return await self.bucket.create(self._numbered(number), content) == content

    async def create_after(self, head: Json, content: bytes) -> bool:
        """Create the object after the last, whose head was `head`. Return `False` if the log has changed since.

        A deletion frees the numbers, so a free number does not show that the objects before it are still there.
        """
        if not await self.create(number := self.length + 1, content):
            return False
        if self.length and await self.last_head() != head:
            await self.bucket.delete("", [self._numbered(number)])
            return False
        return True

    async def replace(self, number: int, content: bytes) -> None:
        await self.bucket.replace(self._numbered(number), content)

    async def delete_blobs(self, digests: Iterable[str]) -> None:
        await self.bucket.delete(self.path, {f"blob-{blob}" for blob in digests}.intersection(self.names))

    async def store_blobs(self, blobs: Iterable[Blob | None]) -> None:
        await asyncio.gather(*(self.bucket.create(f"{self.path}/blob-{b.digest}", b.content) for b in blobs if b))

    async def finish_deletion(self) -> None:
        """If the run is being deleted, wait until it is gone, or remove it if the process that began has died.

        If two processes removed its objects, the slower one could remove those of a new run with the same id.
        """
        while "deleted" in (head := await self.last_head()):
            if await is_alive(self.bucket, self.path, head):
                await asyncio.sleep(_POLL_SECONDS)
            elif await self.last_head() == head:
                await self.remove_objects(head["deleted"])
            await self.refresh()

    async def remove_objects(self, markers: Sequence[str]) -> None:
        """Delete everything in order, and last of all the object that says that the run is deleted."""
        last = f"{self.length:09}"
        await self.bucket.delete("", markers)
        await self.bucket.delete(self.path, [name for name in self.names if name != last])
        await self.bucket.delete(self.path, [last])

    async def has_lost_objects(self) -> bool:
        """List the folder again, and return whether a deletion or an erasure has removed any of its objects."""
        listed = set(self.names)
        await self.refresh()
        return not listed <= set(self.names)

    def damaged(self, position: int, how: str) -> UnreadableRunError:
        return UnreadableRunError(
            f"Run {self.run_id!r} at {self.bucket.url}/{self.path} is damaged (entry {position}: {how}). "
            "Restore it, or use another run_id=."
        )

    def _too_new(self, error: encoding.NewerFormatError) -> UnreadableRunError:
        return UnreadableRunError(f"Run {self.run_id!r} at {self.bucket.url} {error}")

    def _numbered(self, number: int) -> str:
        return f"{self.path}/{number:09}"


def holding_claim(batches: Sequence[Batch]) -> Json:
    """The claim of the attempt that holds the run, or `None` if the last one has let go."""
    if not batches or "ended" in batches[-1].head:
        return None
    return next((batch.head for batch in reversed(batches) if "run" in batch.head), None)


def origin_of(batches: Sequence[Batch]) -> str:
    return str(batches[0].head.get("origin", "")) if batches else ""
