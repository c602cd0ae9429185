"""Erasing a customer: their runs, their exchanges and every copy, down to the bytes of the store's files."""

import asyncio
import contextlib
import json
import random
import sqlite3
import subprocess
import sys
import zlib
from unittest import mock

import pytest

from flyteplugins.agents.core import (
    AgentError,
    Budget,
    BudgetExceededError,
    ConfigError,
    DriftError,
    JournalError,
    NotFoundError,
    RunCancelledError,
    RunConflictError,
    RunFailedError,
    Runs,
    S,
    ask_user,
    delete_memory,
    read_memory,
    tool,
)
from flyteplugins.agents.core._inspect import deletion
from flyteplugins.agents.core._journal import (
    cancellations,
    conversations,
    object_removal,
    sqlite_file,
    sqlite_wipe,
    watchers,
)
from flyteplugins.agents.core._journal.choice import Stores
from flyteplugins.agents.core._journal.object_folder import RunFolder
from flyteplugins.agents.core._records.entries import Value
from flyteplugins.agents.core.testing import clean_environment

SECRET = "swordfish"
ANN, BOB = {"customer": "ann"}, {"customer": "bob"}
LARGE = f"{SECRET} " * 5000  # Stored as a compressed blob.


@pytest.fixture(autouse=True, params=["sqlite", "objects"])
def folder(request, tmp_path, monkeypatch):
    """The folder with all the store's files."""
    connect = sqlite_file.connect

    def connect_as_most_builds_do(path):
        (db := connect(path)).execute("PRAGMA secure_delete = OFF")
        return db

    monkeypatch.setattr(sqlite_file, "connect", connect_as_most_builds_do)
    monkeypatch.setenv("FLYTE_AGENTS_STORE" if request.param == "objects" else "FLYTE_AGENTS_HOME", str(tmp_path / "s"))
    return tmp_path / "s"


on_sqlite = pytest.mark.parametrize("folder", ["sqlite"], indirect=True)
on_objects = pytest.mark.parametrize("folder", ["objects"], indirect=True)
mostly_on_sqlite = pytest.mark.parametrize(
    "folder", ["sqlite", pytest.param("objects", marks=pytest.mark.exhaustive)], indirect=True
)


def holding(folder, text=SECRET):
    """The files that have the text, plainly or in a compressed stream.

    Another process reads SQLite's files, since closing them here would drop this process's locks.
    """
    found = []
    for file in (file for file in folder.rglob("*") if file.is_file() and file.name != "claims.lock"):
        with contextlib.suppress(FileNotFoundError):
            is_sqlite = file.name.startswith("journal.db")
            parts = [subprocess.run(["cat", file], capture_output=True).stdout if is_sqlite else file.read_bytes()]
            start = -1
            while (start := parts[0].find(b"\x78\x01", start + 1)) >= 0:
                with contextlib.suppress(zlib.error):
                    parts.append(zlib.decompressobj().decompress(parts[0][start : start + 200]))
            found += [file.name] if any(text.encode() in part for part in parts) else []
    return found


def echo(text: str) -> str:
    return text


async def leave_live_text(job_id, run_id):
    """Store what a process that dies in a turn leaves behind."""
    piece = watchers.TextPiece(run_id=run_id, attempt=1, path="turn-1", model="m", offset=0, text=SECRET)
    await Stores().shared.records.create(watchers.text_folder(job_id), "0", vars(piece))


async def prompts(key):
    return [exchange["messages"][0]["content"] for exchange in await read_memory(key)]


async def ids(runs):
    return sorted(run.id for run in await runs.list(nested=True))


