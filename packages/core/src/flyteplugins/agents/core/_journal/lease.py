"""Telling whether the attempt that holds a run on an object store is still alive.

On the attempt's own machine, a file lock says so at once. Any other machine goes by the attempt's heartbeat.
"""

import asyncio
import contextlib
import os
import socket
import threading
import time
import uuid
from pathlib import Path

from .._codec import Json, digest
from .._errors import JournalError
from .._process import PerProcess
from .._text import logger
from .bucket import Bucket
from .claims import Claims

HEARTBEAT_SECONDS = 3.0
_MISSED_BEATS = 4
# A heartbeat this old is dead whatever its machine's clock says: S3 and Azure refuse a clock that is so far off.
_CLOCK_SKEW_SECONDS = 15 * 60
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _Machine:
    """The lock file that this user's processes share, and a `name` for it that no other machine's has."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._claims: Claims | None = None
        self.name = ""
        # /tmp comes first, because processes on one machine may each have their own TMPDIR.
        for folder in filter(None, ["/tmp", os.environ.get("TMPDIR")]):
            with contextlib.suppress(OSError):
                self._claims = self._claims or Claims(Path(folder, f"flyte-agents-{os.getuid()}.lock"))
        if not self._claims:
            logger.debug("There is no lock file, so only heartbeats show which attempts are alive.")
            return
        # Copies of one container image or virtual machine can share a host name, and even the file's inode.
        file, boot = self._claims.stat(), _BOOT_ID.read_text() if _BOOT_ID.exists() else ""
        self.name = digest([socket.gethostname(), boot, file.st_dev, file.st_ino, file.st_ctime_ns], 20)

    def hold(self, writer: str) -> None:
        if self._claims:
            with self._lock:
                self._claims.acquire(writer)

    def release(self, writer: str) -> None:
        if self._claims:
            with self._lock:
                self._claims.release(writer)

    def is_alive(self, claim: Json) -> bool | None:
        """Whether the attempt that made `claim` is alive, or `None` if it is not this machine's."""
        if not self._claims or claim["machine"] != self.name:
            return None
        with self._lock:
            return not self._claims.is_free(claim["writer"])


_this_machine = PerProcess(_Machine)


class Lease:
    """Shows others that an attempt is alive, until `release`. `folder` is its run's."""

    def __init__(self, bucket: Bucket, folder: str) -> None:
        self.writer = uuid.uuid4().hex
        self._bucket = bucket
        self._path = _heartbeat_path(folder, self.writer)
        self._released = threading.Event()
        self._has_beaten = False
        self._machine = _this_machine()
        self._machine.hold(self.writer)
        # A thread, because a tool that blocks the event loop must not make its attempt look dead.
        threading.Thread(target=self._beat, name="flyte-agents-heartbeat", daemon=True).start()

    def claim(self) -> dict[str, Json]:
        """What `is_alive` needs to know of this attempt."""
        return {"writer": self.writer, "machine": self._machine.name, "time": time.time()}

    async def release(self) -> None:
        self._released.set()
        self._machine.release(self.writer)
        if self._has_beaten:
            await self._bucket.delete("", [self._path])

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            self._has_beaten = True
            try:
                self._bucket.overwrite(self._path, b"%f" % time.time())
            except JournalError:
                logger.debug("A heartbeat could not be written to %s.", self._path, exc_info=True)


async def is_alive(bucket: Bucket, folder: str, claim: Json, *, make_sure: bool = False) -> bool:
    """Whether the attempt that made `claim` is alive.

    With `make_sure`, watch another machine's heartbeat for up to 12 seconds, and do not rely on its clock.
    """
    if "time" not in claim:  # Format 1 had no leases.
        return False
    if (alive := _this_machine().is_alive(claim)) is not None:
        return alive

    async def last_beat() -> float:
        with contextlib.suppress(ValueError):  # Heartbeats are not synced, so a power cut can garble one.
            return float(await bucket.get(_heartbeat_path(folder, claim["writer"])) or b"")
        return float(claim["time"])

    first, patience = await last_beat(), _MISSED_BEATS * HEARTBEAT_SECONDS
    if not make_sure or time.time() - first > _CLOCK_SKEW_SECONDS:
        return time.time() - first < patience
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        await asyncio.sleep(HEARTBEAT_SECONDS / 4)
        if (latest := await last_beat()) != first:
            return latest != float(claim["time"])  # An attempt deletes its heartbeat as it ends.
    return False


def _heartbeat_path(folder: str, writer: str) -> str:
    return f"{folder}/alive-{writer}"
