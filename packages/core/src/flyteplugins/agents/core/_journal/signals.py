"""Noticing what others write to a store: at once within this process, and otherwise by one poll for all waiters."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import TypeAlias

from .._codec import Json
from .._errors import JournalError
from .._process import PerProcess
from .protocol import Store

_LOCAL_POLL_SECONDS = 0.25
_REMOTE_POLL_SECONDS = 2

Callback: TypeAlias = Callable[[Json | JournalError], None]


def is_remote(store: Store) -> bool:
    return bool(store.url and "://" in store.url and not store.url.startswith("file://"))


def poll_seconds(store: Store) -> float:
    return _REMOTE_POLL_SECONDS if is_remote(store) else _LOCAL_POLL_SECONDS


class Bell:
    """Wakes one coroutine when any thread of this process rings for one of its topics."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung = asyncio.Event()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._rung.set)

    async def wait(self, seconds: float) -> None:
        """Sleep for that long, or until the bell rings. A ring since the last wait counts."""
        timer = self._loop.call_later(seconds, self._rung.set)
        try:
            await self._rung.wait()
        finally:
            timer.cancel()
            self._rung.clear()


_bells = PerProcess(dict[Hashable, set[Bell]])


@contextlib.contextmanager
def listening(*topics: Hashable) -> Iterator[Bell]:
    bell, bells = Bell(), _bells()
    for topic in topics:
        bells.setdefault(topic, set()).add(bell)
    try:
        yield bell
    finally:
        for topic in topics:
            (listeners := bells.get(topic, set())).discard(bell)
            if not listeners:
                bells.pop(topic, None)


def ring(topic: Hashable) -> None:
    for bell in list(_bells().get(topic, ())):
        bell.ring()


class _Poller:
    """Looks for the records that one event loop is waiting for in one folder."""

    def __init__(self, store: Store, folder: str, *, is_small: bool) -> None:
        self.callbacks: dict[Callback, str] = {}
        self._store = store
        self._folder = folder
        self._is_small = is_small
        # With a context of its own, since it outlives the run that started it.
        self.task = asyncio.create_task(self._poll(), context=contextvars.Context())

    async def _poll(self) -> None:
        with listening(self._folder) as bell:
            while True:
                await bell.wait(poll_seconds(self._store))
                names = set(self.callbacks.values())
                try:
                    if self._is_small:
                        names.intersection_update(await self._store.records.names(self._folder))
                    found = await self._store.records.read(self._folder, names) if names else {}
                except JournalError as error:
                    found = dict.fromkeys(names, error)
                for callback, name in list(self.callbacks.items()) if found else ():
                    if name in found:
                        callback(found[name])


_pollers = PerProcess(dict[Hashable, _Poller])


@contextlib.contextmanager
def expecting(store: Store, folder: str, name: str, callback: Callback, *, is_small: bool = False) -> Iterator[None]:
    """Within the block, call back at each poll that finds a record, with its value, or with the store's error.

    Whoever creates the record should `ring` for its folder. `is_small` says that listing the folder is cheaper than
    reading each name.
    """
    pollers, key = _pollers(), (asyncio.get_running_loop(), store.location, folder)
    if key not in pollers:
        pollers[key] = _Poller(store, folder, is_small=is_small)
    (poller := pollers[key]).callbacks[callback] = name
    try:
        yield
    finally:
        del poller.callbacks[callback]
        if not poller.callbacks:
            pollers.pop(key).task.cancel()
