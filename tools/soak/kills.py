"""When and how to kill an attempt."""

import contextlib
import os
import random
import select
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from .journal import Journal

_POLL_SECONDS = 0.0002


@dataclass(frozen=True, kw_only=True)
class Kill:
    """It comes `delay` seconds after the attempt's `after`th live step or, if `aimed`, in the next write from then.

    With `after=0`, `delay` is a share of the time that start-up and replay take. The `victim` is the agent's process
    with all that it started, that process alone, or Claude's CLI alone.
    """

    after: int
    delay: float
    aimed: bool = False
    victim: Literal["group", "process", "cli"] = "group"

    @classmethod
    def drawn(cls, rng: random.Random, kind: str) -> Self:
        after, aimed = rng.randint(0, 5), rng.random() < 0.4
        delay = rng.expovariate(1 / 0.02) if after else rng.random()
        if kind == "claude" and after and not aimed and rng.random() < 0.4:
            return cls(after=after, delay=delay, victim="cli")
        return cls(after=after, delay=delay, aimed=aimed, victim=rng.choice(["group", "process"]))

    def strike(self, pid: int, journal: Journal) -> bool:
        """Whether a signal was sent. An aimed kill waits for a write, or for the process's end."""
        if self.victim == "cli":
            return _kill_cli(pid)
        send = os.killpg if self.victim == "group" else os.kill
        if not self.aimed:
            send(pid, signal.SIGKILL)
            return True
        while _state(Path(f"/proc/{pid}")) != "Z":
            with journal.looking:
                if journal.writer() == pid:
                    with _frozen(pid):  # So that the write cannot end between the look and the kill.
                        if journal.writer() == pid:
                            send(pid, signal.SIGKILL)
                            return True
            time.sleep(_POLL_SECONDS)
        return False


@contextlib.contextmanager
def _frozen(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        while any(_state(thread) not in "TZX" for thread in Path(f"/proc/{pid}/task").iterdir()):
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def _stat(process: Path) -> list[str]:
    """The state, the parent's id, and so on."""
    try:
        return (process / "stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ["X", "0"]


def _state(process: Path) -> str:
    return _stat(process)[0]


def _kill_cli(parent: int) -> bool:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            if _stat(process)[1] == str(parent) and (process / "exe").readlink().name == "claude":
                os.kill(int(process.name), signal.SIGKILL)
                return True
    return False


def wait_for_exit(pid: int) -> None:
    """Until its last thread has gone, a killed process may still finish a write, and it keeps its locks."""
    handle = os.pidfd_open(pid)
    try:
        select.select([handle], [], [])
    finally:
        os.close(handle)
