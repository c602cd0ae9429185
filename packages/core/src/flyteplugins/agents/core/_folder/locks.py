"""One run in a folder at a time, and one writing call within that run."""

import asyncio
import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

from .._errors import RunConflictError
from .._text import logger, printable

_descriptors: set[int] = set()


@contextlib.contextmanager
def claiming(root: Path) -> Iterator[None]:
    """Keep other runs out of a folder, of those within it and of those around it.

    The locks are on the folders themselves, so they need no file of ours, and end with the process.
    """
    with contextlib.ExitStack() as stack:
        for folder in (*reversed(root.parents), root):
            try:
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                _descriptors.add(descriptor)
                stack.callback(_close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_NB | (fcntl.LOCK_EX if folder == root else fcntl.LOCK_SH))
            except BlockingIOError:
                raise RunConflictError(
                    printable(f"Another live run has the folder {folder}{', or one within it' * (folder == root)}. ")
                    + "Wait for that run, or give each run a folder of its own."
                ) from None
            except OSError as error:  # A folder above may be unreadable, and NFS cannot lock a folder.
                if folder == root:
                    logger.warning("Cannot lock %s (%s), so keep other runs out of it.", root, error.strerror)
        yield


def _close(descriptor: int) -> None:
    if descriptor in _descriptors:
        _descriptors.remove(descriptor)
        os.close(descriptor)


def _close_in_child() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent has died."""
    for descriptor in list(_descriptors):
        _close(descriptor)


os.register_at_fork(after_in_child=_close_in_child)


class WriterQueue:
    """A lock that is handed on in order, to tasks on any event loop. Each holder is known by a token of its own."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._queue: dict[object, Future[None]] = {}

    @property
    def is_free(self) -> bool:
        return not self._queue

    def is_held_by(self, token: object) -> bool:
        with self._guard:
            return next(iter(self._queue), None) is token

    async def acquire(self, token: object) -> None:
        """Wait until it is this token's turn, or until the token is released."""
        with self._guard:
            turn = self._queue.setdefault(token, Future())
            self._hand_on()
        try:
            if not turn.done():
                await asyncio.shield(asyncio.wrap_future(turn))
        except asyncio.CancelledError:
            self.release(token)
            raise

    def release(self, token: object) -> None:
        with self._guard:
            if (turn := self._queue.pop(token, None)) and not turn.done():
                turn.set_result(None)
            self._hand_on()

    def _hand_on(self) -> None:
        if (first := next(iter(self._queue.values()), None)) and not first.done():
            first.set_result(None)
