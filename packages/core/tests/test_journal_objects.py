"""What the journal on an object store promises beyond the contract."""

import asyncio
import contextlib
import fcntl
import os
import stat
from unittest import mock

import pytest

from flyteplugins.agents.core import JournalError, RunConflictError
from flyteplugins.agents.core._journal import conversations, disk, lease
from flyteplugins.agents.core._journal.bucket import Bucket
from flyteplugins.agents.core._journal.object_log import ClusterTask
from flyteplugins.agents.core._journal.objects import ObjectJournal
from flyteplugins.agents.core._records.entries import Value
from flyteplugins.agents.core._records.paths import ROOT
from flyteplugins.agents.core.adapter import Tool


def entry(value):
    return Value(path=ROOT.child(str(value)[:20]), value=value)


@pytest.fixture
def worker(object_store):
    """Opens the run as another process would."""

    @contextlib.asynccontextmanager
    async def opened(attempt=0, holder="run/a0"):
        journal = ObjectJournal(Bucket(object_store), ClusterTask(holder, attempt))
        journal.location = object()
        async with journal.open("order-42", "origin") as log:
            yield log

    return opened


async def values(worker):
    async with worker(holder="reader") as log:
        return [item.value for item in log.state.results()]


async def test_newest_attempt_takes_over_and_the_older_fails_at_its_next_write(worker):
    async with worker(0) as old:
        await old.append(entry("old"))
        async with worker(1) as new:
            for _ in range(2):
                with pytest.raises(RunConflictError, match="taken over"):
                    await old.append(entry("late"))
            await new.append(entry("new"))
    with pytest.raises(RunConflictError, match="taken over"):
        async with worker(0):
            pass
    assert await values(worker) == ["old", "new"]


async def test_racing_workers_never_both_win_a_step(worker):
    won = []

    async def race(_):
        with contextlib.suppress(RunConflictError):
            async with worker() as log:
                for step in range(log.state.length, 12):
                    await log.append(entry(step))
                    won.append(step)

    await asyncio.gather(*map(race, "abcdef"))
    assert sorted(won) == await values(worker) == list(range(12))


async def test_resume_lists_once(worker):
    async with worker() as log:
        for number in range(40):
            await log.append(entry(number))
    with mock.patch.object(Bucket, "names", autospec=True, side_effect=Bucket.names) as listing:
        assert await values(worker) == list(range(40))
    assert listing.call_count == 1


@pytest.mark.parametrize("name", ["000000002", "blob"])
@pytest.mark.parametrize("harm", ["removed", "altered"])
async def test_damage_is_never_read_as_less_work(worker, object_store, name, harm):
    async with worker() as log:
        await log.append(entry(os.urandom(50_000).hex()))
        await log.append(entry("last"))
    bucket = Bucket(object_store)
    (path,) = [path for path in await bucket.names("runs") if f"/{name}" in path]
    content = (await bucket.read("runs", [path]))[path]
    await bucket.delete("runs", [path])
    if harm == "altered":
        await bucket.create(f"runs/{path}", content[:-9] + b"0" * 9)
    with pytest.raises(JournalError, match=f"{object_store}/runs/.* is damaged"):
        await values(worker)


@pytest.mark.parametrize("elsewhere", [False, True], ids=["same machine", "another machine"])
async def test_live_attempt_keeps_its_run_from_all_but_its_own_task(worker, object_store, monkeypatch, elsewhere):
    if elsewhere:
        monkeypatch.setattr(lease._Machine, "is_alive", lambda *_: None)
        monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.5)
    outside = ObjectJournal(Bucket(object_store))
    async with worker() as log:
        for second in (outside.open("order-42", ""), worker(1, "another-run/a0")):
            with pytest.raises(RunConflictError, match="already running"):
                async with second:
                    pass
        await log.append(entry("kept"))
    assert await values(worker) == ["kept"]


async def test_silent_attempt_on_another_machine_is_taken_over_and_then_fenced(worker, monkeypatch):
    monkeypatch.setattr(lease._Machine, "is_alive", lambda *_: None)
    monkeypatch.setattr(lease.Lease, "_beat", lambda _: None)
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.01)
    async with worker() as old, worker(holder="another-run/a0") as new:
        with pytest.raises(RunConflictError, match="taken over"):
            await old.append(entry("late"))
        await new.append(entry("new"))
    assert await values(worker) == ["new"]


@pytest.mark.parametrize("what", ["chunk", "exchange"])
async def test_retry_syncs_the_name_that_a_killed_writer_left_unsynced(tmp_path, what):
    """The retry finds the object and does not write it again. A power cut must not take it once the run goes on."""
    store = ObjectJournal(Bucket(str(tmp_path)))

    async def write():
        if what == "exchange":
            await conversations.add(store, "ann", {"id": "one", "revision": 0, "messages": [], "state": {}})
        elif await store.chunks.missing(["c0ffee"]):
            await store.chunks.put([mock.Mock(digest="c0ffee", content=b"content")])

    with mock.patch.object(disk, "sync_folder"):
        await write()
    (file,) = (path for path in tmp_path.rglob("*") if path.is_file())
    with mock.patch.object(disk, "sync_folder") as sync_folder:
        await write()
    sync_folder.assert_any_call(file.parent)


async def test_folder_has_synced_every_step_before_a_tool_acts(call_tool, tmp_path, monkeypatch):
    """After a power cut, a file has what it had when it was last synced, and so has a folder."""
    os.environ["FLYTE_AGENTS_STORE"] = str(store := tmp_path / "new/store")
    names, sizes, checked = {}, {}, []

    def note(descriptor):
        if stat.S_ISDIR((status := os.fstat(descriptor)).st_mode):
            names.setdefault(status.st_ino, set()).update(os.listdir(descriptor))  # noqa: PTH208
        else:
            sizes[status.st_ino] = status.st_size

    def check():
        paths = [store.parent, *(path for path in store.parent.rglob("*") if "alive-" not in path.name)]
        lost = [path for path in paths if path.name not in names.get(path.parent.stat().st_ino, ())]
        lost += [path for path in paths if path.is_file() and sizes.get(path.stat().st_ino) != path.stat().st_size]
        checked.append(lost)
        return os.urandom(50_000).hex()

    monkeypatch.setattr(os, "fsync", note)
    monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
    await call_tool(Tool(check, retry_safe=False), run_id="r", memory_key="ann")
    check()
    assert checked == [[], []]
    assert list(store.glob("runs/*/blob-*"))
    assert list(store.glob("memory/*/*"))
