"""How reading and memory grow with the store: `python -m bench.scale FOLDER`, in a clean environment."""

import asyncio
import base64
import collections
import contextlib
import dataclasses
import os
import sys
import time
import tracemalloc
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from flyteplugins.agents.core import Runs
from flyteplugins.agents.core._journal.bucket_folder import FolderObjects
from flyteplugins.agents.core._journal.choice import Stores
from flyteplugins.agents.core._journal.protocol import StoredRun
from flyteplugins.agents.core.adapter import Answer, Memory, Prompt, RunOptions, open_run

from . import workloads
from .tables import row, spread, table

_PAGE = 100
_ROUNDS = 15
_NAMES_IN_A_LISTING = 1000


def use(variable: str, folder: Path) -> None:
    os.environ.pop("FLYTE_AGENTS_STORE", None)
    os.environ[variable] = str(folder)


async def fill(count: int) -> None:
    """Give the current store `count` finished runs of three turns. One is really run, and the others are copies."""
    await (await workloads.core(True))(3, "run-0")
    store = Stores().shared
    entries = (await store.read("run-0")).entries

    def copy(number: int) -> StoredRun:
        return StoredRun(f"run-{number}", "", [dataclasses.replace(one, time=one.time - number) for one in entries])

    for start in range(1, count, 1000):
        await store.add([copy(number) for number in range(start, min(start + 1000, count))])


@contextlib.contextmanager
def counting_requests() -> Iterator[collections.Counter[str]]:
    """Count the requests to a folder store as S3 would: one for each object, and one for each 1,000 names listed."""
    counts = collections.Counter[str]()
    real: dict[str, Any] = dict(vars(FolderObjects))

    async def get(self: FolderObjects, paths: Sequence[str]) -> Any:
        counts["reads"] += len(paths)
        return await real["get"](self, paths)

    async def stream(*arguments: Any) -> None:
        counts["reads"] += 1
        await real["stream"](*arguments)

    async def names(self: FolderObjects, folder: str) -> Any:
        found = await real["names"](self, folder)
        counts["listings"] += 1 + max(len(found) - 1, 0) // _NAMES_IN_A_LISTING
        return found

    async def pages(self: FolderObjects, folder: str, after: str) -> AsyncIterator[list[str]]:
        found = [name for name in await real["names"](self, folder) if name > after]
        for start in range(0, max(len(found), 1), _NAMES_IN_A_LISTING):
            counts["listings"] += 1
            yield found[start : start + _NAMES_IN_A_LISTING]

    with mock.patch.multiple(FolderObjects, get=get, stream=stream, names=names, pages=pages):
        yield counts


async def listing_on_sqlite(folder: Path) -> None:
    stores: dict[int, Runs] = {}
    for count in (500, 50_000):
        use("FLYTE_AGENTS_HOME", folder / f"sqlite-{count}")
        await fill(count)
        stores[count] = Runs()
        await stores[count].list()  # The first call loads the prices.
    times: dict[int, list[float]] = {count: [] for count in stores}
    for _ in range(_ROUNDS):
        for count, runs in stores.items():
            began = time.process_time()
            assert len(await runs.list(limit=_PAGE)) == _PAGE
            times[count].append(1000 * (time.process_time() - began))
    table("Runs on SQLite", f"A page of {_PAGE}, ms of CPU", "Times that at 500", "Peak heap, KiB")
    for count, runs in stores.items():
        tracemalloc.start()
        await runs.list(limit=_PAGE)
        ratios = spread((these / few for these, few in zip(times[count], times[500], strict=True)), 2)
        row(f"{count:,}", spread(times[count]), ratios, f"{tracemalloc.get_traced_memory()[1] / 1024:,.0f}")
        tracemalloc.stop()


async def reading_objects(folder: Path) -> None:
    use("FLYTE_AGENTS_STORE", folder / "objects")
    await fill(1000)
    runs = Runs()

    async def show() -> None:
        await runs.describe(await runs.find("run-0"))

    table("Among 1,000 runs on an object store", "Objects read", "Listings")
    works: dict[str, Callable[[], Awaitable[object]]] = {
        "`get` of a run of three turns": lambda: runs.get("run-0"),
        "`show` of that run": show,
        "A page of 20": lambda: runs.list(limit=20),
        f"A page of {_PAGE}": lambda: runs.list(limit=_PAGE),
    }
    for label, work in works.items():
        with counting_requests() as counts:
            await work()
        row(label, counts["reads"], counts["listings"])


async def exchange(number: int, window: int | None) -> None:
    """One run of a conversation: a prompt of 1 KB, and a short answer."""
    prompt = base64.b64encode(os.urandom(750)).decode()
    options = RunOptions(run_id=f"chat-{number}", memory_key="ann", memory_window=window)

    async def ask() -> Answer:
        return Answer(payload=workloads.DONE, text=workloads.DONE)

    async with open_run(sdk="bench", name="chat", input=prompt, options=options) as run:
        assert run.memory
        assert len(run.memory.messages) == 2 * min(number - 1, window or number)
        await run.branch().turn(Prompt(model="instant"), ask)
        run.finish(workloads.DONE, None, Memory([prompt, workloads.DONE]))


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


async def conversations(folder: Path) -> None:
    use("FLYTE_AGENTS_HOME", home := folder / "conversation")
    table("Exchanges of 1 KB, each in a stored run", "The SQLite journal, MB")
    for number in range(1, 1001):
        await exchange(number, None)
        if number in (100, 500, 1000):
            row(f"{number:,}", f"{size_of(home) / 1e6:.2f}")

    use("FLYTE_AGENTS_STORE", folder / "conversation-objects")
    table("With `memory_window=20`, on an object store", "Objects read", "Listings")
    for number in range(1, 401):
        with counting_requests() as counts:
            await exchange(number, 20)
        if number in (40, 400):
            row(f"Run {number}", counts["reads"], counts["listings"])


async def main(folder: Path) -> None:
    for section in (listing_on_sqlite, reading_objects, conversations):
        await section(folder)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
