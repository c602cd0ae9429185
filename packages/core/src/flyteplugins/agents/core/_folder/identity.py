"""Tells a folder from a new one in its place. Its inode does not, since ext4 and XFS give that to the next folder."""

import ctypes
import fcntl
import os
import sys
from pathlib import Path

_FS_IOC_GETVERSION = 0x80087601
# From statx(2), which Python does not offer. Its structure is the same on every architecture.
_AT_EMPTY_PATH, _STATX_BTIME = 0x1000, 0x800
_STATX_BYTES, _BIRTH = 256, slice(80, 92)


def identity_of(folder: Path) -> int:
    """A number that a new folder in this one's place does not have. It is 0 if the folder has been deleted."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return 0
    try:
        mark = _generation(descriptor) or _birth(descriptor) if sys.platform == "linux" else b""
        return int.from_bytes(mark, sys.byteorder) << 64 | os.fstat(descriptor).st_ino
    finally:
        os.close(descriptor)


def _generation(descriptor: int) -> bytes:
    try:
        return fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8))
    except OSError:  # overlayfs, which containers use, does not tell.
        return b""


def _birth(descriptor: int) -> bytes:
    """When the inode was made. It is empty, or all zeros, if the system does not know."""
    statx, found = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(_STATX_BYTES)
    return found.raw[_BIRTH] if statx and statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME, found) == 0 else b""
