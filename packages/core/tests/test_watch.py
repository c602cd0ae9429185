"""`Runs.watch` and its command: each event once and in order, from any cursor, and text while it arrives."""

import asyncio
import json
import os
import re
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from flyteplugins.agents.core import (
    ConfigError,
    JournalError,
    NotFoundError,
    Worker,
    ask_user,
    durable_step,
    fan_out,
)
from flyteplugins.agents.core._inspect import watch
from flyteplugins.agents.core._journal import signals
from flyteplugins.agents.core._records.entries import FORMAT, AttemptEnded, AttemptStarted, CallFinished, CallStarted
from flyteplugins.agents.core._records.paths import StepPath
from flyteplugins.agents.core._run import streams
from flyteplugins.agents.core._worker import endings, text
from flyteplugins.agents.core.adapter import Answer, Prompt, RunOptions, open_run
from flyteplugins.agents.core.testing import clean_environment

on_each_store = pytest.mark.parametrize("store", ["sqlite", "objects"], indirect=True)


@pytest.fixture(autouse=True)
def store(request, object_store, monkeypatch):
    monkeypatch.setattr(endings, "_FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(text, "_BATCH_SECONDS", 0.01)
    monkeypatch.setattr(watch, "_TEXT_POLL_SECONDS", 0.02)
    monkeypatch.setattr(signals, "_LOCAL_POLL_SECONDS", 0.02)
    if getattr(request, "param", None) == "objects":
        os.environ["FLYTE_AGENTS_STORE"] = object_store


async def collect(events):
    return [event async for event in events]


async def until(events, type):
    seen = [await anext(events)]
    while seen[-1].type != type:
        seen.append(await anext(events))
    return seen


def outline(events):
    return [(event.depth, event.type) for event in events]


def facts(events):
    return [(event.run_id, event.type, event.path, repr(event.data)) for event in events]


def texts(events):
    return [event.data["text"] for event in events if event.type == "text_delta"]


async def kept(runs):
    return await runs._store.records.folders("watch")


async def speak(*pieces, **options):
    """A run of one turn, which streams each text and awaits each function."""

    async def ask():
        for piece in pieces:
            run.branch().text(piece) if isinstance(piece, str) else await piece()
        return Answer(payload=None, text="".join(piece for piece in pieces if isinstance(piece, str)))

    async with open_run(sdk="bare", name="speaker", input="Go.", options=RunOptions(**options)) as run:
        return run.finish((await run.branch().turn(Prompt(model="none"), ask)).text, None).output


@on_each_store
async def test_job_that_wakes_several_times_gives_each_event_once_from_any_cursor(runs, jobs, desk):
    helper = desk(jobs.tool("refund", requires_approval=True), name="helper")

    async def delegate(text: str) -> str:
        return await jobs.ask(helper)

    async def body():
        await jobs.ask(desk(name="greeter"))
        await jobs.ask(desk(delegate))
        return await ask_user("Anything else?")

    seen = []
    async with jobs.worker():
        async for event in runs.watch(run_id := await jobs.start(body)):
            seen.append(event)
            if event.type == "approval_request":
                await jobs.suspended(run_id)
                await runs.approve(event.data["id"])
            elif event.type == "question":
                await jobs.suspended(run_id)
                await runs.answer(event.data["id"], "No.")

    def at(depth, types):
        return [(depth, type) for type in types.split()]

    assert (jobs.attempts, jobs.ran, seen[-1].data["result"].output) == (3, ["refund"], "No.")
    assert outline(seen) == [
        *at(0, "agent_start"),
        *at(1, "agent_start turn_start text_delta turn_end agent_end agent_start turn_start turn_end tool_start"),
        *at(2, "agent_start turn_start turn_end tool_start approval_request approval_decision tool_end"),
        *at(2, "turn_start text_delta turn_end agent_end"),
        *at(1, "tool_end turn_start text_delta turn_end agent_end agent_start question answer agent_end"),
        *at(0, "agent_end"),
    ]
    assert not any("error" in event.data for event in seen)
    assert facts(await collect(runs.watch(run_id))) == facts(seen)
    for count, event in enumerate(seen, 1):
        assert re.fullmatch(r"[a-z0-9.-]{1,200}", event.cursor)
        assert facts(await collect(runs.watch(run_id, after=event.cursor))) == facts(seen[count:])
    assert await kept(runs) == []


@on_each_store
async def test_run_that_is_no_job_is_watched_and_its_request_answered_at_once(runs, jobs, desk):
    agent = desk(jobs.tool("refund", requires_approval=True))
    running = asyncio.ensure_future(jobs.ask(agent, run_id="a"))
    await jobs.until(runs.list)
    events = runs.watch("a")
    await runs.approve((await until(events, "approval_request"))[-1].data["id"])
    assert (await collect(events))[-1].data["result"].output == await running
    before = await collect(runs.watch("a"))
    await jobs.ask(agent, run_id="a")
    assert facts(await collect(runs.watch("a"))) == facts(before)


async def test_only_a_failure_that_is_not_retried_ends_the_watch(runs, jobs):
    errors = [JournalError("Passing."), ValueError("A bug.")]

    async def body():
        if errors:
            raise errors.pop(0)

    async with jobs.worker():
        first = await collect(runs.watch(run_id := await jobs.start(body)))
        assert [event.data.get("error") for event in first] == [None, "ValueError"]
        assert await collect(runs.watch(run_id, after=first[-1].cursor)) == []
        await runs.retry(run_id)
        second = await collect(runs.watch(run_id, after=first[-1].cursor))
    assert (outline(second), "result" in second[-1].data) == ([(0, "agent_start"), (0, "agent_end")], True)
    assert facts(await collect(runs.watch(run_id))) == facts(first + second)


@on_each_store
async def test_cancelled_job_ends_after_its_nested_runs(runs, jobs, desk):
    agent = desk(jobs.tool("refund", requires_approval=True))
    async with jobs.worker():
        events = runs.watch(run_id := await jobs.start(lambda: jobs.ask(agent)))
        await until(events, "approval_request")
        rest, _ = await asyncio.gather(collect(events), runs.cancel(run_id))
    assert [(event.depth, event.data["error"]) for event in rest] == [(n, "RunCancelledError") for n in (1, 0)]


async def test_finished_run_that_a_wake_redoes_is_followed_again(runs, jobs, desk):
    go_on = asyncio.Event()

    async def body():
        woken = jobs.attempts > 1
        if woken:
            await durable_step("woken", lambda: asyncio.sleep(0))
            await go_on.wait()
        tools = [jobs.tool("refund", requires_approval=True)] if woken else []
        await jobs.ask(desk(*tools), on_drift="rerun")
        await ask_user("Go on?")

    async with jobs.worker():
        async for event in runs.watch(run_id := await jobs.start(body)):
            if event.type == "question":
                await jobs.suspended(run_id)
                await runs.answer(event.data["id"], "Yes.")
            elif event.agent == "durable_step":
                go_on.set()
            elif event.type == "approval_request":
                await runs.approve(event.data["id"])
    assert jobs.ran == ["refund"]


@pytest.mark.parametrize(
    ("store", "count"),
    [
        ("sqlite", 20),
        pytest.param("objects", 20, marks=pytest.mark.exhaustive),
        pytest.param("sqlite", 1000, marks=pytest.mark.slow),
    ],
    indirect=["store"],
)
async def test_cursors_stay_small_and_exact_with_many_children_side_by_side(runs, jobs, count):
    async def element(element_id: int) -> str:
        return await speak("A", lambda: asyncio.sleep(element_id % 5 / 100), "B")

    seen = []
    async with jobs.worker():
        run_id = await jobs.start(lambda: fan_out(element, range(count), concurrency=count))
        while not seen or outline(seen)[-1] != (0, "agent_end"):
            events = runs.watch(run_id, after=seen[-1].cursor if seen else None)
            async for event in events:
                seen.append(event)
                if len(seen) % (count + 3) == 0:
                    await events.aclose()
    late = await collect(runs.watch(run_id))
    assert max(len(event.cursor) for event in seen + late) < 320
    steps = [Counter(facts(event for event in events if event.type != "text_delta")) for events in (seen, late)]
    assert steps[0] == steps[1]
    said, open_calls, calls = Counter(), set(), {}
    for event in seen:
        if event.type == "tool_start":
            open_calls.add(event.path)
        elif event.type == "tool_end":
            open_calls.remove(event.path)
        elif event.depth == 2:
            assert calls.setdefault(event.run_id, event.data.get("parent"))[1] in open_calls
            said[event.run_id] = said.get(event.run_id, "") + "".join(texts([event]))
    assert list(said.values()) == ["AB"] * count
    await runs.delete(run_id)
    assert await kept(runs) == []


async def test_watcher_that_cannot_write_gets_cursors_that_work(runs, jobs, monkeypatch):
    async def body():
        for number in range(14):
            await durable_step(str(number), lambda: asyncio.sleep(0))

    async def refuse(*_):
        raise JournalError("Read-only.")

    async with jobs.worker():
        await runs.result(run_id := await jobs.start(body))
    monkeypatch.setattr(runs._store.records, "create", refuse)
    seen = await collect(runs.watch(run_id))
    assert facts(await collect(runs.watch(run_id, after=seen[-3].cursor))) == facts(seen[-2:])


@pytest.mark.parametrize("clock", [1, 100, 200])
async def test_nested_run_stays_within_its_call_whatever_its_clock_says(runs, clock):
    call, started = StepPath("step"), {"format": FORMAT, "sdk": "bare", "agent": "a", "input_digest": ""}
    async with runs._store.open("outer", "") as outer, runs._store.open("inner", "") as inner:
        await outer.append(AttemptStarted(time=100, **started))
        await outer.append(CallStarted(time=100, path=call, tool="t"))
        await inner.append(AttemptStarted(time=clock, parent=["outer", call], **started))
        await inner.append(AttemptEnded(time=clock))
        await outer.append(CallFinished(time=100, path=call, tool="t"))
        await outer.append(AttemptEnded(time=100))
    assert [event.depth for event in await collect(runs.watch("outer"))] == [0, 0, 1, 1, 0, 0]


async def test_poll_reads_no_finished_child_again(runs, jobs, monkeypatch):
    end, read, real = asyncio.Event(), [], runs._store.read

    async def body():
        await speak("Done.")
        await end.wait()

    async def counting(run_id, *, after=0):
        read.append((run_id, after))
        return await real(run_id, after=after)

    async with jobs.worker():
        events = runs.watch(run_id := await jobs.start(body))
        await until(events, "agent_end")
        monkeypatch.setattr(runs._store, "read", counting)
        rest = asyncio.ensure_future(collect(events))
        await jobs.until(lambda: len(read) > 3)
        assert all(which == run_id and after > 0 for which, after in read)
        end.set()
        await rest


@on_each_store
async def test_bad_cursor_and_unknown_or_deleted_run_are_refused(runs, jobs, monkeypatch):
    await speak("A", run_id="a")
    await speak("B", run_id="b")
    own, other = [(await collect(runs.watch(run_id)))[1].cursor for run_id in "ab"]
    for cursor in ("", "junk", "é.\ud800", 3, own[:-1], other):
        with pytest.raises(ConfigError, match="is not a cursor of run 'a'"):
            await anext(runs.watch("a", after=cursor))
    with pytest.raises(NotFoundError):
        await anext(runs.watch("c"))
    monkeypatch.setattr(watch, "_POLLS_BETWEEN_CHECKS", 1)
    async with jobs.worker():
        events = runs.watch(run_id := await jobs.start(lambda: ask_user("Well?")))
        await until(events, "question")
        await jobs.suspended(run_id)
    await runs.delete(run_id)
    with pytest.raises(NotFoundError, match="deleted"):
        await collect(events)


async def test_worker_asks_a_model_that_gave_no_stream_for_no_other_for_a_while(runs, jobs, caplog, monkeypatch):
    requests = []

    async def speak_with(model):
        async def streamed():
            requests.append(f"{model}, streamed")
            if model == "plain":
                raise NotImplementedError
            return Answer(payload=None, text="Hello.")

        async def plain():
            requests.append(model)
            return Answer(payload=None, text="Hello.")

        async with open_run(sdk="bare", name="speaker", input="Go.", options=RunOptions()) as run:
            answer = await run.branch().turn(Prompt(model=model), lambda: run.branch().stream_or(streamed, plain))
            run.finish(answer.text, None)

    async with jobs.worker():
        for model in ("plain", "plain", "other"):
            await runs.result(await jobs.start(lambda model=model: speak_with(model)))
        assert requests == ["plain, streamed", "plain", "plain", "other, streamed"]
        assert caplog.text.count("The model 'plain' gave no usable stream") == 1
        monkeypatch.setattr(streams, "time", SimpleNamespace(time=lambda: time.time() + 15 * 60))
        await runs.result(await jobs.start(lambda: speak_with("plain")))
    assert requests[4:] == ["plain, streamed", "plain"]


@on_each_store
async def test_text_arrives_before_its_turn_ends_and_adds_up_once(runs, jobs):
    if signals.is_remote(runs._store):
        pytest.skip("A remote store gives a whole turn at a time.")
    gate = asyncio.Semaphore(0)
    async with jobs.worker():
        events = runs.watch(run_id := await jobs.start(lambda: speak("One ", gate.acquire, "two ", gate.acquire, "3")))
        live = await until(events, "text_delta")
        gate.release()
        live += await until(events, "text_delta")
        late = runs.watch(run_id)
        assert texts(await until(late, "text_delta")) == ["One two "]
        gate.release()
        live += await collect(events)
    assert (texts(live), texts(await collect(late))) == (["One ", "two ", "3"], ["3"])
    for count, event in enumerate(live, 1):
        resumed = live[:count] + await collect(runs.watch(run_id, after=event.cursor))
        assert ("".join(texts(resumed)), outline(resumed).count((1, "turn_start"))) == ("One two 3", 1)
    assert await kept(runs) == []


async def test_text_of_a_run_that_is_not_durable_is_never_stored(runs, jobs):
    end = asyncio.Event()

    async def body():
        await asyncio.gather(speak("Private.", end.wait, durable=False), speak("Public.", end.wait))

    async with jobs.worker():
        await until(runs.watch(await jobs.start(body)), "text_delta")
        records, (folder,) = runs._store.records, await kept(runs)
        pieces = await records.read(folder, await records.names(folder))
        end.set()
    assert [piece["text"] for piece in pieces.values()] == ["Public."]


SPEAKER = """
import asyncio, os
from flyteplugins.agents.core.adapter import Answer, Prompt, RunOptions, open_run

async def speaker():
    async def ask():
        if "STALL" in os.environ:
            run.branch().text("Half of")
            await asyncio.Event().wait()
        return Answer(payload=None, text="Another answer.")

    async with open_run(sdk="bare", name="speaker", input="Go.", options=RunOptions()) as run:
        run.finish(await run.branch().turn(Prompt(model="none"), ask), None)
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("then", ["resumed", "deleted"])
async def test_text_of_a_killed_process_is_started_anew_and_removed(runs, tmp_path, monkeypatch, then):
    (tmp_path / "speakers.py").write_text(SPEAKER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "speakers", raising=False)
    speaker = __import__("speakers").speaker
    events = runs.watch((await runs.start(speaker, {}, run_id="a")).id)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", "from flyteplugins.agents.core._cli import agents; agents()"),
        *("work", "speakers.py:speaker"),
        cwd=tmp_path,
        env=clean_environment(tmp_path) | {"STALL": "1", "FLYTE_AGENTS_HOME": str(Path(runs.location).parent)},
    )
    try:
        assert texts(await until(events, "text_delta")) == ["Half of"]
    finally:
        process.send_signal(signal.SIGKILL)
        await process.wait()
    assert await kept(runs)
    if then == "deleted":
        await events.aclose()
        await runs.delete("a")
    else:
        async with Worker([speaker]):
            rest = await collect(events)
        assert [event.type for event in rest] == ["turn_start", "text_delta", "turn_end", "agent_end", "agent_end"]
        assert texts(rest) == ["Another answer."]
    assert await kept(runs) == []


async def test_command_prints_text_or_json_and_fails_with_the_run(runs, jobs, command):
    await speak("Two\nlines \x1b[2J", run_id="order-1")
    shown = await command("watch", "order")
    assert (shown.exit_code, shown.output.splitlines()[:2]) == (0, ["speaker: Two", r"lines \x1b[2J"])
    lines = (await command("watch", "order-1", "--json")).output.splitlines()
    rest = await command("watch", "order-1", "--json", "--after", json.loads(lines[1])["cursor"])
    assert (len(lines), rest.output.splitlines()) == (5, lines[2:])
    assert "not a cursor" in (await command("watch", "order-1", "--after", "x")).stderr

    async def fail():
        raise ValueError

    with pytest.raises(ValueError):  # noqa: PT011
        await speak(fail, run_id="failed")
    await runs.cancel(await jobs.start(fail, run_id="cancelled"))
    for run_id in ("failed", "cancelled"):
        shown = await command("watch", run_id)
        assert (shown.exit_code, shown.stderr.count(run_id) >= 2) == (1, True)
