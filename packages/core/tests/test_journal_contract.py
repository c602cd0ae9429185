"""What every journal promises. A new kind of journal joins by adding itself to `STORES`."""

import asyncio

import pytest

from flyteplugins.agents.core import JournalError, RunConflictError
from flyteplugins.agents.core._journal.choice import store_at
from flyteplugins.agents.core._journal.protocol import Index
from flyteplugins.agents.core._journal.sqlite import SqliteJournal
from flyteplugins.agents.core._records.entries import AttemptEnded, Turn, Value
from flyteplugins.agents.core._records.paths import ROOT

STORES = {"sqlite": lambda folder, url: SqliteJournal(folder), "objects": lambda folder, url: store_at(url)}


@pytest.fixture(params=STORES)
def journal(request, tmp_path, object_store):
    return STORES[request.param](tmp_path / "journal", object_store)


def entry(value=None):
    return Value(value=value)


async def write(journal, run_id, *entries, origin="origin", finished=False):
    async with journal.open(run_id, origin) as log:
        for item in entries:
            await log.append(item)
        if finished:
            await log.append(AttemptEnded())


async def read(journal, run_id):
    entries = (await journal.read(run_id)).entries
    async with journal.open(run_id, "origin") as log:
        assert log.state.length == len(entries)
    return entries


async def values(journal, run_id):
    return [item.value for item in await read(journal, run_id)]


class TestJournalContract:
    async def test_new_run_is_empty(self, journal):
        assert await read(journal, "run") == []

    async def test_entries_keep_their_order_across_writers_whatever_the_clock_says(self, journal):
        entries = [Turn(path=ROOT.turn(n), generation=n, time=99 - n, ms=n) for n in range(12)]
        await write(journal, "run", *entries[:5])
        await write(journal, "run", *entries[5:])
        assert await read(journal, "run") == entries
        for after in (7, 12, 20):
            assert (await journal.read("run", after=after)).entries == entries[after:]

    async def test_writer_reads_its_own_entries(self, journal):
        async with journal.open("run", "origin") as log:
            await log.append(written := entry("new"))
            assert (await journal.read("run")).entries == [written] == [log.state.step(ROOT).result]

    async def test_runs_do_not_share_entries(self, journal):
        run_ids = ["run", "Run", "run/1", "../run", "r%", "run'; --", "注文"]
        for run_id in run_ids:
            await write(journal, run_id, entry(run_id))
        assert [await values(journal, run_id) for run_id in run_ids] == [[run_id] for run_id in run_ids]

    @pytest.mark.parametrize(
        "value",
        [None, False, 0, "", [], {}, 2**70, 0.1, "é\0\n😀", "\ud800", {"z": 1, "blob": {"a": [None]}}],
        ids=ascii,
    )
    async def test_value_comes_back_exactly(self, journal, value):
        await write(journal, "run", entry(value))
        assert repr(await values(journal, "run")) == repr([value])

    async def test_large_values_come_back_whole_and_in_place(self, journal):
        large = {"text": "é😀\ud800" * 300_000}
        written = ["before", large, "between", large, {"text": large["text"] + "!"}]
        await write(journal, "run", *map(entry, written))
        assert await values(journal, "run") == written

    async def test_changing_a_value_afterwards_does_not_change_the_record(self, journal):
        await write(journal, "run", entry(given := ["recorded"]))
        given.append("by the writer")
        (await values(journal, "run"))[0].append("by a reader")
        assert await values(journal, "run") == [["recorded"]]

    async def test_second_writer_is_refused_and_the_first_keeps_the_run(self, journal):
        async with journal.open("order-42", "origin") as log:
            for _ in range(2):  # A refusal must not release the first writer's claim.
                with pytest.raises(RunConflictError, match="'order-42' is already running"):
                    await write(journal, "order-42", entry("second"))
            await log.append(entry("first"))
        assert await values(journal, "order-42") == ["first"]

    async def test_writer_that_raised_frees_the_run(self, journal):
        async def fail():
            async with journal.open("run", "origin") as log:
                await log.append(entry("kept"))
                raise KeyError

        with pytest.raises(KeyError):
            await fail()
        assert await values(journal, "run") == ["kept"]

    async def test_closed_log_refuses_writes_even_once_the_run_is_open_again(self, journal):
        async with journal.open("run", "origin") as stale:
            await stale.append(entry("kept"))
        with pytest.raises(JournalError, match="has ended"):
            await stale.append(entry("late"))
        async with journal.open("run", "origin"):
            with pytest.raises(JournalError, match="has ended"):
                await stale.append(entry("later"))
        assert await values(journal, "run") == ["kept"]

    async def test_lists_the_runs_of_one_origin_that_nobody_is_writing(self, journal):
        await write(journal, "abandoned", entry())
        await write(journal, "finished", entry(), finished=True)
        await write(journal, "elsewhere", entry(), origin="other")
        await write(journal, "empty")
        async with journal.open("live", "origin") as log:
            await log.append(entry())
            assert sorted(await journal.with_origin("origin")) == ["abandoned", "finished"]
        assert sorted(await journal.with_origin("origin")) == ["abandoned", "finished", "live"]

    async def test_replaying_a_finished_run_leaves_it_finished(self, journal):
        await write(journal, "run", entry(), finished=True)
        await write(journal, "run", entry())
        async with journal.connected():
            assert [ids async for ids in journal.query(Index.UNFINISHED) if ids] == []

    async def test_concurrent_appends_are_all_kept_once_in_each_senders_order(self, journal):
        async def send(log, sender):
            for number in range(5):
                await log.append(entry([sender, number]))

        async def run(run_id):
            async with journal.open(run_id, "origin") as log:
                await asyncio.gather(*(send(log, f"{run_id}{n}") for n in range(10)))

        await asyncio.gather(*map(run, "abc"))
        for run_id in "abc":
            by_sender = sorted(await values(journal, run_id), key=lambda value: value[0])
            assert by_sender == [[f"{run_id}{n}", number] for n in range(10) for number in range(5)]

    async def test_cancelling_the_wait_does_not_stop_the_write(self, journal):
        async with journal.open("run", "origin") as log:
            append = asyncio.create_task(log.append(entry("paid for")))
            await asyncio.sleep(0)
            append.cancel()
            await asyncio.wait([append])
        assert await values(journal, "run") == ["paid for"]


class TestRecordsContract:
    async def test_first_value_stands(self, journal):
        standing = await asyncio.gather(*(journal.records.create("answers", "a", {"n": n}) for n in range(10)))
        assert standing == [(await journal.records.read("answers", ["a"]))["a"]] * 10

    async def test_folders_list_read_and_delete_their_own(self, journal):
        records = journal.records
        assert (await records.names("a"), await records.read("a", ["1"])) == ([], {})
        for folder, name in (("a", "2"), ("a", "1"), ("a-b", "3")):
            await records.create(folder, name, f"é\n\ud800{name}")
        assert await records.names("a") == ["1", "2"]
        await records.delete("a", ["1", "3"])
        assert (await records.read("a", ["1", "2", "3"]), await records.names("a-b")) == ({"2": "é\n\ud8002"}, ["3"])
