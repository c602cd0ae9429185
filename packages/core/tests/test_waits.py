"""Waiting without a process: suspension, questions and sleeps."""

import asyncio
import datetime
import decimal
import enum
import time
from typing import Annotated, Literal

import anyio
import httpx
import pydantic
import pytest

from flyteplugins.agents.core import (
    AlreadyDecidedError,
    Budget,
    BudgetExceededError,
    ConfigError,
    Decision,
    RunSuspended,
    ask_user,
    durable_sleep,
    durable_step,
    fan_out,
    native,
    step,
    tool,
)


async def test_waiting_job_is_suspended_past_except_exception_and_woken(runs, jobs, desk):
    agent = desk(jobs.tool("lookup"), jobs.tool("refund", requires_approval=True))

    async def body():
        try:
            return await jobs.ask(agent)
        except Exception:  # noqa: BLE001
            return "caught"

    before = asyncio.all_tasks()
    async with jobs.worker(max_attempts=1):
        run_id = await jobs.start(body)
        [wait] = await jobs.suspended(run_id)
        assert (wait.kind, wait.run_id, (await runs.get(run_id)).error) == ("approval", run_id, None)
    assert asyncio.all_tasks() == before
    await runs.approve(wait.id)
    assert (await runs.get(run_id)).status == "queued"
    async with jobs.worker():
        assert "refund" in await runs.result(run_id)
    assert (jobs.ran, desk.asked, jobs.attempts) == (["lookup", "refund"], 3, 2)


async def test_quick_answer_needs_no_suspension(runs, jobs):
    async with jobs.worker(suspend_after=60):
        run_id = await jobs.start(lambda: ask_user("Which?"))
        await runs.answer((await jobs.waits())[0].id, "This.")
        assert (await runs.result(run_id), jobs.attempts) == ("This.", 1)


async def test_waiting_job_makes_room_for_a_queued_one(runs, jobs):
    async with jobs.worker(suspend_after=3600, concurrency=1):
        await jobs.start(lambda: ask_user("Which?"))
        await jobs.waits()
        assert await runs.result(await jobs.start(lambda: asyncio.sleep(0, "done"))) == "done"


async def test_work_beside_a_wait_finishes_first(runs, jobs, desk):
    charge = jobs.slow_tool("charge")
    async with jobs.worker():
        run_id = await jobs.start(lambda: asyncio.gather(ask_user("Which?"), jobs.ask(desk(charge.tool))))
        await jobs.waits()
        await asyncio.sleep(0.3)
        assert (await runs.get(run_id)).status == "running"
        charge.may_end.set()
        await jobs.suspended(run_id)
    assert (jobs.ran, charge.cancelled, desk.asked) == (["charge"], [], 2)


async def by_gather(*branches):
    await asyncio.gather(*branches)


async def by_task_group(*branches):
    async with asyncio.TaskGroup() as group:
        for branch in branches:
            group.create_task(branch)


async def by_wait(*branches):
    await asyncio.wait_for(asyncio.wait(map(asyncio.ensure_future, branches)), 3600)


async def by_anyio(*branches):
    async with anyio.create_task_group() as group:
        for branch in branches:
            group.start_soon(lambda branch=branch: branch)


async def by_as_completed(*branches):
    for branch in asyncio.as_completed(branches):
        await branch


async def in_a_generator(*branches):
    async def results():
        yield await asyncio.gather(*branches)

    return [result async for result in results()]


async def shielded(*branches):
    await asyncio.shield(asyncio.gather(*branches))


async def in_turn(question, mail):
    asking = asyncio.ensure_future(question)
    await mail
    await asking


@pytest.mark.parametrize(
    "together", [by_gather, by_task_group, by_wait, by_anyio, by_as_completed, in_a_generator, shielded, in_turn]
)
async def test_jobs_own_code_beside_a_wait_is_not_cut_off(runs, jobs, together):
    async def send_mail():
        await asyncio.sleep(0.2)
        jobs.ran.append("mail")

    run_id = await jobs.start(lambda: together(ask_user("Which?"), send_mail()))
    await jobs.worker().run_due()
    assert (jobs.ran, (await runs.get(run_id)).status) == (["mail"], "waiting")


