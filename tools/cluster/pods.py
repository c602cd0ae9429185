"""The stand-in backend's pods: processes that each have an empty disk and a host name of their own."""

import asyncio
import contextlib
import itertools
import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Pod:
    """A process. `folder` is its working directory, and `log` holds all that it printed."""

    process: asyncio.subprocess.Process
    folder: Path
    log: Path
    environment: Mapping[str, str]
    evicted: bool = False
    out_of_memory: bool = False

    def kill(self) -> None:
        """Stop the pod without warning, as when its machine is preempted."""
        self._signal(signal.SIGKILL)

    def evict(self) -> None:
        """Delete the pod, which sends it SIGTERM."""
        self.evicted = True
        self._signal(signal.SIGTERM)

    def kill_for_memory(self) -> None:
        """Stop the pod as the kernel does when it exceeds its memory limit."""
        self.out_of_memory = True
        self.kill()

    def _signal(self, number: int) -> None:
        # Tests call this from other threads, where `Process.send_signal` could reap the process before asyncio does.
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, number)


class Pods:
    """Starts pods. Their image is `environment` and the Python files that are directly in `folder`."""

    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        self.started: list[Pod] = []
        self._folder = folder
        self._environment = environment
        self._numbers = itertools.count(1)

    async def start(self, name: str, arguments: Sequence[str], variables: Mapping[str, str]) -> Pod:
        """Run Python with `arguments` in a new pod. `variables` override those of the image."""
        disk = self._folder / "pods" / f"{next(self._numbers)}-{name}"
        for part in ("code", "home", "tmp"):
            (disk / part).mkdir(parents=True)
        for file in self._folder.glob("*.py"):
            shutil.copy(file, disk / "code")
        environment = {
            **self._environment,
            **variables,
            "FSSPEC_FILE": '{"auto_mkdir": true}',  # A folder that stands in for an object store needs this.
            "HOME": str(disk / "home"),
            "HOSTNAME": disk.name,
            "PYTHONPATH": str(Path(__file__).with_name("image")),
            "TMPDIR": str(disk / "tmp"),
        }
        with (disk / "log").open("wb") as log:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, *arguments),
                cwd=disk / "code",
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.started.append(pod := Pod(process, disk / "code", disk / "log", environment))
        return pod

    async def stop(self) -> None:
        for pod in self.started:
            pod.kill()
            await pod.process.wait()
