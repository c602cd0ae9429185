"""In a folder store, a change is visible before it is synced. A power cut must not undo one that another has seen."""

import contextlib
import os
import shutil
import time
from unittest import mock

import pytest

from flyteplugins.agents.core import AgentError, Runs
from flyteplugins.agents.core._flyte.backend import FlyteRun
from flyteplugins.agents.core._journal import cancellations, conversations, disk, launches, ledger, questions
from flyteplugins.agents.core._journal.bucket import Bucket
from flyteplugins.agents.core._journal.objects import ObjectJournal
from flyteplugins.agents.core._journal.task_records import Permit
from flyteplugins.agents.core._usage import Spent

LAUNCH = launches.Launch(number=1, task="pay", run=FlyteRun(org="o", project="p", domain="d", name="job-1"), time=0)


class KilledError(Exception):
    pass


class Power:
    """Stands in for the sync of a folder. After a `cut`, each folder has what it had at its last sync."""

    def __init__(self, top):
        self.top, self.url, self.syncs = top, str(top / "home/store"), []
        self._synced, self._held, self._fatal = {}, [], None

    def process(self):
        """The store, as a new process has it."""
        return ObjectJournal(Bucket(self.url))

    def sync_folder(self, folder):
        if self._fatal and folder.match(self._fatal):
            raise KilledError
        self.syncs.append(folder)
        found = {path.name: self._inode(path) if path.is_dir() else path.read_bytes() for path in folder.iterdir()}
        self._synced[self._inode(folder)] = found

    @contextlib.contextmanager
    def killed_before_syncing(self, pattern):
        with mock.patch.object(self, "_fatal", pattern), pytest.raises(KilledError):
            yield

    def cut(self):
        top = self._inode(self.top)
        shutil.rmtree(self.top)
        self._restore(self.top, top)

    def close(self):
        for descriptor in self._held:
            os.close(descriptor)

    def _inode(self, folder):
        self._held.append(os.open(folder, os.O_RDONLY))  # So that a later folder does not get the same number.
        return os.fstat(self._held[-1]).st_ino

    def _restore(self, folder, inode):
        folder.mkdir()
        for name, kept in self._synced.get(inode, {}).items():
            (folder / name).write_bytes(kept) if isinstance(kept, bytes) else self._restore(folder / name, kept)


@pytest.fixture
def power(tmp_path, monkeypatch):
    (top := tmp_path / "disk").mkdir()
    with contextlib.closing(Power(top)) as power:
        monkeypatch.setattr(disk, "sync_folder", power.sync_folder)
        monkeypatch.setenv("FLYTE_AGENTS_STORE", power.url)
        yield power


async def test_run_resumes_with_the_exchange_that_it_read_before_its_writer_had_synced_it(power, desk):
    paid, is_up = [], False

    def pay(text: str) -> str:
        return paid.append(text) or "paid"

    def mail(text: str) -> str:
        if not is_up:
            raise AgentError("The node went away.")
        return "sent"

    exchange = {"id": "one", "revision": 0, "messages": [], "state": {"user:name": "Ann"}, "references": {}}
    with power.killed_before_syncing("memory/*"):
        await conversations.add(power.process(), "ann", exchange | {"sdk": "", "run": "other", "time": 0})
    with pytest.raises(AgentError, match="went away"):
        await desk(pay, mail).run.aio("Go.", run_id="r", memory_key="ann")
    power.cut()
    is_up = True
    await desk(pay, mail).run.aio("Go.", run_id="r", memory_key="ann")
    assert (paid, desk.asked) == (["Go."], 3)
    assert (await conversations.read(power.process(), conversations.folder_of("ann"))).state == {"user:name": "Ann"}


