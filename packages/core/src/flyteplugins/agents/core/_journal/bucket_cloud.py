"""Objects in S3, GCS or Azure, through the obstore client that Flyte's storage uses."""

import asyncio
import contextlib
import functools
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

import obstore
import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError, GenericError

from .._errors import JournalError
from .._flyte.private import object_store
from .._process import PerProcess
from .._records.blobs import CHUNK_SIZE
from .._text import logger
from .pool import for_each

T = TypeVar("T")

RETRY_PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0)
# No new try starts this long after the first failure. obstore has retries of its own, which an outage has used up.
_RETRY_SECONDS = 10
_REFUSED = re.compile(r"status code: 40[134]\b")  # For a listing, obstore has no exception of its own for these.
_PROBE_SECONDS = 5
_AT_ONCE = 32
_PAGE = 1000

_probes = PerProcess(list[bool])


class CloudObjects:
    """Every request is safe to send twice, since an object's content tells whose it is.

    So a broken connection is retried here. obstore does not retry one for a conditional write.
    """

    errors: tuple[type[Exception], ...] = (BaseError, OSError, ValueError, NotImplementedError)

    def __init__(self, protocol: str, bucket: str, prefix: str) -> None:
        self._store = _with_plain_deletes(object_store(protocol, bucket))
        self._prefix = prefix.strip("/")

    def _key(self, path: str) -> str:
        return f"{self._prefix}/{path}".strip("/")

    async def put(self, path: str, content: bytes) -> bool:
        try:
            await _retrying(lambda: obstore.put_async(self._store, self._key(path), content, mode="create"))
        except AlreadyExistsError:
            return False
        return True

    async def get(self, paths: Sequence[str]) -> list[bytes | None]:
        async def get_one(key: str) -> bytes:
            return bytes(await (await obstore.get_async(self._store, key)).bytes_async())

        return await self._for_each(paths, get_one)

    async def exist(self, paths: Sequence[str]) -> list[bool]:
        return list(map(bool, await self._for_each(paths, functools.partial(obstore.head_async, self._store))))

    async def _for_each(self, paths: Sequence[str], request: Callable[[str], Awaitable[T]]) -> list[T | None]:
        """Make a request for each object, several at a time. A missing object gives `None`."""
        found: dict[str, T] = {}

        async def fetch(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                found[path] = await _retrying(functools.partial(request, self._key(path)))

        await for_each(paths, fetch, at_once=_AT_ONCE)
        return [found.get(path) for path in paths]

    async def stream(self, path: str, feed: Callable[[bytes], None]) -> None:
        fed = 0

        async def feed_the_rest() -> None:
            nonlocal fed
            received = 0
            async for chunk in (await obstore.get_async(self._store, self._key(path))).stream(CHUNK_SIZE):
                start, received = received, received + len(chunk)
                if received > fed:
                    feed(bytes(chunk)[fed - start :])
                    fed = received

        with contextlib.suppress(FileNotFoundError):
            await _retrying(feed_the_rest)

    async def names(self, folder: str) -> list[str]:
        prefix = self._key(folder)
        found = await _retrying(lambda: obstore.list(self._store, prefix).collect_async())
        return sorted(item["path"][len(prefix) + 1 :] for item in found)

    async def pages(self, folder: str, after: str) -> AsyncIterator[list[str]]:
        prefix = self._key(folder)

        async def next_page() -> list[str]:
            offset = f"{prefix}/{after}" if after else None
            async for page in obstore.list(self._store, prefix, offset=offset, chunk_size=_PAGE):
                return [item["path"][len(prefix) + 1 :] for item in page]
            return []

        while names := await _retrying(next_page):
            yield names
            if len(names) < _PAGE:
                return
            after = names[-1]

    async def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                await _retrying(lambda: obstore.delete_async(self._store, self._key(path)))  # noqa: B023

    def overwrite(self, path: str, content: bytes) -> None:
        obstore.put(self._store, self._key(path), content)

    async def replace(self, path: str, content: bytes) -> None:
        await _retrying(lambda: obstore.put_async(self._store, self._key(path), content))

    async def remove_unfinished(self) -> None:
        """An object is stored whole or not at all."""


def _with_plain_deletes(store: obstore.store.ObjectStore) -> obstore.store.ObjectStore:
    """Some S3-compatible servers lack the bulk delete that obstore prefers, and it would retry that for minutes."""
    if not isinstance(store, obstore.store.S3Store):
        return store
    return obstore.store.S3Store(
        prefix=store.prefix,
        config={**store.config, "disable_bulk_delete": True},
        client_options=store.client_options,
        retry_config=store.retry_config,
        credential_provider=store.credential_provider,
    )


async def _retrying(request: Callable[[], Awaitable[T]]) -> T:
    await _check_runtime()
    deadline = math.inf
    for pause in RETRY_PAUSES:
        try:
            return await request()
        except GenericError as error:
            deadline = min(deadline, time.monotonic() + _RETRY_SECONDS)
            if time.monotonic() + pause > deadline or _REFUSED.search(str(error)):
                raise
            logger.debug("A request to the store failed, and is sent again.", exc_info=True)
        await asyncio.sleep(pause)
    return await request()


async def _check_runtime() -> None:
    """obstore's threads do not survive a fork, and every request would then wait for ever.

    Flyte or the program may have started them too, so the only way to know is to try a request in memory.
    """
    if any(probes := _probes()):
        return
    probe = asyncio.ensure_future(obstore.put_async(obstore.store.MemoryStore(), "probe", b""))
    done, _ = await asyncio.wait([probe], timeout=_PROBE_SECONDS)
    if not done:
        probe.cancel()
        raise JournalError(
            "This process cannot reach a bucket, because it was forked after its parent had used one. Start workers "
            'with multiprocessing.get_context("spawn"), or turn off your server\'s preloading.'
        )
    probes.append(True)
