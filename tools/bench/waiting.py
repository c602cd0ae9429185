"""What waiting jobs cost a real `flyte agents work` process, and how soon they react. This needs Linux."""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from flyteplugins.agents.core import Runs, Wait

from . import waiters
from .tables import row, spread, table

BLOCKED, SUSPENDED = 300, 10_000
_JOBS = [f"{waiters.__name__}:{name}" for name in ("approval", "question", "sleep", "endless")]
_BATCH = 500
_WINDOWS, _WINDOW_SECONDS = 3, 3
_ROUNDS = 5
# A worker looks less and less often at a job that another one holds. By this time it is at its slowest.
_SECONDS_HELD = 2.5


class Workers:
    """Worker processes on one journal, and what their jobs print."""

    def __init__(self) -> None:
        self.processes: dict[int, asyncio.subprocess.Process] = {}
        self._lines = asyncio.Queue[bytes]()
        self._readers: list[asyncio.Task[None]] = []

    async def start(self, *flags: str) -> int:
        command = [str(Path(sys.executable).with_name("flyte")), "agents", "work", *_JOBS, *flags]
        process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self.processes[process.pid] = process
        self._readers.append(asyncio.create_task(self._read(process)))
        await self._line("Working")
        return process.pid

    async def _read(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        async for line in process.stdout:
            self._lines.put_nowait(line)

    async def _line(self, word: str) -> list[str]:
        async with asyncio.timeout(120):
            while (words := (await self._lines.get()).decode().split())[:1] != [word]:
                pass
        return words

    async def heard(self, event: str) -> tuple[int, float]:
        """The process in which a job next says this, and when."""
        _, pid, when = await self._line(event)
        return int(pid), float(when)

    async def kill(self, pid: int) -> None:
        (process := self.processes.pop(pid)).send_signal(signal.SIGKILL)
        await process.wait()


@contextlib.asynccontextmanager
async def _on_journal(home: Path) -> AsyncIterator[tuple[Runs, Workers]]:
    os.environ["FLYTE_AGENTS_HOME"] = str(home)
    workers = Workers()
    try:
        yield Runs(), workers
    finally:
        for pid in list(workers.processes):
            await workers.kill(pid)


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


async def _cpu_share(pid: int) -> str:
    shares = []
    for _ in range(_WINDOWS):
        cpu, began = _cpu_seconds(pid), time.monotonic()
        await asyncio.sleep(_WINDOW_SECONDS)
        shares.append(100 * (_cpu_seconds(pid) - cpu) / (time.monotonic() - began))
    return spread(shares)


async def _wait_of(runs: Runs, run_id: str) -> Wait:
    async with asyncio.timeout(120):
        while not (waits := await runs.waits(run_id=run_id)):  # noqa: ASYNC110 - it is in another process
            await asyncio.sleep(0.05)
    return waits[0]


async def _fill(runs: Runs, job: Callable[[], Awaitable[Any]], count: int) -> None:
    """Start that many jobs, and return once they all wait."""
    ids: list[str] = []
    for done in range(0, count, _BATCH):
        ids += [run.id for run in await asyncio.gather(*(runs.start(job, {}) for _ in range(done, count)[:_BATCH]))]
    for run_id in ids[::20] + ids[-100:]:  # They run in order, so a sample will do.
        await _wait_of(runs, run_id)
    await asyncio.sleep(1)  # The last ones are suspended.


async def _out_of_step() -> None:
    """Without this, each measurement would fall at the same point between two of the worker's polls."""
    await asyncio.sleep(0.3 + random.uniform(0, 0.25))


async def _answer(runs: Runs, workers: Workers) -> float:
    wait = await _wait_of(runs, (await runs.start(waiters.approval, {})).id)
    await _out_of_step()
    began = time.time()
    await runs.approve(wait.id)
    return (await workers.heard("refunded"))[1] - began


async def _deadline(runs: Runs, workers: Workers) -> float:
    wait = await _wait_of(runs, (await runs.start(waiters.sleep, {"seconds": random.uniform(1, 1.25)})).id)
    assert wait.until
    return (await workers.heard("woke"))[1] - wait.until.timestamp()


async def _cancel(runs: Runs, workers: Workers) -> float:
    run = await runs.start(waiters.endless, {})
    await workers.heard("started")
    await _out_of_step()
    began = time.time()
    await runs.cancel(run.id)
    return (await workers.heard("stopped"))[1] - began


async def _death(runs: Runs, workers: Workers) -> float:
    run = await runs.start(waiters.endless, {})
    holder, _ = await workers.heard("started")
    await workers.start()
    await asyncio.sleep(_SECONDS_HELD + random.random())
    began = time.time()
    await workers.kill(holder)
    _, resumed = await workers.heard("started")
    await runs.cancel(run.id)
    return resumed - began


async def _milliseconds(measure: Callable[[Runs, Workers], Awaitable[float]], runs: Runs, workers: Workers) -> str:
    return spread([1000 * await measure(runs, workers) for _ in range(_ROUNDS)], 0)


async def main(folder: Path) -> None:
    reactions = {}
    table("A worker with", "CPU, % of a core", "Memory added, MB")
    async with _on_journal(folder / "blocked") as (runs, workers):
        pid = await workers.start("--suspend-after=inf", f"--concurrency={BLOCKED + 1}")
        row("No job", await _cpu_share(pid), "")
        await _answer(runs, workers)  # Imports, and the first use of each cache.
        before = _resident_mb(pid)
        await _fill(runs, waiters.approval, BLOCKED)
        row(f"{BLOCKED} blocked runs", await _cpu_share(pid), f"{_resident_mb(pid) - before:.1f}")
        reactions["An approval, of a blocked run"] = await _milliseconds(_answer, runs, workers)

    async with _on_journal(folder / "suspended") as (runs, workers):
        pid = await workers.start("--suspend-after=0")
        await _answer(runs, workers)
        await _fill(runs, waiters.question, 1)
        before = _resident_mb(pid)
        await _fill(runs, waiters.question, SUSPENDED - 1)
        row(f"{SUSPENDED:,} suspended jobs", await _cpu_share(pid), f"{_resident_mb(pid) - before:.1f}")
        causes = {"An approval, of a suspended job": _answer, "A deadline, of a suspended job": _deadline}
        for cause, measure in (causes | {"A cancel": _cancel, "A worker's death": _death}).items():
            reactions[cause] = await _milliseconds(measure, runs, workers)

    table("From another process", "Until the job reacts, ms")
    for cause, figure in reactions.items():
        row(cause, figure)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
