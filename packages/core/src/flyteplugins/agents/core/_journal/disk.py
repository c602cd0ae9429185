"""Making files and folders survive a power cut."""

import contextlib
import errno
import fcntl
import os
import time
from pathlib import Path

_REMEMBERED_FOLDERS = 4096


def sync(descriptor: int) -> None:
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # On macOS, a plain fsync stops at the drive's cache.
        with contextlib.suppress(OSError):  # Its network file systems have only the plain one.
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable. As in SQLite, it is no error if the system does not allow that."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EACCES):
            raise


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """Create a folder and its missing parents, durably. Call this before anything is put in the folder.

    A folder that has something in it is therefore durable. An empty one may be that of a process which was killed here.
    """
    try:
        with os.scandir(folder) as entries:
            if any(entries):
                return
    except PermissionError:  # We can read any folder that we have made.
        return
    except FileNotFoundError:
        make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
    sync_folder(folder.parent)


class ChangedFolders:
    """Syncs the folders that a reader has looked at, but not those that have stayed the same since it last did."""

    def __init__(self) -> None:
        self._synced: dict[Path, tuple[int, int]] = {}

    def sync(self, folder: Path) -> None:
        """Call this after the read. The folder may be missing, or on a read-only file system."""
        try:
            now, status = time.time(), folder.stat()
            if self._synced.get(folder) == (version := (status.st_ino, status.st_ctime_ns)):
                return
            sync_folder(folder)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EROFS):
                raise
            return
        # Two changes within one tick of the file system's clock get the same time. Some clocks count whole seconds.
        tick = 0.05 if status.st_ctime_ns % 10**9 else 2
        if now - status.st_ctime > tick:
            if len(self._synced) >= _REMEMBERED_FOLDERS:
                self._synced.clear()
            self._synced[folder] = version
