"""A prefix in an object store, in which objects are created and never changed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import obstore
import obstore.exceptions
import obstore.store

from .._errors import JournalError
from .._flyte.private import object_store
from .._records.blobs import CHUNK_SIZE
from .._text import shorten

_AT_ONCE = 32
_PAGE = 1000


class Bucket:
    """`url` is one that Flyte's storage takes, such as `s3://bucket/prefix`, or a folder."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._checked = False
        parts = urlsplit(self.url)
        with self._explaining(""):
            if parts.scheme in ("", "file"):
                self._store: Any = obstore.store.LocalStore("/")
                self._prefix = str(Path(self.url.removeprefix("file://")).expanduser().absolute()).strip("/")
            else:
                self._store, self._prefix = object_store(parts.scheme, parts.netloc), parts.path.strip("/")

    def _key(self, path: str) -> str:
        return f"{self._prefix}/{path}".strip("/")

    async def create(self, path: str, content: bytes) -> bytes:
        """Store `content` unless the path is taken, and return the content that is stored there."""
        if await self._put(path, content):
            if not self._checked and await self._put(path, content):
                raise JournalError(
                    f"The store {self.url} ignores conditional writes, so two workers could both do a step. Set "
                    "FLYTE_AGENTS_STORE to a store that honours If-None-Match."
                )
            self._checked = True
            return content
        # It may be ours after all, from a request that was sent again because its reply was lost.
        if (standing := await self.get(path)) is None:
            raise JournalError(f"{self.url}/{path} could be neither created nor read. Try again.")
        return standing

    async def _put(self, path: str, content: bytes) -> bool:
        with self._explaining(path):
            try:
                await obstore.put_async(self._store, self._key(path), content, mode="create")
            except obstore.exceptions.AlreadyExistsError:
                return False
        return True

    async def names(self, folder: str) -> list[str]:
        """The paths of all objects in a folder, from there and sorted."""
        start = len(self._key(folder)) + 1
        with self._explaining(folder):
            found = await obstore.list(self._store, self._key(folder)).collect_async()
        return sorted(item["path"][start:] for item in found)

    async def pages(self, folder: str, after: str = "") -> AsyncIterator[list[str]]:
        """As `names`, but only those that sort after `after`, and fetched a page at a time."""
        if isinstance(self._store, obstore.store.LocalStore):  # Cloud stores list in order, and a folder does not.
            yield [name for name in await self.names(folder) if name > after]
            return
        prefix = self._key(folder)
        with self._explaining(folder):
            offset = f"{prefix}/{after}" if after else None
            async for page in obstore.list(self._store, prefix, offset=offset, chunk_size=_PAGE):
                yield [item["path"][len(prefix) + 1 :] for item in page]

    async def read(self, folder: str, names: Iterable[str]) -> dict[str, bytes]:
        """The contents of those objects that exist."""
        pending, found = iter(names), dict[str, bytes]()

        async def reader() -> None:
            for name in pending:
                if (content := await self.get(f"{folder}/{name}")) is not None:
                    found[name] = content

        await asyncio.gather(*(reader() for _ in range(_AT_ONCE)))
        return found

    async def get(self, path: str) -> bytes | None:
        with self._explaining(path), contextlib.suppress(FileNotFoundError):
            return bytes(await (await obstore.get_async(self._store, self._key(path))).bytes_async())
        return None

    async def stream(self, path: str, feed: Callable[[bytes], None]) -> None:
        """Pass an object to `feed` in chunks. A missing object has none."""
        with self._explaining(path), contextlib.suppress(FileNotFoundError):
            async for chunk in (await obstore.get_async(self._store, self._key(path))).stream(CHUNK_SIZE):
                feed(bytes(chunk))

    def overwrite(self, path: str, content: bytes) -> None:
        """Replace an object, and block until that is done. Only heartbeats are ever replaced."""
        with self._explaining(path):
            obstore.put(self._store, self._key(path), content)

    async def delete(self, folder: str, names: Iterable[str]) -> None:
        """Remove objects, in the order given."""
        for name in names:
            path = f"{folder}/{name}".lstrip("/")
            with self._explaining(path), contextlib.suppress(FileNotFoundError):
                await obstore.delete_async(self._store, self._key(path))

    @contextlib.contextmanager
    def _explaining(self, path: str) -> Iterator[None]:
        try:
            yield
        except (obstore.exceptions.BaseError, OSError, ValueError, NotImplementedError) as error:
            cause = shorten(" ".join(str(error).partition("\n\nDebug source")[0].split()), 600)
            raise JournalError(
                f"The store cannot be used at {self.url}/{path} ({type(error).__name__}: {cause}). Check that it is "
                "up, and that this worker may list, read and write there."
            ) from error
