"""When and how to kill an attempt."""

import contextlib
import os
import random
import select
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from .job import Job


@dataclass(frozen=True, kw_only=True)
class Kill:
    """One kill.

    Attributes:
        after: How many live steps the attempt takes first.
        delay: The seconds from then. With `after=0`, it is a share of the time that start-up and replay take.
        sync: If set, there is no delay: the kill comes inside this sync from then, counting from 1.
        turn: If set, the kill comes while the provider holds the request for this turn, so it cannot be too late.
        lands: That sync has reached the disk, although the process never learns it.
        victim: The agent's process with all that it started, that process alone, or Claude's CLI alone.
        power_cut: Whatever was not synced is lost too.
        fresh_checkout: The run's folder is lost too.
    """

    after: int = 0
    delay: float = 0
    sync: int = 0
    turn: str = ""
    lands: bool = False
    victim: Literal["group", "process", "cli"] = "group"
    power_cut: bool = False
    fresh_checkout: bool = False

    @classmethod
    def drawn(cls, rng: random.Random, job: Job) -> Self:
        # A worker waits longer and longer before it retries a job that dies without recording a step.
        after = 0 if job.shape == "migration" else rng.randint(2 if job.host == "worker" else 0, 4)
        delay = rng.expovariate(1 / 0.02) if after else rng.random()
        sync = 0
        if job.store != "S3" and rng.random() < (0.8 if job.shape == "migration" else 0.4):
            # A folder store syncs each object and then its name, and a start makes more writes than a step.
            sync = rng.randint(1, (2 if job.store == "SQLite" else 8) * (1 if after else 4))
        power_cut = job.power_cuts and rng.random() < 0.6
        if job.kind == "claude" and job.host != "worker" and after and not (sync or power_cut) and rng.random() < 0.5:
            return cls(after=after, delay=delay, victim="cli")
        return cls(
            after=after,
            delay=delay,
            sync=sync,
            lands=rng.random() < 0.5,
            victim="group" if power_cut else rng.choice(["group", "process"]),
            power_cut=power_cut,
            fresh_checkout=power_cut or rng.random() < 0.3,  # The tools never sync their files.
        )

    @classmethod
    def certain(cls, rng: random.Random, job: Job) -> Self:
        """A first kill that the job cannot outrun. It is a power cut if the job has those."""
        if job.shape == "migration":
            return cls(sync=rng.randint(1, 4), lands=rng.random() < 0.5, power_cut=job.power_cuts)
        return cls(turn=f"{job.name}/support/2", power_cut=job.power_cuts, fresh_checkout=True)

    def strike(self, pid: int) -> bool:
        """Whether a signal was sent."""
        if self.victim == "cli":
            return _kill_cli(pid)
        (os.killpg if self.victim == "group" else os.kill)(pid, signal.SIGKILL)
        return True


def _kill_cli(parent: int) -> bool:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError, FileNotFoundError, PermissionError):
            its_parent = (process / "stat").read_text().rpartition(")")[2].split()[1]
            if its_parent == str(parent) and (process / "exe").readlink().name == "claude":
                os.kill(int(process.name), signal.SIGKILL)
                return True
    return False


def wait_for_exit(pid: int) -> None:
    """Until its last thread has gone, a killed process may still finish a write, and it keeps its locks."""
    handle = os.pidfd_open(pid)
    try:
        waiting = select.poll()
        waiting.register(handle)
        waiting.poll()
    finally:
        os.close(handle)