@mostly_on_sqlite
async def test_nothing_of_a_customer_is_left_while_others_stay_live(runs, desk, jobs, folder):
    async def waiting():
        await jobs.ask(desk(echo), LARGE, memory_key=f"key of {SECRET}")
        return await ask_user(f"{await ask_user(SECRET)}?")

    slow = jobs.slow_tool("slow")
    neighbour = asyncio.ensure_future(jobs.ask(desk(slow.tool), run_id="live", labels=BOB))
    await slow.started.wait()
    labels = ANN | {"name": SECRET}
    async with jobs.worker():
        await jobs.start(waiting, run_id=f"job-{SECRET}", labels=labels)
        await runs.answer((await jobs.suspended(f"job-{SECRET}"))[0].id, SECRET)
        await jobs.until(lambda: prompts(f"key of {SECRET}"))
        await jobs.suspended(f"job-{SECRET}")
    await jobs.start(waiting, run_id="queued", labels=labels)
    await cancellations.request(Stores().shared.records, "queued", {"by": "me", "reason": SECRET})
    await leave_live_text("queued", "queued")
    for number, size in enumerate(random.Random(1).choices([1, 30, 300, 900], k=6)):
        await jobs.ask(desk(echo), f"{SECRET} " * size, run_id=f"ann-{number}", labels=ANN)
        await jobs.ask(desk(), "hello " * size, run_id=f"bob-{number}", labels=BOB)
    await runs.delete("ann-0")
    assert holding(folder)

    planned = await runs.erase(labels=ANN, dry_run=True)
    assert "queued" in await ids(runs)
    assert await runs.erase(labels=ANN) == planned
    assert (planned.runs, planned.exchanges) == ([f"job-{SECRET}", "queued", *(f"ann-{n}" for n in range(1, 6))], 1)
    assert (holding(folder), await runs.waits()) == ([], [])
    for name in ("queue", "answers", "questions", "cancellations", "clean-ups"):
        assert await Stores().shared.records.names(name) == []
    slow.may_end.set()
    assert (await neighbour).endswith("slow")
    assert await ids(runs) == [*(f"bob-{n}" for n in range(6)), "live"]


@on_sqlite
async def test_text_goes_while_another_process_writes(runs, desk, jobs, folder, tmp_path):
    program = """if True:
        import asyncio, itertools, sys, threading
        from flyteplugins.agents.core._journal.sqlite import SqliteJournal
        from flyteplugins.agents.core._records.entries import Value

        async def main():
            (told := threading.Thread(target=sys.stdin.read)).start()
            async with SqliteJournal().open("busy", "") as log:
                while told.is_alive():
                    await log.append(Value(value="x" * 500))
                    if log.state.length == 1:
                        print(flush=True)
                    await asyncio.sleep(0.002)
            print(log.state.length)

        asyncio.run(main())
    """
    environment, pipe = clean_environment(tmp_path) | {"FLYTE_AGENTS_HOME": str(folder)}, subprocess.PIPE
    other = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, env=environment, stdin=pipe, stdout=pipe
    )
    try:
        await other.stdout.readline()
        for text in (SECRET, LARGE, f"{SECRET} " * 800):
            await jobs.ask(desk(echo), text, run_id="a", labels=ANN)
            assert holding(folder)
            await runs.erase(labels=ANN)
            assert holding(folder) == []
    finally:
        written, _ = await other.communicate(b"")
    assert len((await Stores().shared.read("busy")).entries) == int(written)


@on_sqlite
async def test_reader_that_keeps_the_wal_is_an_error_until_it_has_gone(runs, desk, jobs, folder, monkeypatch):
    monkeypatch.setattr(sqlite_wipe, "_SECONDS_TO_EMPTY_WAL", 0)
    await jobs.ask(desk(), SECRET, run_id="a", labels=ANN)
    with contextlib.closing(sqlite3.connect(folder / "journal.db", isolation_level=None)) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT * FROM runs").fetchall()
        with pytest.raises(JournalError, match="still in the bytes"):
            await runs.erase(labels=ANN)
        assert holding(folder)
        monkeypatch.setattr(sqlite_wipe, "_SECONDS_TO_EMPTY_WAL", 30)
        asyncio.get_running_loop().call_later(0.4, backup.execute, "COMMIT")
        await runs.erase(labels=ANN)
        assert holding(folder) == []


@pytest.mark.parametrize("text", [pytest.param(SECRET, marks=pytest.mark.exhaustive), LARGE], ids=["small", "large"])
async def test_exchanges_leave_memory_forks_and_imports(runs, desk, jobs, folder, text):
    broken = [True]

    def flaky(text: str) -> str:
        if broken:
            raise AgentError("The node went away.")
        return "done"

    def ask(run_id, *tools, **options):
        return jobs.ask(desk(*tools), run_id, run_id=run_id, memory_key="team", labels=BOB, **options)

    await ask("first")
    await jobs.ask(desk(), text, run_id="ann", memory_key="team", labels=ANN)
    answer = await ask("reader")
    await ask("imported", memory_window=2)
    exported = await runs.export("imported")
    await runs.delete("imported")
    await runs.import_(exported)
    with pytest.raises(AgentError, match="went away"):
        await ask("unfinished", flaky)
    fork, anns_fork = await runs.fork("reader", 1), await runs.fork("ann", 1)
    assert anns_fork.labels == ANN

    erased = await runs.erase(labels=ANN)
    assert (erased.runs, erased.exchanges) == (["ann", anns_fork.id], 1)
    assert sorted(erased.edited_runs) == ["imported", fork.id]
    assert (holding(folder), await prompts("team")) == ([], ["first", "reader", "imported"])
    asked = desk.asked
    assert (await runs.result("reader"), await ask("reader"), desk.asked) == (answer, answer, asked)
    assert (await ask("imported", memory_window=2), desk.asked) == (await runs.result("imported"), asked)
    for run_id in await ids(runs):
        assert SECRET.encode() not in await runs.export(run_id)
    (copy,) = (one.value for one in (await Stores().shared.read(fork.id)).entries if isinstance(one, Value))
    assert copy["messages"] == (await read_memory("team"))[0]["messages"]
    broken.clear()
    with pytest.raises(DriftError, match="messages"):
        await ask("unfinished", flaky, on_drift="raise")
    assert (await ask("unfinished", flaky)).endswith("done")
    assert await prompts("team") == ["first", "reader", "imported", "unfinished"]
    assert (await runs.prune([], dry_run=True)).runs == []
    assert await delete_memory("team") == 4


