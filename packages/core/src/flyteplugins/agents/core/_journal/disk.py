"""Making files and folders survive a power cut."""

import contextlib
import errno
import fcntl
import itertools
import os
from pathlib import Path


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
    """Create a folder and its missing parents, durably."""
    missing = list(itertools.takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    folder.mkdir(mode, parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)
