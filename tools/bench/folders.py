"""What a folder costs, beside git: `python -m bench.folders FOLDER`, in a clean environment."""

import asyncio
import contextlib
import os
import random
import sqlite3
import subprocess
import sys
import time
import tracemalloc
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TypeAlias

from flyteplugins.agents.core import Runs
from flyteplugins.agents.core.adapter import Answer, Call, Outcome, Prompt, RunOptions, open_run

from .tables import row, spread, table

_ROUNDS = 31
_FILE_BYTES = 2000
_FILES_IN_A_FOLDER = 20
_COLUMNS = {"entries": "body", "blobs": "content", "records": "body", "chunks": "content"}

TimedCall: TypeAlias = Callable[[Callable[[], object]], Awaitable[float]]


def path_of(root: Path, number: int) -> Path:
    folder = number // _FILES_IN_A_FOLDER
    return root / f"package-{folder // 30}/module-{folder}/file-{number}.py"


def make_tree(root: Path, files: int) -> None:
    chance = random.Random(files)
    for number in range(files):
        path_of(root, number).parent.mkdir(parents=True, exist_ok=True)
        path_of(root, number).write_bytes(chance.randbytes(_FILE_BYTES))
    (root / ".gitignore").write_text("__pycache__/\n*.log\n")


def time_git(root: Path) -> float:
    """Git keeps its files outside the tree, so that both contenders see the same folder."""
    git, began = ["git", f"--git-dir={root}.git", f"--work-tree={root}"], time.perf_counter()
    subprocess.run([*git, "add", "-A"], check=True)
    subprocess.run([*git, "write-tree"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def stored() -> dict[str, float]:
    with contextlib.closing(sqlite3.connect(Runs().location)) as db:
        queries = {name: f"SELECT total(length({column})) FROM {name}" for name, column in _COLUMNS.items()}
        return {name: db.execute(query).fetchone()[0] for name, query in queries.items()}


@contextlib.asynccontextmanager
async def running(root: Path, run_id: str) -> AsyncIterator[TimedCall]:
    """Open a run, and give a function that makes one call in it and returns the whole call's seconds."""
    call = Call("1", "edit", {})

    async def ask() -> Answer:
        return Answer(payload=None, calls=[call])

    async def timed(change: Callable[[], object]) -> float:
        async def execute() -> Outcome:
            change()
            return Outcome(value="Done.")

        await run.branch().turn(Prompt(model="none"), ask)
        began = time.perf_counter()
        await run.branch().call(call, execute)
        return time.perf_counter() - began

    async with open_run(sdk="bare", name="coder", input="", options=RunOptions(run_id=run_id, folder=root)) as run:
        yield timed
        run.finish(None, None)


async def measure_tree(folder: Path, files: int) -> list[tuple[str, str]]:
    os.environ["FLYTE_AGENTS_HOME"] = str(folder / f"journal-{files}")
    make_tree(root := folder / f"tree-{files}", files)
    subprocess.run(["git", "init", "--quiet", "--bare", f"{root}.git"], check=True)  # noqa: ASYNC221
    await asyncio.sleep(1.1)  # Both contenders read a file again while its time is that of their last look.
    chance, first_git, began = random.Random(0), time_git(root), time.perf_counter()
    async with running(root, "first") as timed:
        first, before, pairs = time.perf_counter() - began, stored(), []
        for _ in range(_ROUNDS):
            file, content = path_of(root, chance.randrange(files)), chance.randbytes(_FILE_BYTES)
            pairs.append((await timed(lambda: file.write_bytes(content)), time_git(root)))  # noqa: B023
        after = stored()
    began = time.perf_counter()
    async with running(root, "second"):
        second, again = time.perf_counter() - began, stored()
    began = time.perf_counter()
    async with running(folder / f"empty-{files}", "first"):
        restored = time.perf_counter() - began
    more = (sum(after.values()) - sum(before.values())) / _ROUNDS - _FILE_BYTES
    return [
        ("A call that changes one file, ms", spread(1000 * ours for ours, _ in pairs)),
        ("Git on the same change, ms", spread(1000 * git for _, git in pairs)),
        ("Times git's time", spread((ours / git for ours, git in pairs), 2)),
        ("Stored beside that file, with its turn, bytes", f"{more:,.0f}"),
        ("The first capture, s", f"{first:.2f}"),
        ("Git's first, s", f"{first_git:.2f}"),
        ("The first capture of a second run, s", f"{second:.2f}"),
        ("Content that the second run stores, bytes", f"{again['chunks'] - after['chunks']:,.0f}"),
        ("All that it stores, KiB", f"{(sum(again.values()) - sum(after.values())) / 1024:,.0f}"),
        ("A restore into an empty folder, s", f"{restored:.2f}"),
    ]


async def peak_heap(folder: Path, mebibytes: int) -> float:
    (root := folder / f"large-{mebibytes}").mkdir()
    with (root / "large").open("wb") as file:
        file.writelines(os.urandom(2**20) for _ in range(mebibytes))
    tracemalloc.start()
    for place in (root, folder / f"restored-{mebibytes}"):
        async with running(place, root.name):
            pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


async def main(folder: Path) -> None:
    small, large = await measure_tree(folder, 2000), await measure_tree(folder, 20_000)
    table("", "2,000 files", "20,000 files")
    for (label, first), (_, second) in zip(small, large, strict=True):
        row(label, first, second)
    table("One file, MiB", "Peak heap to capture and restore it, MiB")
    for mebibytes in (32, 512):
        row(mebibytes, f"{await peak_heap(folder, mebibytes):.0f}")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