@mostly_on_sqlite
async def test_exchange_is_erased_after_its_run_and_its_conversation_have_gone(runs, desk, jobs, folder):
    await jobs.ask(desk(), SECRET, run_id="reused", memory_key="team", labels=ANN)
    await jobs.ask(desk(), SECRET, durable=False, memory_key="team", labels=ANN)
    await jobs.ask(desk(), SECRET, durable=False, memory_key="gone", labels=ANN)
    await jobs.ask(desk(), run_id="reader", memory_key="gone")
    fork = await runs.fork("reader", 1)
    await runs.prune(["reused", "reader"])
    await delete_memory("gone")
    await jobs.ask(desk(), "Hi.", run_id="reused", memory_key="team", labels=BOB)
    await jobs.ask(desk(), "Bye.", durable=False, memory_key="team")
    assert vars(await runs.erase(labels=ANN)) == {
        "runs": [],
        "exchanges": 2,
        "edited_runs": [fork.id],
        "outer_runs": [],
    }
    assert (holding(folder), await prompts("team")) == ([], ["Hi.", "Bye."])
    assert (await runs.prune(memory=True, dry_run=True)).memory == ["team"]


@mostly_on_sqlite
async def test_labels_given_later_cover_earlier_exchanges_and_forks(runs, desk, jobs, folder):
    await jobs.ask(desk(), "Hi.", run_id="a", memory_key="team")
    await runs.delete("a")
    await jobs.ask(desk(), SECRET, run_id="a", memory_key="team")
    early = await runs.fork("a", 1)
    await jobs.ask(desk(), SECRET, run_id="a", memory_key="team", labels=ANN)
    late = await runs.fork("a", 1)
    assert (late.labels, (await runs.erase(labels=ANN)).runs) == (ANN, ["a", early.id, late.id])
    assert (holding(folder), await prompts("team")) == ([], ["Hi."])


async def test_pipeline_state_leaves_sums_and_the_outputs_that_repeat_it(runs, folder):
    def run(run_id, labels, state, key="team"):
        return S.set(**state).run(run_id=run_id, labels=labels, memory_key=key, name="desk")

    await run("before", BOB, {"app:note": "old", "user:plan": "free"})
    await run("ann", ANN, {"app:note": SECRET, "user:plan": "gold", "user:card": (SECRET, 1)})
    await run("twin", BOB, {"user:plan": "gold"}, key="other")
    assert (await run("after", BOB, {"app:n": 1, "user:n": 2}))["app:note"] == SECRET
    await runs.import_(await runs.export("after"))
    exported = await runs.export("twin")
    await runs.delete("twin")
    await runs.import_(exported)
    erased = await runs.erase(labels=ANN)
    assert (erased.exchanges, sorted(erased.edited_runs), holding(folder)) == (2, ["after", "twin"], [])
    assert (await runs.result("after"), await runs.result("twin")) == ({"app:n": 1, "user:n": 2}, {"user:plan": "gold"})
    assert await run("new", BOB, {"x": 0}) == {"app:note": "old", "app:n": 1, "user:plan": "free", "user:n": 2, "x": 0}


async def test_writer_that_summed_the_old_state_does_not_bring_it_back(runs, folder, monkeypatch):
    store, summed, may_write = Stores().shared, asyncio.Event(), asyncio.Event()
    create = store.records.create

    async def held_back(*arguments):
        summed.set()
        await may_write.wait()
        return await create(*arguments)

    await S.set(**{"user:card": SECRET}).run(run_id="ann", labels=ANN, memory_key="team")
    monkeypatch.setattr(store.records, "create", held_back)
    exchange = {"id": "e", "revision": 0, "run": "bob", "messages": [], "state": {"user:n": 1}, "references": {}}
    writing = asyncio.ensure_future(conversations.add(store, "team", exchange))
    await summed.wait()
    await runs.erase(labels=ANN)
    may_write.set()
    await writing
    assert (holding(folder), (await conversations.read(store, conversations.folder_of("team"))).state) == (
        [],
        {"user:n": 1},
    )


