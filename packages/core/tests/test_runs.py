"""`Runs` and the statuses, on the local journal and on an object store."""

import asyncio
import collections
import contextlib
import dataclasses
import io
import json
import os
import re
import shlex
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path
from unittest import mock

import flyte.report
import pytest
from flyte.ai.agents import LLMMessage

from flyteplugins.agents.core import (
    Agent,
    AgentError,
    AlreadyDecidedError,
    ConfigError,
    JournalError,
    NotFoundError,
    OutcomeUnknownError,
    RunConflictError,
    Runs,
    RunStatus,
    delete_memory,
    durable_step,
    native,
    read_memory,
    tool,
)
from flyteplugins.agents.core._inspect.bundle import read_family
from flyteplugins.agents.core._inspect.events import events_of
from flyteplugins.agents.core._journal import lease
from flyteplugins.agents.core._journal.bucket import Bucket
from flyteplugins.agents.core._journal.choice import Stores, store_at
from flyteplugins.agents.core._journal.object_folder import folder_name
from flyteplugins.agents.core._report import tab

HOLDER = """
import asyncio, sys
from flyteplugins.agents.core.adapter import RunOptions, open_run

async def main():
    async with open_run(sdk="bare", name="a", input="", options=RunOptions(run_id="r")):
        print(flush=True)
        sys.stdin.read()

asyncio.run(main())
"""


@pytest.fixture(autouse=True, params=["sqlite", "objects"])
def store(request, object_store):
    if request.param == "objects":
        os.environ["FLYTE_AGENTS_STORE"] = object_store
        return object_store
    return None


@pytest.fixture
def runs(store):
    return Runs()


on_objects = pytest.mark.parametrize("store", ["objects"], indirect=True)


def echo(text: str) -> str:
    return text


def lose(text: str) -> str:
    raise AgentError("The node went away.")


async def hang(text: str) -> str:
    return await asyncio.Future()


gated = tool(echo, name="refund", requires_approval=True)


def together(*tools):
    """An agent whose model calls all its tools in one turn."""

    async def call_llm(model, system, messages, offered):
        names = [one["function"]["name"] for one in offered] if len(messages) == 1 else []
        return LLMMessage(content="", tool_calls=[{"id": n, "name": n, "arguments": {"text": "x"}} for n in names])

    return Agent(name="desk", call_llm=call_llm, tools=tools)