# For each kind of object: its folder, how it is written, and how another process reads it.
OBJECTS = {
    "answer": (
        "answers",
        lambda store: questions.answer(store.records, "ab", {"approved": True}),
        lambda store: questions.answer_to(store.records, "ab"),
    ),
    "cancellation": (
        "cancellations",
        lambda store: cancellations.request(store.records, "r", {}),
        lambda store: cancellations.among(store.records, ["r"]),
    ),
    "launch": (
        "launches/*",
        lambda store: launches.create(store.records, "r", LAUNCH),
        lambda store: launches.latest(store.records, "r"),
    ),
    "budget": (
        "budgets/*",
        lambda store: ledger.add(store, "team", Spent(turns=1), "token"),
        lambda store: ledger.total(store, "team"),
    ),
    "task's report": (
        "tasks/*",
        lambda store: Permit("", "r", "ab").keep_report(store.records, "paid"),
        lambda store: Permit("", "r", "ab").report(store.records),
    ),
    "chunk that is there already": (
        "chunks",
        lambda store: store.chunks.put([mock.Mock(digest="c0ffee", content=b"content")]),
        lambda store: store.chunks.missing(["c0ffee"]),
    ),
    "chunk that is read": (
        "chunks",
        lambda store: store.chunks.put([mock.Mock(digest="c0ffee", content=b"content")]),
        lambda store: store.chunks.get(["c0ffee"]),
    ),
    "record in a folder within the one that is listed": (
        "notes/*",
        lambda store: store.records.create("notes/new", "a", 1),
        lambda store: store.records.folders("notes"),
    ),
    "replacement": (
        "notes/old",
        lambda store: store.records.replace("notes/old", "a", "erased"),
        lambda store: store.records.read("notes/old", ["a"]),
    ),
    "deletion": (
        "notes/old",
        lambda store: store.records.delete("notes/old", ["a"]),
        lambda store: store.records.names("notes/old"),
    ),
}


@pytest.mark.parametrize("kind", OBJECTS)
async def test_change_that_a_reader_has_seen_outlasts_a_power_cut(power, kind):
    (folder, write, read), reader = OBJECTS[kind], power.process()
    await reader.records.create("notes/old", "a", "secret")
    before = await read(reader)
    with power.killed_before_syncing(folder):
        await write(power.process())
    assert (seen := await read(reader)) != before
    power.cut()
    assert await read(power.process()) == seen


async def test_run_that_has_been_seen_to_finish_stays_finished(power, desk, monkeypatch):
    def sync_all_but_the_end(folder):
        if not (folder.match("runs/*") and b'"ended":true' in max(folder.glob("0*")).read_bytes()):
            power.sync_folder(folder)

    with monkeypatch.context() as patch:
        patch.setattr(disk, "sync_folder", sync_all_but_the_end)
        await desk().run.aio("Go.", run_id="r")
    assert (await Runs().get("r")).status == "finished"
    power.cut()
    assert (await Runs().get("r")).status == "finished"


@pytest.mark.parametrize("parent", ["disk", "home", "store", "notes"])
async def test_record_is_not_lost_with_a_folder_that_a_killed_writer_made(power, parent):
    with power.killed_before_syncing(parent):
        await power.process().records.create("notes/one", "a", 1)
    await power.process().records.create("notes/one", "b", 2)
    power.cut()
    assert await power.process().records.read("notes/one", ["b"]) == {"b": 2}


async def test_record_is_not_lost_with_a_folder_that_was_removed_and_made_again(power):
    records = power.process().records
    await records.create("notes/one", "a", 1)
    await power.process().records.delete("notes/one", ["a"])
    await records.create("notes/other", "a", 1)
    with power.killed_before_syncing("notes"):
        await power.process().records.create("notes/one", "b", 2)
    await records.create("notes/one", "c", 3)
    power.cut()
    assert await power.process().records.read("notes/one", ["c"]) == {"c": 3}


async def test_unfinished_object_that_an_erasure_has_wiped_does_not_come_back(power):
    await power.process().records.create("notes/one", "a", 1)
    (leftover := power.top / "home/store/notes/one/000000002#17").write_text("secret")
    power.sync_folder(leftover.parent)
    await power.process().wipe()
    power.cut()
    assert not leftover.exists()


async def test_poll_syncs_a_folder_again_only_after_a_change(power):
    writer, reader = power.process().records, power.process().records
    await writer.create("notes", "a", 1)

    async def syncs_of_three_polls():
        power.syncs.clear()
        with mock.patch.object(time, "time", return_value=time.time() + 60):
            for _ in range(3):
                await reader.read("notes", await reader.names("notes"))
        return len(power.syncs)

    assert [await syncs_of_three_polls(), await syncs_of_three_polls()] == [1, 0]
    folder = power.top / "home/store/notes"
    changed = folder.stat().st_ctime_ns
    while folder.stat().st_ctime_ns == changed:  # File times are coarse.
        await writer.replace("notes", "a", 2)
    assert await syncs_of_three_polls() == 1
