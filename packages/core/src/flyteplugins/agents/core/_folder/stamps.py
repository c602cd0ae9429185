"""Tells whether a file has changed, without reading it."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeAlias, TypeVar

T = TypeVar("T")

# A file's mode, size, inode, and its modification and change times. No program can set the last of these back.
Stamp: TypeAlias = tuple[int, int, int, int, int]
# The indexes of those. A scan makes a stamp for every file, and a named tuple is slower to make.
MODE, SIZE, INODE, MODIFIED, CHANGED = range(5)


def stamp_of(found: os.stat_result) -> Stamp:
    return found.st_mode, found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns


def tick_of(nanoseconds: int) -> float:
    """How far a file's time may lag behind the clock, in seconds. Some file systems keep only whole seconds."""
    return 0.02 if nanoseconds % 10**9 else 2


def is_settled(stamp: Stamp, now: float) -> bool:
    """Whether any change after `now` is sure to give the file another stamp."""
    return stamp[CHANGED] / 1e9 + tick_of(stamp[CHANGED]) < now


class FileCache(Generic[T]):
    """Keeps what was read from each file, until that file changes."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[Stamp, T]] = {}

    def get(self, path: Path, read: Callable[[Stamp], T]) -> T:
        """Raises `OSError` if the file is not there."""
        began, stamp = time.time(), stamp_of(path.stat())
        if (known := self._known.get(path)) and known[0] == stamp:
            return known[1]
        value = read(stamp)
        if is_settled(stamp, began):
            self._known[path] = stamp, value
        return value
