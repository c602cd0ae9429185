"""A process for one SDK under one engine, so that no engine's threads count against another."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import resource
import sqlite3
import subprocess
import sys
import time
import tracemalloc
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import workloads


@dataclass(frozen=True)
class Sample:
    """Seconds, and bytes. `cpu` includes child processes. `peak` is Python's heap, if that was traced."""

    wall: float
    cpu: float
    stored: int
    peak: int


class Contender:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def measure(self, turns: int, *, runs: int = 1, replay: bool = False, heap: bool = False) -> Sample:
        return Sample(**self._ask([turns, runs, replay, heap, False]))

    def step_by_step(self, turns: int) -> Iterator[float]:
        """The process's CPU time for each turn but the first. The run waits between them."""
        before = self._ask([turns, 1, False, False, True])
        for _ in range(turns - 1):
            yield (now := self._ask(None)) - before
            before = now

    def _ask(self, order: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        print(json.dumps(order), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"{self._process.args!r} has failed.")
        return json.loads(line)


@contextlib.contextmanager
def started(
    workload: str, durable: bool, folder: Path, environment: Mapping[str, str], root: Path
) -> Iterator[Contender]:
    """`root` is the checkout whose packages are measured."""
    (folder / "data").mkdir(parents=True)
    environment = {
        **environment,
        "PYTHONPATH": os.pathsep.join(map(str, [Path(__file__).parents[1], *sorted(root.glob("packages/*/src"))])),
        "FLYTE_AGENTS_HOME": str(folder / "data"),
    }
    command = [sys.executable, "-W", "ignore", "-m", __name__, workload, str(int(durable)), str(root)]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            (contender := Contender(process)).measure(5)  # Imports, and the first use of each cache.
            yield contender
        finally:
            process.kill()


def _stored() -> int:
    sizes = 0
    for file in Path("data").iterdir():
        if file.suffix in (".db", ".sqlite"):
            with contextlib.closing(sqlite3.connect(file)) as db:
                sizes += db.execute(
                    "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
                ).fetchone()[0]
    return sizes


def _cpu() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


async def _sample(job: workloads.Job, turns: int, runs: int, replay: bool, heap: bool) -> Sample:
    ids = [uuid.uuid4().hex for _ in range(runs)]
    if replay:
        await job(turns, ids[0])
    gc.collect()
    if heap:
        tracemalloc.start()
    stored, wall, cpu = _stored(), time.perf_counter(), _cpu()
    outputs = await asyncio.gather(*(job(turns, run_id) for run_id in ids))
    wall, cpu, peak = time.perf_counter() - wall, _cpu() - cpu, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if set(outputs) != {workloads.DONE}:
        raise RuntimeError(f"The job ended with {outputs}.")
    return Sample(wall, cpu, _stored() - stored, peak)


async def _serve(workload: str, durable: bool, root: str) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.getLogger("flyteplugins.agents").setLevel(logging.ERROR)
    job = await getattr(workloads, workload)(durable)
    if (core := sys.modules.get("flyteplugins.agents.core")) and not str(core.__file__).startswith(f"{root}/packages"):
        raise RuntimeError(f"This would measure {core.__file__}, and not the packages in {root}.")

    def wait() -> None:
        print(time.process_time(), file=replies, flush=True)
        sys.stdin.readline()

    while line := await asyncio.to_thread(sys.stdin.readline):
        *order, stepped = json.loads(line)
        workloads.at_each_turn[:] = [wait] if stepped else []
        print(json.dumps(vars(await _sample(job, *order))), file=replies, flush=True)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], sys.argv[2] == "1", sys.argv[3]))
