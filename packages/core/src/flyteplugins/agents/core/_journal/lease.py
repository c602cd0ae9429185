"""Telling whether the attempt that holds a run on an object store is still alive.

On the attempt's own machine, a file lock says so at once. Any other machine goes by the attempt's heartbeat.
"""

import asyncio
import functools
import os
import socket
import tempfile
import threading
import time
import uuid
from pathlib import Path

from .._codec import Json, digest
from .._errors import JournalError
from .._text import logger
from .bucket import Bucket
from .claims import Claims

HEARTBEAT_SECONDS = 3.0
_MISSED_BEATS = 4
# How far another machine's clock may be behind ours before we could take its live attempt for a dead one.
_CLOCK_SKEW_SECONDS = 60

_claims_lock = threading.Lock()


class Lease:
    """Shows others that an attempt is alive, until `release`. `folder` is its run's."""

    def __init__(self, bucket: Bucket, folder: str) -> None:
        self.writer = uuid.uuid4().hex
        self._bucket = bucket
        self._path = _heartbeat_path(folder, self.writer)
        self._released = threading.Event()
        self._has_beaten = False
        with _claims_lock:
            self._machine, self._claims = _this_machine(os.getpid())
            if self._claims:
                self._claims.acquire(self.writer)
        # A thread, because a tool that blocks the event loop must not make its attempt look dead.
        threading.Thread(target=self._beat, name="flyte-agents-heartbeat", daemon=True).start()

    def claim(self) -> dict[str, Json]:
        """What `is_alive` needs to know of this attempt."""
        return {"writer": self.writer, "machine": self._machine, "time": time.time()}

    async def release(self) -> None:
        self._released.set()
        if self._claims:
            with _claims_lock:
                self._claims.release(self.writer)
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
    with _claims_lock:
        machine, claims = _this_machine(os.getpid())
        if claims and claim["machine"] == machine:
            return not claims.is_free(claim["writer"])

    async def last_beat() -> float:
        return float(await bucket.get(_heartbeat_path(folder, claim["writer"])) or claim["time"])

    first, patience = await last_beat(), _MISSED_BEATS * HEARTBEAT_SECONDS
    if not make_sure or time.time() - first > patience + _CLOCK_SKEW_SECONDS:
        return time.time() - first < patience
    for _ in range(_MISSED_BEATS * 4):
        await asyncio.sleep(HEARTBEAT_SECONDS / 4)
        if await last_beat() > first:
            return True
    return False


def _heartbeat_path(folder: str, writer: str) -> str:
    return f"{folder}/alive-{writer}"


@functools.cache
def _this_machine(pid: int) -> tuple[str, Claims | None]:
    """The lock file that this user's processes share, and a name for it that no other machine's has."""
    try:
        claims = Claims(Path(tempfile.gettempdir(), f"flyte-agents-{os.getuid()}.lock"))
    except OSError:
        logger.debug("There is no lock file, so only heartbeats show which attempts are alive.", exc_info=True)
        return "", None
    file = claims.stat()
    return digest([socket.gethostname(), file.st_ino, file.st_mtime_ns], 20), claims