async def test_two_erasures_at_once_do_not_undo_each_other(runs, folder):
    for labels in (ANN, BOB, None):
        state = {f"user:{labels and labels['customer']}": SECRET if labels else "kept"}
        await S.set(**state).run(durable=False, labels=labels, memory_key="team")
    await asyncio.gather(runs.erase(labels=ANN), Runs().erase(labels=BOB))
    assert (holding(folder), [one["state"] for one in await read_memory("team")]) == ([], [{"user:None": "kept"}])


async def test_running_run_is_refused_and_nothing_is_erased(runs, desk, jobs):
    await jobs.ask(desk(), SECRET, run_id="done", labels=ANN, memory_key="team")
    slow = jobs.slow_tool("slow")
    running = asyncio.ensure_future(jobs.ask(desk(slow.tool), run_id="live", labels=ANN))
    await slow.started.wait()
    for attempt in (runs.erase(labels=ANN), runs.erase(labels=ANN, dry_run=True), runs.delete("live")):
        with pytest.raises(RunConflictError, match="'live' is running"):
            await attempt
    assert (await ids(runs), await prompts("team")) == (["done", "live"], [SECRET])
    slow.may_end.set()
    await running


@pytest.mark.parametrize("how", ["erase", "delete"])
async def test_run_that_is_held_between_attempts_is_waited_for(runs, desk, jobs, how, monkeypatch):
    def remove():
        return runs.erase(labels=ANN) if how == "erase" else runs.delete("a")

    await jobs.ask(desk(), run_id="a", labels=ANN)
    async with Stores().shared.open("a", ""):
        with monkeypatch.context() as patch, pytest.raises(RunConflictError):  # noqa: PT012
            patch.setattr(deletion, "_SECONDS_TO_LET_GO", 0)
            await remove()
        removing = asyncio.ensure_future(remove())
        await asyncio.wait([removing], timeout=0.15)
    await removing
    assert await ids(runs) == []


@mostly_on_sqlite
async def test_outer_run_without_the_labels_is_kept_and_never_repeats_the_erased_one(runs, desk, jobs, folder):
    async def batch():
        await jobs.ask(desk(jobs.tool("pay")), SECRET, labels=ANN)
        await jobs.ask(desk(), "Hi.", labels=BOB)
        await ask_user("Go on?")

    async with jobs.worker():
        await jobs.start(batch, run_id="batch")
        (wait,) = await jobs.suspended("batch")
        with pytest.raises(RunConflictError, match=r"'batch' is unfinished.* flyte agents cancel batch"):
            await runs.erase(labels=ANN)
        await runs.answer(wait.id, "yes")
        await runs.result("batch")
        await leave_live_text("batch", (await runs.list(labels=ANN, nested=True))[0].id)
        erased = await runs.erase(labels=ANN)
    assert (len(erased.runs), erased.outer_runs, jobs.ran, holding(folder)) == (1, ["batch"], ["pay"], [])
    assert len(await runs.list(labels=BOB, nested=True)) == 1


@mostly_on_sqlite
async def test_unfinished_outer_run_goes_on_from_the_call_that_it_recorded(runs, desk, jobs):
    async def delegate(text: str) -> str:
        return await jobs.ask(desk(jobs.tool("pay")), SECRET, labels=ANN)

    agent = desk(tool(delegate), jobs.tool("ship", requires_approval=True))
    async with jobs.worker():
        await jobs.start(lambda: jobs.ask(agent), run_id="outer")
        (wait,) = await jobs.suspended("outer")
        assert (await runs.erase(labels=ANN)).outer_runs == [wait.asked_by, "outer"]
        await runs.approve(wait.id)
        await runs.result("outer")
    assert jobs.ran == ["pay", "ship"]


@mostly_on_sqlite
async def test_shared_budget_keeps_its_total(runs, desk, jobs):
    budget = Budget(turns=2, key="tenant")
    await jobs.ask(desk(), run_id="a", labels=ANN, budget=budget)
    await jobs.ask(desk(), run_id="b", budget=budget)
    await runs.erase(labels=ANN)
    await runs.delete("b")
    with pytest.raises(BudgetExceededError):
        await jobs.ask(desk(), run_id="c", budget=budget)