@pytest.mark.parametrize("together", [by_gather, by_task_group, shielded, in_turn])
async def test_tools_own_code_beside_its_wait_is_not_cut_off(runs, jobs, desk, together):
    async def send_mail():
        await asyncio.sleep(0.3)
        jobs.ran.append("mail")

    async def consult(text: str = "") -> None:
        await together(ask_user("Which?"), send_mail())

    run_id = await jobs.start(lambda: jobs.ask(desk(tool(consult))))
    await jobs.worker().run_due()
    assert (jobs.ran, (await runs.get(run_id)).status) == (["mail"], "waiting")


@pytest.mark.parametrize("slow", ["connection", "headers", "body"])
async def test_http_request_beside_a_wait_is_not_cut_off(runs, jobs, monkeypatch, slow):
    loop = asyncio.get_running_loop()
    create_connection = loop.create_connection

    async def connect(*args, **options):
        await asyncio.sleep(0.3 * (slow == "connection"))
        return await create_connection(*args, **options)

    async def respond(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for name, part in {"headers": b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n", "body": b"sent"}.items():
            await asyncio.sleep(0.3 * (slow == name))
            writer.write(part)
        writer.close()

    async def send_mail():
        jobs.ran.append((await client.get(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")).text)

    monkeypatch.setattr(loop, "create_connection", connect)
    async with await asyncio.start_server(respond, "127.0.0.1") as server, httpx.AsyncClient(trust_env=False) as client:
        run_id = await jobs.start(lambda: asyncio.gather(ask_user("Which?"), send_mail()))
        await jobs.worker().run_due()
    assert (jobs.ran, (await runs.get(run_id)).status) == (["sent"], "waiting")


async def test_waiting_job_is_described_without_an_error(runs, jobs, desk):
    agent = desk(jobs.tool("refund", requires_approval=True))
    run_id = await jobs.start(lambda: native.run_agent("Go.", agent=agent))
    queued = await runs.report(run_id)
    assert f"<code>{run_id}</code>" in queued
    assert f"{(await runs.get(run_id)).started:%Y-%m-%d %H:%M} UTC · 0 attempts" in queued
    await jobs.worker().run_due()
    shown = await runs.report(run_id) + str(await runs.describe(run_id))
    assert [word for word in ("waiting", "RunSuspended", "CancelledError") if word in shown] == ["waiting"]


async def test_job_over_its_budget_names_the_limit_to_raise(runs, jobs, desk):
    agent = desk(jobs.tool("refund"))
    await jobs.start(lambda: native.run_agent("Go.", agent=agent), run_id="a b", budget=Budget(turns=1))
    await jobs.worker().run_due()
    with pytest.raises(BudgetExceededError, match=r"budget\. To go on: flyte agents retry 'a b' --turns LIMIT"):
        await runs.result("a b")
    assert "retry 'a b' --turns LIMIT" in (await runs.describe("a b"))["resume"]


async def test_job_that_streams_or_queues_its_runs_is_suspended(runs, jobs, desk):
    agent, one_at_a_time = desk(jobs.tool("refund", requires_approval=True)), asyncio.Semaphore()

    async def stream(prompt):
        async with one_at_a_time:
            return [event async for event in native.stream_agent(prompt, agent=agent)]

    run_id = await jobs.start(lambda: asyncio.gather(stream("A"), stream("B")))
    await jobs.worker().run_due()
    assert (await runs.get(run_id)).status == "waiting"


@pytest.mark.parametrize("holder", ["unsafe tool", "durable_step", "durable=False"])
async def test_work_that_a_wake_would_repeat_is_never_suspended(runs, jobs, desk, holder):
    async def ship(text: str = "") -> str:
        jobs.ran.append("ship")
        return await ask_user("Where to?")

    bodies = {
        "unsafe tool": lambda: jobs.ask(desk(tool(ship, retry_safe=False))),
        "durable_step": lambda: durable_step("ship", ship),
        "durable=False": lambda: jobs.ask(desk(ship), durable=False),
    }
    async with jobs.worker():
        run_id = await jobs.start(bodies[holder])
        [wait] = await jobs.waits()
        await asyncio.sleep(0.3)
        await runs.answer(wait.id, "Oslo")
        assert "Oslo" in await runs.result(run_id)
    assert (jobs.ran, jobs.attempts) == (["ship"], 1)


async def test_pipeline_and_fan_out_are_suspended(runs, jobs):
    async def pay(element_id: str) -> None:
        jobs.ran.append(element_id)

    async def pay_all() -> None:
        await fan_out(tool(pay, requires_approval=lambda args: args["element_id"] != "a"), ["a", "b", "c"])

    async def first() -> None:
        jobs.ran.append("first")

    async with jobs.worker():
        run_id = await jobs.start(lambda: (step(first) >> step(pay_all)).run())
        for count in (2, 1):
            waits = await jobs.suspended(run_id, count)
            await runs.approve(min(waits, key=lambda wait: wait.args["element_id"]).id)
        await runs.result(run_id)
    assert jobs.ran == ["first", "a", "b", "c"]


async def test_run_within_a_sync_tool_is_suspended(runs, jobs, desk):
    def delegate(text: str) -> str:
        try:
            return desk(jobs.tool("refund", requires_approval=True), name="inner").run(text).summary
        except Exception:  # noqa: BLE001
            return "caught"

    async with jobs.worker():
        run_id = await jobs.start(lambda: jobs.ask(desk(delegate)))
        await runs.approve((await jobs.suspended(run_id))[0].id)
        assert "refund" in await runs.result(run_id)
    assert (jobs.ran, desk.asked) == (["refund"], 4)


@pytest.mark.parametrize("delay", [0.08, 0.095, 0.1, 0.105, 0.12])
async def test_answer_during_the_suspension_is_not_lost(runs, jobs, desk, delay):
    async with jobs.worker():
        run_id = await jobs.start(lambda: jobs.ask(desk(jobs.tool("refund", requires_approval=True, retry_safe=False))))
        [wait] = await jobs.waits()
        await asyncio.sleep(wait.since.timestamp() + delay - time.time())
        await runs.approve(wait.id)
        await runs.result(run_id)
    assert (jobs.ran, desk.asked) == (["refund"], 2)


async def test_of_two_answers_at_once_one_counts(runs, jobs):
    async with jobs.worker():
        run_id = await jobs.start(lambda: ask_user("Which?", answer_type=int))
        [wait] = await jobs.suspended(run_id)
        given = await asyncio.gather(*(runs.answer(wait.id, number) for number in range(4)), return_exceptions=True)
        winners = [number for number, one in enumerate(given) if not isinstance(one, AlreadyDecidedError)]
        assert winners == [await runs.result(run_id)]


class Slot(pydantic.BaseModel):
    at: datetime.datetime
    size: Literal["small", "large"]
    seats: Annotated[int, pydantic.Field(gt=0)] = 1

    @pydantic.field_validator("at")
    @classmethod
    def not_in_the_past(cls, at):
        assert at.year >= 2030, "That is in the past"
        return at


async def test_answer_must_fit_its_type(runs, jobs):
    async def body():
        return (await ask_user("When?", answer_type=Slot)).at.year

    good = {"at": "2030-01-02T10:00:00", "size": "small"}
    wrong = [{"at": "soon"}, {"at": "2030"}, {"size": "huge"}, {"seats": 0}]
    async with jobs.worker():
        run_id = await jobs.start(body)
        [wait] = await jobs.suspended(run_id)
        for bad in ("soon", *(good | one for one in wrong), object()):
            with pytest.raises(ConfigError):
                await runs.answer(wait.id, bad)
        with pytest.raises(ConfigError, match="answered with `answer`"):
            await runs.approve(wait.id)
        await runs.answer(wait.id, good | {"at": "1999-01-02T10:00:00"})
        [again] = await jobs.suspended(run_id)
        assert "That is in the past" in again.prompt
        await runs.answer(again.id, Slot(**good))
        assert await runs.result(run_id) == 2030


@pytest.mark.parametrize(
    ("answer_type", "typed", "expected"),
    [
        (str, "42", "42"),
        (str, "null", "null"),
        (str, "two words", "two words"),
        (int, "-4", -4),
        (int, "007", 7),
        (bool, "true", True),
        (bool, "No", False),
        (decimal.Decimal, "12345678901234567.10", "12345678901234567.10"),
        (enum.Enum("Floor", {"FIRST": "1", "ROOF": "roof"}) | None, "1", "1"),
    ],
)
async def test_answer_from_the_command_line(runs, jobs, command, answer_type, typed, expected):
    run_id = await jobs.start(lambda: ask_user("Which\x1b[2J?", answer_type=answer_type), labels={"k": "v"})
    await jobs.worker().run_due()
    [wait] = await runs.waits()
    listed = (await command("waits", "--label", "k=v")).output
    assert f"flyte agents answer {wait.id}" in listed
    assert "\x1b" not in listed
    assert (await command("answer", wait.id[:6], typed)).exit_code == 0
    await jobs.worker().run_due()
    assert await runs.result(run_id, timeout=0) == expected


async def test_timeout_of_a_question_is_recorded(runs, jobs, monkeypatch):
    async def body():
        try:
            await ask_user("Anybody?", timeout=60)
        except TimeoutError:
            jobs.ran.append("timeout")
        await ask_user("And now?")

    run_id, clock = await jobs.start(body), time.time
    await jobs.worker().run_due()
    [first] = await runs.waits()
    monkeypatch.setattr(time, "time", lambda: clock() + 61)
    with pytest.raises(AlreadyDecidedError, match="expired"):
        await runs.answer(first.id, "Me.")
    await jobs.worker().run_due()
    await runs.answer((await runs.waits())[0].id, "Me.")
    await jobs.worker().run_due()
    assert (jobs.ran, (await runs.get(run_id)).status) == (["timeout", "timeout"], "finished")


async def test_sleep_in_a_task_sleeps_only_the_rest(runs, in_task, jobs):
    async def interrupted(seconds):
        sleeping = asyncio.ensure_future(durable_sleep(seconds))
        await jobs.waits()
        await asyncio.sleep(0.05)
        sleeping.cancel()
        await asyncio.wait([sleeping])
        return await runs.waits()

    [sleep] = await in_task(lambda: interrupted(3600))
    assert await in_task(lambda: interrupted(7200)) == [sleep]
    with pytest.raises(ConfigError, match="ends by itself"):
        await runs.answer(sleep.id, "Wake up.")


async def test_sleeping_job_wakes_although_no_worker_ran_in_between(runs, jobs, monkeypatch):
    run_id, clock = await jobs.start(lambda: durable_sleep(datetime.timedelta(days=2))), time.time
    for days, status in ((0, "waiting"), (1, "waiting"), (2.1, "finished")):
        monkeypatch.setattr(time, "time", lambda days=days: clock() + days * 86_400)
        await jobs.worker().run_due()
        assert (await runs.get(run_id)).status == status
    assert jobs.attempts == 2


async def test_wait_that_the_job_gives_up_is_withdrawn(runs, jobs):
    async def body():
        racing = [asyncio.ensure_future(one) for one in (ask_user("Hurry?"), durable_sleep(0))]
        _, [loser] = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        await jobs.waits()
        loser.cancel()
        await ask_user("And now?")

    async with jobs.worker():
        assert [wait.prompt for wait in await jobs.suspended(await jobs.start(body))] == ["And now?"]


async def test_question_that_a_wake_does_not_come_back_to_is_withdrawn(runs, jobs, caplog):
    run_id = await jobs.start(lambda: asyncio.gather(ask_user("Ready?"), ask_user(f"Wording {jobs.attempts}?")))
    await jobs.worker().run_due()
    await runs.answer(next(wait.id for wait in await runs.waits() if wait.prompt == "Ready?"), "Yes.")
    await jobs.worker().run_due()
    assert [wait.prompt for wait in await runs.waits()] == ["Wording 2?"]
    assert "has not come back to its question 'Wording 1?'" in caplog.text
    assert (await runs.get(run_id)).status == "waiting"


async def test_approval_that_an_attempt_did_not_reach_still_wakes_the_job(runs, jobs, desk):
    async def refund():
        if jobs.attempts == 2:
            await asyncio.Event().wait()  # Slow code of the job's own, which the suspension cuts short.
        await jobs.ask(desk(jobs.tool("refund", requires_approval=True)), labels={"team": "billing"})

    async def chat():
        await ask_user("One?")
        await ask_user("Two?")

    await jobs.start(lambda: asyncio.gather(refund(), chat()))
    await jobs.worker().run_due()
    await runs.answer(next(wait.id for wait in await runs.waits() if wait.prompt), "Yes.")
    await jobs.worker().run_due()
    [approval] = await runs.waits(labels={"team": "billing"})
    await runs.approve(approval.id)
    await jobs.worker().run_due()
    assert jobs.ran == ["refund"]


@pytest.mark.parametrize("in_a_task", [False, True], ids=["script", "task"])
async def test_on_wait_suspend_raises_and_the_next_call_goes_on(runs, jobs, desk, in_task, in_a_task):
    async def ask(text: str) -> str:
        return await ask_user("How much?")

    async def call():
        try:
            return await jobs.ask(agent, on_wait="suspend", run_id=None if in_a_task else "r")
        except Exception:  # noqa: BLE001
            return "caught"
        except RunSuspended as suspension:
            return suspension

    agent = desk(ask, jobs.tool("refund", requires_approval=True))
    for settle in (lambda id: runs.answer(id, "59"), runs.approve):
        suspension = await (in_task(call) if in_a_task else call())
        assert suspension.waits == (await runs.get(suspension.run_id)).waits
        assert (await runs.get(suspension.run_id)).status == "waiting"
        await settle(suspension.waits[0].id)
    assert "refund" in await (in_task(call) if in_a_task else call())
    assert (jobs.ran, desk.asked) == (["refund"], 3)


async def test_on_wait_suspend_needs_a_stored_run(jobs, desk):
    with pytest.raises(ConfigError, match="run_id="):
        await jobs.ask(desk(), on_wait="suspend")
    assert desk.asked == 0


async def test_callback_gets_the_request_and_names_who_decided(runs, jobs, desk):
    async def decide(tool, args, *, request):
        jobs.ran.append((request.kind, request.run_id, request.tool, request.args == args))
        return Decision(False, "No.", by="the duty manager")

    await jobs.ask(desk(jobs.tool("refund", requires_approval=True)), approval_callback=decide, run_id="r")
    assert jobs.ran == [("approval", "r", "refund", True)]
    assert "denied by the duty manager" in await runs.report("r")


@pytest.mark.parametrize(
    "call",
    [
        lambda: durable_sleep(-1),
        lambda: durable_sleep(float("nan")),
        lambda: durable_sleep("1h"),
        lambda: ask_user(""),
        lambda: ask_user("Which?", timeout=-1),
        lambda: ask_user("Which?", answer_type=asyncio.Lock),
    ],
)
async def test_bad_wait_is_refused(runs, call):
    with pytest.raises(ConfigError):
        await call()
    assert await runs.waits() == []