async def until(check):
    async with asyncio.timeout(60):
        while not (found := await check()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return found


async def has_status(runs, run_id, status):
    async def check():
        with contextlib.suppress(NotFoundError):
            return (await runs.get(run_id)).status == status

    await until(check)


async def interrupt(task):
    task.cancel()
    await asyncio.wait([task])


async def started(runs, agent, run_id, status, **options):
    task = asyncio.ensure_future(agent.run.aio("Go.", run_id=run_id, **options))
    await has_status(runs, run_id, status)
    return task


async def test_every_reader_tells_the_five_statuses_apart(runs, desk, command):
    await desk(echo).run.aio("Go.", run_id="finished")
    with pytest.raises(AgentError):
        await desk(lose).run.aio("Go.", run_id="failed")
    hanging = asyncio.Queue()

    async def work(text: str) -> str:
        return hanging.put_nowait(text) or await hang(text)

    interrupted = await started(runs, desk(work), "unfinished", "running")
    await hanging.get()
    await interrupt(interrupted)
    live = [await started(runs, desk(one), name, name) for one, name in [(gated, "waiting"), (work, "running")]]
    await hanging.get()

    names = ["running", "waiting", "unfinished", "failed", "finished"]
    assert [(run.id, run.status) for run in await runs.list()] == [(name, name) for name in names]
    assert [line.split()[::3][:2] for line in (await command("list")).stdout.splitlines()[2:]] == [
        [n, n] for n in names
    ]
    for name in names:
        assert await runs.list(status=name) == [await runs.get(name)]
        assert [run["id"] for run in json.loads((await command("list", "--json", "--status", name)).stdout)] == [name]
        assert json.loads((await command("show", name, "--json")).stdout)["status"] == name
        assert f'fa-{name}">{name}</span></h2>' in await runs.report(name)
    calls = [step for name in names for step in (await runs.describe(name))["steps"] if step["kind"] == "tool"]
    assert [call["status"] for call in calls] == ["running", "waiting", "unfinished", "unfinished", ""]
    assert (await runs.get("failed")).error == "AgentError"
    await asyncio.gather(*map(interrupt, live))
    assert [run.status for run in await runs.list(limit=2)] == [RunStatus.UNFINISHED, RunStatus.WAITING]


async def test_run_waits_only_once_the_calls_beside_the_request_have_ended(runs):
    released = asyncio.Event()

    async def slow(text: str) -> str:
        return str(await released.wait())

    running = asyncio.ensure_future(together(gated, slow).run.aio("Go.", run_id="r"))
    (wait,) = await until(runs.waits)
    assert (await runs.get("r")).status == "running"
    released.set()
    await has_status(runs, "r", "waiting")
    await interrupt(running)
    await runs.approve(wait.id)
    assert ((await runs.get("r")).status, await runs.waits()) == ("unfinished", [])


async def test_replay_that_raises_leaves_a_run_finished_and_a_rerun_does_not(runs, desk):
    answer = (await desk(echo).run.aio("Go.", run_id="r")).summary
    with pytest.raises(AgentError):
        await desk(echo, instructions="New.").run.aio("Go.", run_id="r", on_drift="raise")
    assert [(run.status, run.output, run.error) for run in await runs.list()] == [("finished", answer, None)]
    with pytest.raises(AgentError):
        await desk(lose).run.aio("Go.", run_id="r", on_drift="rerun")
    assert [(run.status, run.output) for run in await runs.list(status="failed")] == [("failed", None)]


async def test_totals_and_waits_include_nested_runs(runs, desk):
    async def ask(text: str) -> str:
        return (await desk(gated, name="inner").run.aio(text)).summary

    running = await started(runs, desk(ask), "r", "waiting")
    info = await runs.get("r")
    (wait,) = info.waits
    assert (wait.kind, wait.run_id, wait.agent, wait.tool, wait.args) == (
        "approval",
        "r",
        "inner",
        "refund",
        {"text": "Go."},
    )
    assert (await runs.waits(), await runs.waits(run_id="r"), await runs.waits(labels={"a": "b"})) == (
        [wait],
        [wait],
        [],
    )
    assert (info.usage.requests, (await runs.get(wait.asked_by)).parent) == (2, "r")
    await runs.approve(wait.id, by="the manager")
    await running
    (info,) = await runs.list()
    assert (info.usage.input_tokens, info.cost) == (4000, pytest.approx(4 * (1000 * 2e-6 + 100 * 8e-6)))
    with pytest.raises(AlreadyDecidedError, match="already approved by the manager"):
        await runs.deny(wait.id)
    await runs.delete("r")
    assert await runs.list(nested=True) == []
    with pytest.raises(NotFoundError):
        await runs.deny(wait.id)


async def test_of_two_answers_at_once_one_counts(runs, desk):
    running = await started(runs, desk(gated), "r", "waiting")
    (wait,) = await runs.waits()
    approved, denied = await asyncio.gather(runs.approve(wait.id), runs.deny(wait.id), return_exceptions=True)
    assert {type(approved), type(denied)} == {type(wait), AlreadyDecidedError}
    assert ("denied" in (await running).summary) == (denied == wait)


async def test_interrupted_unsafe_call_is_a_wait_before_any_retry(runs, desk):
    acting = asyncio.Event()

    @tool(retry_safe=False)
    async def pay(text: str) -> str:
        return acting.set() or await hang(text)

    running = asyncio.ensure_future(desk(pay).run.aio("Go.", run_id="r"))
    await acting.wait()
    assert ((await runs.get("r")).status, await runs.waits()) == ("running", [])
    with pytest.raises(RunConflictError, match="is running"):
        await runs.delete("r")
    await interrupt(running)
    (wait,) = await runs.waits()
    assert (wait.kind, wait.args, (await runs.get("r")).status) == ("outcome", {"text": "Go."}, "waiting")
    assert (await runs.describe("r"))["steps"][-1]["status"] == "waiting"
    assert (await runs.fork("r", "turn-1/call-1")).may_run_again == [{"tool": "pay", "step": "turn-1/call-1"}]
    with pytest.raises(OutcomeUnknownError, match=wait.id):
        await desk(pay).run.aio("Go.", run_id="r")
    assert (await runs.get("r")).waits == [wait]
    for answer in ({}, {"result": 1, "retry": True}, {"result": object()}):
        with pytest.raises(ConfigError, match="result="):
            await runs.resolve(wait.id, **answer)
    await runs.resolve(wait.id, result=None)
    assert (await desk(pay).run.aio("Go.", run_id="r")).summary.endswith("null")


async def test_outcome_can_be_resolved_while_a_retry_takes_the_run_over(runs, desk):
    acting = asyncio.Event()

    @tool(retry_safe=False)
    async def pay(text: str) -> str:
        return acting.set() or await hang(text)

    running = asyncio.ensure_future(desk(pay).run.aio("Go.", run_id="r"))
    await acting.wait()
    with mock.patch("flyteplugins.agents.core._run.lifecycle.record_failure"):  # A killed attempt records no end.
        await interrupt(running)
    (wait,) = await runs.waits()
    async with Stores().shared.open("r", ""):
        resolving = asyncio.ensure_future(runs.resolve(wait.id, result="paid"))
        await asyncio.wait([resolving], timeout=0.1)
    await resolving
    assert (await desk(pay).run.aio("Go.", run_id="r")).summary.endswith("paid")


async def test_killed_process_leaves_its_run_unfinished_at_once(runs, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # A batch scheduler gives each job its own.
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:  # noqa: ASYNC220
        holder.stdout.readline()
        assert (await runs.get("r")).status == "running"
        holder.send_signal(signal.SIGKILL)
    assert (await runs.get("r")).status == "unfinished"


@on_objects
async def test_another_machine_goes_by_the_heartbeat(runs, desk, monkeypatch):
    monkeypatch.setattr(lease._Machine, "is_alive", lambda *_: None)
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.5)
    running = await started(runs, desk(hang), "r", "running")
    later = lease.time.time() + 13
    with mock.patch.object(lease, "time", mock.Mock(time=lambda: later)):
        assert (await runs.get("r")).status == "unfinished"
        await has_status(runs, "r", "running")  # The next heartbeat has the later time.
    await interrupt(running)


async def test_pages_follow_each_other(runs, desk):
    ids = [f"{'é' * 40}{number}" for number in range(5)]
    for run_id in reversed(ids):
        await desk().run.aio("Go.", run_id=run_id)
    pages = [await runs.list(limit=2, after=after) for after in (None, ids[1], ids[3], ids[4])]
    assert [[run.id for run in page] for page in pages] == [ids[:2], ids[2:4], ids[4:], []]


async def test_bad_arguments_say_what_to_give(runs):
    for method in (runs.get, runs.delete, runs.export, runs.approve, runs.report, lambda id: runs.list(after=id)):
        for unknown in ("abc", "", "../x", "\ud800", 7):
            with pytest.raises(NotFoundError):
                await method(unknown)
    for keywords in ({"limit": 0}, {"limit": "5"}, {"status": "done"}, {"labels": ["a"]}, {"labels": {"a": 1}}):
        with pytest.raises(ConfigError, match=f"{next(iter(keywords))}= takes"):
            await runs.list(**keywords)
    for method in (runs.find, runs.find_wait):
        with pytest.raises(NotFoundError):
            await method(None)
    for path in ("absent.jsonl", "a\0b"):
        with pytest.raises(ConfigError, match="Cannot read the export"):
            await runs.import_(path)
    for source in (None, io.StringIO("{}")):
        with pytest.raises(ConfigError, match="import_ takes bytes"):
            await runs.import_(source)
    with pytest.raises(ConfigError, match="Runs takes"):
        Runs(7)


async def test_damaged_run_names_its_entry_and_hides_no_other(runs, desk, store, caplog):
    await desk().run.aio("Go.", run_id="good")
    await interrupt(await started(runs, desk(gated), "bad", "waiting"))
    if store:
        await Bucket(store).delete(f"runs/{folder_name('bad')}", ["000000003"])
    else:
        with contextlib.closing(sqlite3.connect(runs.location)) as db, db:
            db.execute("UPDATE entries SET body = replace(body, 'refund', 'refunk') WHERE position = 2")
    assert ([run.id for run in await runs.list()], await runs.waits()) == (["good"], [])
    with pytest.raises(JournalError, match=r"entry 2 of run 'bad'|'bad' .* \(entry 2") as caught:
        await runs.get("bad")
    assert str(caught.value) in caplog.text
    await runs.delete("bad")
    caplog.clear()
    assert ([run.id for run in await runs.list()], await runs.waits(), caplog.text) == (["good"], [], "")


@pytest.mark.parametrize("folder", ["questions", "answers"])
async def test_damaged_request_or_answer_hides_no_other_run(runs, desk, store, caplog, folder):
    for run_id in ("bad", "good"):
        await interrupt(await started(runs, desk(gated), run_id, "waiting"))
    bad, good = await runs.waits()
    if folder == "answers":
        await runs.deny(bad.id)
    if store:
        await Bucket(store).delete(folder, [bad.id])
        await Bucket(store).create(f"{folder}/{bad.id}", b"?")
    else:
        with contextlib.closing(sqlite3.connect(runs.location)) as db, db:
            db.execute("UPDATE records SET body = '?' WHERE folder = ? AND name = ?", (folder, bad.id))
    readable = [bad, good] if folder == "questions" else [good]  # A run's log has its questions too.
    assert await runs.waits() == readable
    assert [run.id for run in await runs.list()] == [wait.run_id for wait in reversed(readable)]
    assert f"{folder}/{bad.id}" in caplog.text


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_error_for_a_damaged_run_gives_the_command_that_deletes_only_it(runs, desk, command):
    for run_id in ("bad one", "good"):
        await desk().run.aio(run_id, run_id=run_id)
    with contextlib.closing(sqlite3.connect(runs.location)) as db, db:
        db.execute("UPDATE entries SET body = replace(body, 'bad one', 'bad two')")
    await command(*shlex.split((await command("show", "bad")).stderr.partition("flyte agents ")[2]))
    assert [run.id for run in await runs.list()] == ["good"]


@on_objects
async def test_hidden_files_in_a_folder_are_no_objects(desk, tmp_path):
    os.environ["FLYTE_AGENTS_STORE"] = str(folder := tmp_path / "folder")
    runs = Runs()
    await interrupt(await started(runs, desk(gated), "waiting", "waiting"))
    await desk().run.aio("Go.", run_id="first", memory_key="ann")
    for path in list(filter(Path.is_dir, folder.rglob("*"))):
        (path / ".DS_Store").write_bytes(b"\0")
    await desk().run.aio("Go.", run_id="second", memory_key="ann")
    assert (len(await runs.list()), len(await runs.waits()), len(await read_memory("ann"))) == (3, 1, 2)
    assert (await runs.prune()).runs == ["first", "second"]


@on_objects
async def test_store_in_a_newer_format_is_refused_and_left_alone(runs, desk, store):
    bucket = Bucket(store)
    await bucket.create("format", b"3")
    for work in (runs.list(), desk().run.aio("Go.", run_id="r")):
        with pytest.raises(JournalError, match="format version 3, newer than the 2"):
            await work
    assert await bucket.names("runs") == []


async def test_events_read_from_the_log_equal_the_live_ones(desk):
    async def ask(text: str) -> str:
        return (await desk(name="inner").run.aio(text)).summary

    def comparable(events):
        for event in sorted(events, key=lambda event: event.depth):
            result = {"result": dataclasses.replace(event.data["result"], native=None)} if "usage" in event.data else {}
            if event.type != "text_delta":
                yield dataclasses.replace(event, time=0, data=event.data | result)

    stream = native.stream_agent("Go.", agent=desk(gated, ask), run_id="r", approval_callback=lambda *_: False)
    live = list(comparable([event async for event in stream]))
    assert list(comparable(events_of(await read_family(Stores().shared, "r")))) == live
    assert len({event.type for event in live}) == 9


@contextlib.contextmanager
def counting_requests():
    counts = collections.Counter()

    def counted(name):
        async def request(bucket, *arguments):
            found = await real(bucket, *arguments)
            counts[name] += len(found) if name == "read" else 1
            return found

        real = getattr(Bucket, name)
        return request

    with mock.patch.multiple(Bucket, **{name: counted(name) for name in ("get", "read", "stream", "names")}):
        yield counts


@on_objects
async def test_requests_grow_with_neither_the_store_nor_the_conversation(runs, desk):
    async def requests_after(numbers):
        for number in numbers:
            with counting_requests() as chat:
                await desk().run.aio("Go.", run_id=f"r{number}", memory_key="ann", memory_window=2)
        with counting_requests() as looks:
            await runs.get("r1"), await runs.list(limit=3), await runs.waits()
        assert min(chat["read"], looks["read"]) > 0
        return chat, looks

    assert await requests_after(range(4)) == await requests_after(range(4, 12))


async def test_deleted_conversation_goes_for_good_with_the_last_run_that_read_it(runs, desk):
    async def stored():
        records = Stores().shared.records
        folders = await records.folders("memory")
        return str([await records.read(folder, await records.names(folder)) for folder in folders])

    await desk().run.aio("The secret.", memory_key="ann", durable=False)
    await desk().run.aio("Again.", memory_key="ann", run_id="reader")
    assert (await delete_memory("ann"), await read_memory("ann")) == (2, [])
    await desk().run.aio("Afresh.", memory_key="ann", run_id="later")
    assert ("The secret." in await stored(), "Again." in await stored()) == (True, False)
    exported = await runs.export("reader")
    await runs.delete("reader")
    assert ("The secret." in await stored(), len(await read_memory("ann"))) == (False, 1)
    await runs.import_(exported)
    await desk().run.aio("Again.", memory_key="ann", run_id="reader", on_drift="raise")
    assert desk.asked == 3


async def test_export_moves_between_stores_with_its_open_request(runs, desk, tmp_path):
    await interrupt(await started(runs, desk(gated), "r", "waiting"))
    Path(file := tmp_path / "r.jsonl").write_bytes(await runs.export("r"))  # noqa: ASYNC240
    other = Runs(tmp_path / "other")
    assert [(await other.import_(file)).new for _ in range(2)] == [True, False]
    assert (await other.get("r"), await other.waits()) == (await runs.get("r"), await runs.waits())
    await other.approve((await other.waits())[0].id)
    assert (await other.get("r")).status == "unfinished"

    await runs.approve((await runs.waits())[0].id)
    await desk(gated).run.aio("Go.", run_id="r")
    with pytest.raises(ConfigError, match=r"an earlier copy of the run .* prune --unfinished r --store"):
        await other.import_(await runs.export("r"))


async def test_import_that_another_overtakes_adds_nothing(runs, desk):
    await desk(echo).run.aio("Go.", run_id="r")
    exported, add = await runs.export("r"), runs._store.add
    await runs.delete("r")

    async def overtaken(new):
        await Runs().import_(exported)
        await add(new)

    with mock.patch.object(runs._store, "add", overtaken), pytest.raises(RunConflictError, match="just imported"):
        await runs.import_(exported)
    assert (await runs.export("r"), (await runs.import_(exported)).new) == (exported, False)


@on_objects
async def test_answer_goes_to_the_store_in_which_the_run_looks_for_it(desk, in_task, tmp_path, monkeypatch):
    # On a cluster, a run without a run_id keeps its log with its Flyte run's data, and its answers elsewhere.
    monkeypatch.setattr(Stores, "of_flyte_run", store_at(str(tmp_path / "flyte-run")))
    runs, shared = Runs(tmp_path / "flyte-run"), Runs()

    async def body():
        running = asyncio.ensure_future(desk(gated).run.aio("Go."))
        (wait,) = await until(shared.waits)
        await interrupt(running)
        await runs.deny(await runs.find_wait(wait.id[:6]), reason="Too dear.")
        for either in (runs, shared):
            assert await either.waits() == []
            with pytest.raises(AlreadyDecidedError, match="already denied"):
                await either.approve(await either.find_wait(wait.id))
        return (await desk(gated).run.aio("Go.")).summary

    assert "Too dear." in await in_task(body)


async def test_prune_of_no_runs_deletes_none(runs, desk):
    await desk().run.aio("Go.", run_id="r", memory_key="ann")
    failed = [run.id for run in await runs.list(status="failed")]
    assert (await runs.prune(failed, unfinished=True)).runs == []
    with pytest.raises(ConfigError, match="deletes all conversations"):
        await runs.prune(["r"], memory=True)
    assert ((await runs.prune()).runs, len(await read_memory("ann"))) == (["r"], 1)


@pytest.mark.parametrize("inner_id", ["inner", None])
async def test_wait_outlives_the_run_around_it_only_if_its_run_can_be_resumed(runs, desk, inner_id):
    async def give_up(text: str) -> str:
        inner = asyncio.ensure_future(desk(gated).run.aio(text, run_id=inner_id))
        await until(runs.waits)
        await interrupt(inner)
        return "Nobody answered."

    await desk(give_up).run.aio("Go.", run_id="r")
    inner, outer = await runs.list(nested=True)
    assert (outer.status, inner.status) == ("finished", "waiting" if inner_id else "unfinished")
    assert outer.waits == inner.waits == await runs.waits() == await runs.waits(run_id="r")
    assert bool((await runs.describe(inner.id))["resume"]) == bool(inner_id)
    assert (await runs.prune()).runs == ([] if inner_id else ["r"])


async def test_run_waits_for_a_sub_agent_within_a_durable_step(runs, desk):
    async def ask(text: str) -> str:
        async def work():
            return (await desk(gated).run.aio(text)).summary

        return await durable_step("ask", work)

    running = asyncio.ensure_future(desk(ask).run.aio("Go.", run_id="r"))
    await until(runs.waits)
    assert (await runs.get("r")).status == "waiting"
    await interrupt(running)


async def test_steps_show_the_statuses_of_nested_runs_and_requests(runs, desk, tmp_path):
    async def ask(text: str) -> str:
        return (await desk(gated).run.aio(text)).summary

    async def statuses():
        return [step["status"] for step in (await runs.describe("r"))["steps"] if step["kind"] in ("agent", "approval")]

    await interrupt(await started(runs, desk(ask), "r", "waiting", approval_timeout=600))
    assert await statuses() == ["waiting", "waiting"]
    (wait,), other = await runs.waits(), Runs(tmp_path / "other")
    await other.import_(await runs.export("r"))
    with mock.patch("time.time", return_value=wait.until.timestamp() + 1):
        assert await statuses() == ["unfinished", "expired"]
        for either in (runs, other):
            with pytest.raises(AlreadyDecidedError, match="expired"):
                await either.approve(wait.id)
    await runs.deny(wait.id, by="the manager")
    assert await statuses() == ["unfinished", "denied"]
    assert "denied by the manager" in await runs.report("r")


@on_objects
async def test_task_report_says_that_a_run_is_waiting_or_was_interrupted(runs, desk, in_task, monkeypatch):
    monkeypatch.setattr(tab, "_REFRESH_SECONDS", 0.01)

    async def statuses():
        return re.findall(r"(\w+)</span></h2>", "".join(flyte.report.get_tab("Agent").content))

    async def body():
        running = await started(runs, desk(hang), "interrupted", "running")
        assert await until(statuses) == ["running"]  # A reader can see its start before its report does.
        await interrupt(running)
        running = await started(runs, desk(gated), "gated", "waiting")

        async def is_waiting():
            return (await statuses())[1:] == ["waiting"]

        await until(is_waiting)
        await interrupt(running)
        return await statuses()

    assert await in_task(body) == ["unfinished", "waiting"]
