"""A simulated power cut, which keeps only what POSIX promises to keep.

A file has the content of its last sync, or none. A folder has the names of its last sync, or none. So a new file
survives only if both it and its folder were synced, and a deleted one comes back unless its folder was.
"""

import contextlib
import os
import shutil
import stat
import threading
from pathlib import Path


class Disk:
    """What has been synced under `root`. Whatever is there at the start counts as synced."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        # These three go by inode number. An open descriptor keeps a deleted file's number from being used again.
        self._descriptors: dict[int, int] = {}
        self._contents: dict[int, bytes] = {}
        self._names: dict[int, dict[str, int]] = {}
        self._sync_all()

    def synced(self, path: Path) -> None:
        """Note a sync. `path` may be a descriptor in /proc, of a process that is being killed."""
        with self._lock, contextlib.suppress(FileNotFoundError, PermissionError, ProcessLookupError):
            if path.resolve().is_relative_to(self._root):
                self._sync(path)

    def cut_power(self) -> None:
        """Replace the files with what has been synced. No process may have them open."""
        with self._lock:
            top = self._root.stat().st_ino
            shutil.rmtree(self._root)
            self._restore(top, self._root)
            self.close()
            self._sync_all()

    def close(self) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)
        self._descriptors, self._contents, self._names = {}, {}, {}

    def _sync_all(self) -> None:
        for path in (self._root, *self._root.rglob("*")):
            self._sync(path)

    def _sync(self, path: Path) -> None:
        inode = self._hold(path)
        held = Path(f"/proc/self/fd/{self._descriptors[inode]}")
        if not self._is_folder(inode):
            self._contents[inode] = held.read_bytes()
            return
        names = {}
        for child in held.iterdir():
            with contextlib.suppress(FileNotFoundError):  # Another thread has just deleted it.
                names[child.name] = self._hold(child)
        self._names[inode] = names

    def _hold(self, path: Path) -> int:
        descriptor = os.open(path, os.O_PATH)
        inode = os.fstat(descriptor).st_ino
        if self._descriptors.setdefault(inode, descriptor) != descriptor:
            os.close(descriptor)
        return inode

    def _is_folder(self, inode: int) -> bool:
        return stat.S_ISDIR(os.fstat(self._descriptors[inode]).st_mode)

    def _restore(self, inode: int, path: Path) -> None:
        if not self._is_folder(inode):
            path.write_bytes(self._contents.get(inode, b""))
            return
        path.mkdir()
        for name, child in self._names.get(inode, {}).items():
            self._restore(child, path / name)