@on_objects
async def test_job_whose_erasure_was_killed_does_not_repeat_its_nested_runs(runs, desk, jobs, monkeypatch):
    async def paying():
        await jobs.ask(desk(jobs.tool("pay")))
        raise ValueError

    async def killed_at_the_job(folder, updated, delete=object_removal._delete_run):
        if folder.run_id == "job":
            raise OSError
        await delete(folder, updated)

    async with jobs.worker():
        with pytest.raises(RunFailedError):
            await runs.result(await jobs.start(paying, run_id="job", labels=ANN))
    await runs.retry("job")
    with monkeypatch.context() as patch, pytest.raises(OSError):  # noqa: PT011, PT012
        patch.setattr(object_removal, "_delete_run", killed_at_the_job)
        await runs.erase(labels=ANN)
    async with jobs.worker():
        with pytest.raises(RunCancelledError, match="being deleted"):
            await runs.result("job")
    assert ((await runs.erase(labels=ANN)).runs, await ids(runs), jobs.ran) == (["job"], [], ["pay"])


@on_objects
async def test_run_that_is_erased_while_it_is_read_is_gone_and_not_damaged(runs, desk, jobs, monkeypatch):
    async def erased_first(folder, batches=RunFolder.batches):
        monkeypatch.setattr(RunFolder, "batches", batches)
        await runs.erase(labels=ANN)
        return await batches(folder)

    await jobs.ask(desk(), run_id="a", labels=ANN)
    monkeypatch.setattr(RunFolder, "batches", erased_first)
    with pytest.raises(NotFoundError):
        await runs.get("a")


@on_objects
async def test_damaged_run_is_named_and_the_rest_is_erased(runs, desk, jobs, folder):
    await jobs.ask(desk(), run_id="damaged")
    max(folder.glob("runs/*/0*")).write_bytes(b"?")
    await jobs.ask(desk(), SECRET, run_id="a", labels=ANN)
    (folder / "questions").mkdir()
    (folder / "questions" / "0123456789ab#17").write_text(SECRET)  # As a killed writer leaves it.
    with pytest.raises(JournalError, match=r"could not search 1 of the runs.*'damaged'"):
        await runs.erase(labels=ANN)
    assert holding(folder) == []
    await runs.delete("damaged")
    assert (await runs.erase(labels=ANN)).runs == []


@on_sqlite
async def test_page_by_label_reads_only_the_runs_that_have_it(runs, desk, jobs, monkeypatch):
    shop = {"shop": "x"}
    await jobs.ask(desk(), run_id="late")
    for run_id, labels in {"a": ANN | shop, "bob": BOB | shop, "b": ANN, "gone": ANN}.items():
        await jobs.start(None, run_id=run_id, labels=labels)
    await jobs.ask(desk(), run_id="late", labels=ANN)
    fork = await runs.fork("late", 1)
    await runs.delete("gone")
    await jobs.start(None, run_id="gone")
    monkeypatch.setattr(runs._store, "get", get := mock.AsyncMock(wraps=runs._store.get))

    async def page(**keywords):
        return [run.id for run in await runs.list(**keywords)]

    assert await page(labels=ANN) == [fork.id, "b", "a", "late"]
    assert await page(labels=ANN, after="b", limit=1) == await page(labels=shop | ANN) == ["a"]
    assert await page(labels=ANN, status="queued") == ["b", "a"]
    assert {call.args[0] for call in get.await_args_list} == {fork.id, "b", "a", "late"}


@on_sqlite
async def test_command_and_bad_labels(runs, desk, jobs, command, folder):
    for labels in ({}, None, {"customer": 7}, "customer=ann"):
        with pytest.raises(ConfigError, match="label"):
            await runs.erase(labels=labels)
    await jobs.ask(desk(), SECRET, run_id="a", labels=ANN | {"shop": "x"}, memory_key="team")
    await jobs.ask(desk(), run_id="b", labels=ANN | {"shop": "y"})
    refused = await command("erase")
    assert (refused.exit_code, "--label customer=c7" in refused.output) == (1, True)
    chosen = "erase", "--label", "customer=ann", "--label", "shop=x"
    planned = json.loads((await command(*chosen, "--dry-run", "--json")).output)
    assert planned == {"runs": ["a"], "exchanges": 1, "edited_runs": [], "outer_runs": [], "dry_run": True}
    assert (await command(*chosen)).output == "Erased run a\nErased 1 run and 1 exchange of memory.\n"
    assert (await ids(runs), holding(folder)) == (["b"], [])
