"""One writer per run, on one machine.

A claim is a POSIX lock on one byte of a shared file. The kernel drops it the moment its process dies, and unlike
`flock` it is not inherited by a forked child that outlives the process.
"""

import errno
import fcntl
import hashlib
import os
from pathlib import Path


class Claims:
    """A process may have only one of these per file: closing any descriptor of it drops all the process's locks."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._held: set[str] = set()

    def acquire(self, key: str) -> bool:
        if acquired := self._lock(key, fcntl.LOCK_EX):
            self._held.add(key)
        return acquired

    def release(self, key: str) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _offset(key))
        self._held.remove(key)

    def is_free(self, key: str) -> bool:
        """Test with a shared lock, so that two processes that test at once do not take each other for the holder."""
        if free := self._lock(key, fcntl.LOCK_SH):
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _offset(key))
        return free

    def _lock(self, key: str, kind: int) -> bool:
        if key in self._held:
            return False
        try:
            fcntl.lockf(self._file, kind | fcntl.LOCK_NB, 1, _offset(key))
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            raise
        return True

    def stat(self) -> os.stat_result:
        return os.fstat(self._file)

    def close(self) -> None:
        os.close(self._file)


def _offset(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])
