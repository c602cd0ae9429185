"""A prefix in an object store, or a folder, whose objects only heartbeats and erasures ever change."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from .._errors import JournalError
from .._text import shorten
from .bucket_folder import FolderObjects

CONFLICT_PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0)


class Objects(Protocol):
    """The requests behind a `Bucket`, which describes them. `errors` are the exceptions that they raise."""

    errors: tuple[type[Exception], ...]

    async def put(self, path: str, content: bytes) -> bool:
        """Create an object durably. Return `False` if the path is taken, or somebody else is writing it."""

    async def get(self, paths: Sequence[str]) -> list[bytes | None]: ...

    async def exist(self, paths: Sequence[str]) -> list[bool]: ...

    async def stream(self, path: str, feed: Callable[[bytes], None]) -> None: ...

    async def names(self, folder: str) -> list[str]: ...

    def pages(self, folder: str, after: str) -> AsyncIterator[list[str]]: ...

    async def delete(self, paths: Sequence[str]) -> None: ...

    def overwrite(self, path: str, content: bytes) -> None: ...

    async def replace(self, path: str, content: bytes) -> None: ...

    async def remove_unfinished(self) -> None: ...


def folder_at(url: str) -> Path | None:
    """The folder that a store's URL names, unless it names a bucket."""
    return Path(url.removeprefix("file://")).expanduser().absolute() if urlsplit(url).scheme in ("", "file") else None


class Bucket:
    """`url` is one that Flyte's storage takes, such as `s3://bucket/prefix`, or a folder. What is read is durable."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._objects: Objects
        parts, folder = urlsplit(self.url), folder_at(self.url)
        self._conditions_checked = folder is not None
        if folder is not None:
            self._objects = FolderObjects(folder)
            return
        from .bucket_cloud import CloudObjects  # obstore is slow to import.

        try:
            self._objects = CloudObjects(parts.scheme, parts.netloc, parts.path)
        except CloudObjects.errors as error:
            raise self._unusable("", error) from error

    async def create(self, path: str, content: bytes) -> bytes:
        """Store `content` unless the path is taken, and return the content that is stored there."""
        for pause in CONFLICT_PAUSES:
            with self._explaining(path):
                if await self._objects.put(path, content):
                    await self._check_conditions(path, content)
                    return content
            # It may be ours after all, from a request that was sent again because its reply was lost.
            if (stored := await self.get(path)) is not None:
                return stored
            await asyncio.sleep(pause)  # S3 answers 409 while another request for the same path is under way.
        raise JournalError(f"{self.url}/{path} could be neither created nor read. Try again.")

    async def _check_conditions(self, path: str, content: bytes) -> None:
        if not self._conditions_checked and await self._objects.put(path, content):
            raise JournalError(
                f"The store {self.url} ignores conditional writes, so two workers could both do a step. Set "
                "FLYTE_AGENTS_STORE to a store that honours If-None-Match."
            )
        self._conditions_checked = True

    async def names(self, folder: str) -> list[str]:
        """The paths of all objects in a folder, from there and sorted."""
        with self._explaining(folder):
            return await self._objects.names(folder)

    async def pages(self, folder: str, after: str = "") -> AsyncIterator[list[str]]:
        """As `names`, but only those that sort after `after`, and fetched a page at a time."""
        with self._explaining(folder):
            async for page in self._objects.pages(folder, after):
                yield page

    async def read(self, folder: str, names: Iterable[str]) -> dict[str, bytes]:
        """The contents of those objects that exist."""
        if not (names := list(names)):
            return {}
        with self._explaining(folder):
            contents = await self._objects.get([f"{folder}/{name}" for name in names])
        return {name: content for name, content in zip(names, contents, strict=True) if content is not None}

    async def existing(self, folder: str, names: Iterable[str]) -> set[str]:
        """Those of these objects that exist. Their content is not fetched."""
        names = list(names)
        with self._explaining(folder):
            return set(itertools.compress(names, await self._objects.exist([f"{folder}/{name}" for name in names])))

    async def get(self, path: str) -> bytes | None:
        with self._explaining(path):
            return (await self._objects.get([path]))[0]

    async def stream(self, path: str, feed: Callable[[bytes], None]) -> None:
        """Pass an object to `feed` in chunks. A missing object has none."""
        with self._explaining(path):
            await self._objects.stream(path, feed)

    def overwrite(self, path: str, content: bytes) -> None:
        """Replace a heartbeat, and block until that is done. It need not survive a power cut."""
        with self._explaining(path):
            self._objects.overwrite(path, content)

    async def replace(self, path: str, content: bytes) -> None:
        """Replace an object durably. A reader gets either the old content or the new."""
        with self._explaining(path):
            await self._objects.replace(path, content)

    async def remove_unfinished(self) -> None:
        """Remove what killed writers have left of objects that they never finished."""
        with self._explaining(""):
            await self._objects.remove_unfinished()

    async def delete(self, folder: str, names: Iterable[str]) -> None:
        """Remove objects, in the order given."""
        if paths := [f"{folder}/{name}".lstrip("/") for name in names]:
            with self._explaining(folder or paths[0]):
                await self._objects.delete(paths)

    @contextlib.contextmanager
    def _explaining(self, path: str) -> Iterator[None]:
        try:
            yield
        except self._objects.errors as error:
            raise self._unusable(path, error) from error

    def _unusable(self, path: str, error: Exception) -> JournalError:
        cause = shorten(" ".join(str(error).partition("\n\nDebug source")[0].split()), 600)
        return JournalError(
            f"The store cannot be used at {self.url}/{path} ({type(error).__name__}: {cause}). Check that it is "
            "up, and that this worker may list, read and write there."
        )
