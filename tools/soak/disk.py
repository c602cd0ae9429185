"""A disk that fills up: a tmpfs that only this process and its children can see, or else a limit on file size."""

import contextlib
import errno
import os
import resource
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from flyteplugins.agents.core._journal.database import FILE_NAME

_UNSHARE = ("unshare", "--user", "--map-root-user", "--mount")
_MOUNT = ("mount", "-t", "tmpfs", "-o", "size=8m", "soak")
_INSIDE = "SOAK_HAS_OWN_MOUNTS"


def enter_namespace() -> None:
    """Start this program again with mounts of its own, if the system lets any user do that."""
    if _INSIDE not in os.environ and shutil.which(_UNSHARE[0]):
        with tempfile.TemporaryDirectory() as folder:
            allowed = subprocess.run([*_UNSHARE, *_MOUNT, folder], capture_output=True).returncode == 0
        if allowed:
            os.execvpe(_UNSHARE[0], [*_UNSHARE, sys.executable, *sys.orig_argv[1:]], os.environ | {_INSIDE: "1"})


class SizeLimit:
    """`complaint` is what the run's error must say."""

    name, complaint = "RLIMIT_FSIZE", "file size limit"

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def fill(self, pid: int, room: int) -> None:
        """Leave the process only `room` more bytes."""
        limit = room + max((file.stat().st_size for file in self.folder.glob("*/*-wal")), default=0)
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (limit, limit))

    def free(self) -> None:
        """The limit ends with its process."""


class Tmpfs(SizeLimit):
    name, complaint = "ENOSPC on a tmpfs", "is on a full disk"

    def fill(self, pid: int, room: int) -> None:
        with (self.folder / "ballast").open("ab", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
            ballast.truncate(ballast.tell() - room)

    def free(self) -> None:
        (self.folder / "ballast").unlink(missing_ok=True)


def empty_wal(home: Path) -> None:
    """SQLite reuses its write-ahead log once that has grown, so a run could otherwise finish on a full disk."""
    with contextlib.closing(sqlite3.connect(home / FILE_NAME, timeout=60)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[SizeLimit]:
    folder.mkdir(parents=True)
    if _INSIDE not in os.environ:
        yield SizeLimit(folder)
        return
    subprocess.run([*_MOUNT, folder], check=True)
    try:
        yield Tmpfs(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
