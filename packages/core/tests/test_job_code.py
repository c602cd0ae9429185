"""Ordinary Python in a job: decorators, `finally`, task groups, steps within steps, and jobs that start jobs."""

import asyncio
import functools
import time

import pytest

from flyteplugins.agents.core import (
    Budget,
    BudgetExceededError,
    RunFailedError,
    Worker,
    ask_user,
    durable_sleep,
    durable_step,
)


def logged(function):
    @functools.wraps(function)
    def wrapper(**inputs):
        return function(**inputs)

    return wrapper


@logged
async def decorated() -> None:
    decorated.started.set()
    try:
        await asyncio.Event().wait()
    finally:
        decorated.has_ended = True


async def double(number: int) -> int:
    return number * 2


async def test_cancel_stops_a_job_behind_a_sync_decorator(runs):
    decorated.started, decorated.has_ended = asyncio.Event(), False
    async with Worker([decorated]):
        await runs.start(decorated, {}, run_id="a")
        await decorated.started.wait()
        await runs.cancel("a")
        assert decorated.has_ended


async def test_agent_in_a_finally_block_runs_once_at_the_real_end(runs, jobs, desk):
    async def body():
        try:
            return await jobs.ask(desk(), await ask_user("What?"))
        finally:
            await jobs.ask(desk(), "Sum up.")

    async with jobs.worker():
        run_id = await jobs.start(body)
        await runs.answer((await jobs.suspended(run_id))[0].id, "This.")
        assert "This." in await runs.result(run_id)
    assert desk.asked == 2


async def test_error_in_a_task_group_is_reported_as_itself(runs, jobs, desk):
    async def body():
        async with asyncio.TaskGroup() as group:
            group.create_task(jobs.ask(desk()))

    async with jobs.worker():
        with pytest.raises(BudgetExceededError, match="0 of 0 turns"):
            await runs.result(await jobs.start(body, budget=Budget(turns=0)))


async def test_output_that_no_record_can_hold_fails_the_job(runs, jobs):
    nested = functools.reduce(lambda inner, _: [inner], range(230), [])
    async with jobs.worker():
        with pytest.raises(RunFailedError, match="UnstorableResultError"):
            await runs.result(await jobs.start(lambda: asyncio.sleep(0, nested)))


async def test_replayed_step_does_not_hand_its_runs_to_later_code(runs, jobs, desk):
    agent = desk(jobs.tool("remind"))

    async def body():
        await durable_step("first", lambda: jobs.ask(agent))
        await ask_user("Again?")
        await durable_step("second", lambda: jobs.ask(agent))

    async with jobs.worker():
        run_id = await jobs.start(body)
        await runs.answer((await jobs.suspended(run_id))[0].id, "Yes.")
        await runs.result(run_id)
    assert jobs.ran == ["remind", "remind"]


async def test_fork_keeps_the_runs_of_two_steps_apart(runs, jobs, desk):
    async def twice(text: str) -> None:
        for key in "ab":
            await durable_step(key, lambda: jobs.ask(desk(name="inner")))

    async with jobs.worker():
        await runs.result(await jobs.start(lambda: jobs.ask(desk(twice), run_id="r")))
    await runs.fork("r", 2)
    assert [run.agent for run in await runs.list(nested=True)].count("inner") == 4


async def test_step_that_is_tried_again_asks_its_agent_again(runs, jobs, desk):
    async def draft():
        await jobs.ask(desk())
        if desk.asked < 2:
            raise ValueError("Not good enough.")

    async def body():
        try:
            await durable_step("draft", draft)
        except ValueError:
            await durable_step("draft", draft)

    async with jobs.worker():
        await runs.result(await jobs.start(body))
    assert desk.asked == 2


async def test_replayed_step_in_a_task_does_not_hand_on_its_answer_or_its_sleep(runs, jobs, in_task, monkeypatch):
    monkeypatch.setattr("flyteplugins.agents.core._run.order._START_SECONDS", 0.05)

    async def confirm():
        await durable_sleep(0)
        asking = asyncio.ensure_future(ask_user("Sure?"))
        if await jobs.until(lambda: asking.done() or runs.waits()) is not True:
            jobs.ran.append("asked")
            await runs.answer((await runs.waits())[0].id, "Yes.")
        return await asking

    async def body(keys):
        return [await durable_step(key, confirm) for key in keys]

    await in_task(lambda: body("a"))
    await in_task(lambda: body("ab"))
    assert jobs.ran == ["asked", "asked"]
    assert [run.agent for run in await runs.list()].count("durable_sleep") == 2


async def test_job_starts_another_once_and_leaves_it_its_place(runs, jobs):
    async def body():
        started = [await runs.start(double, {"number": 2}) for _ in range(2)]
        await ask_user("Go on?")
        started.append(await runs.start(double, {"number": 3}))
        return [await runs.result(run.id) for run in started]

    async with jobs.worker(double, concurrency=1):
        run_id = await jobs.start(body)
        await runs.answer((await jobs.suspended(run_id))[0].id, "Yes.")
        assert await runs.result(run_id, timeout=60) == [4, 4, 6]
    assert [run.agent for run in await runs.list()].count("double") == 3


async def test_job_that_awaits_a_result_is_not_suspended_until_a_drain_requeues_it(runs, jobs):
    async def body():
        racing = [asyncio.ensure_future(one) for one in (runs.result("other"), durable_sleep(3600))]
        [first], _ = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        return first.result()

    await runs.start(double, {"number": 2}, run_id="other")
    async with jobs.worker():
        run_id = await jobs.start(body)
        await jobs.waits()
        await asyncio.sleep(0.2)
    assert (await runs.get(run_id)).status == "queued"
    await jobs.worker(double).run_due()
    assert await runs.result(run_id, timeout=0) == 4


async def test_job_cannot_await_its_own_result(runs, jobs):
    async with jobs.worker():
        with pytest.raises(RunFailedError, match="its own result"):
            await runs.result(await jobs.start(lambda: runs.result("a"), run_id="a"), timeout=60)


@pytest.mark.parametrize("wait", [lambda: durable_sleep(3600), lambda: ask_user("Sure?")], ids=["sleep", "question"])
async def test_branch_does_not_take_the_wait_of_a_slower_one(runs, jobs, monkeypatch, wait):
    async def handle(customer, seconds):
        await asyncio.sleep(seconds)  # Code of the job's own, which is not replayed.
        await ask_user(f"Write to {customer}?")
        await wait()
        jobs.ran.append(customer)

    async def answer(prompt):
        for one in await runs.waits():
            if one.prompt == prompt:
                await runs.answer(one.id, "Yes.")

    await jobs.start(lambda: asyncio.gather(handle("Ann", 0), handle("Bob", 0.3 if jobs.attempts > 2 else 0)))
    await jobs.worker().run_due()
    await answer("Write to Bob?")
    await jobs.worker().run_due()
    clock = time.time
    monkeypatch.setattr(time, "time", lambda: clock() + 3601)
    await answer("Sure?")
    await answer("Write to Ann?")
    await jobs.worker().run_due()
    assert jobs.ran == ["Bob"]


async def test_sleep_keeps_its_deadline_when_a_deploy_puts_a_step_before_it(runs, jobs, monkeypatch):
    async def body():
        if jobs.attempts > 1:
            await durable_step("new", lambda: asyncio.sleep(0))
        await durable_sleep(3600)

    monkeypatch.setattr("flyteplugins.agents.core._run.occurrences.OTHER_BRANCH_SECONDS", 0.05)
    run_id, clock = await jobs.start(body), time.time
    await jobs.worker().run_due()
    monkeypatch.setattr(time, "time", lambda: clock() + 3601)
    await jobs.worker().run_due()
    assert (await runs.get(run_id)).status == "finished"


def noting(jobs, text):
    async def note():
        jobs.ran.append(text)

    return durable_step(text, note)


async def answer_all(runs, value):
    for wait in await runs.waits():
        if wait.kind == "question":
            await runs.answer(wait.id, value)


@pytest.mark.parametrize("skips", ["all of it", "the wait"])
@pytest.mark.parametrize("kind", ["question", "sleep"])
async def test_loop_over_what_is_left_gives_no_item_anothers_wait(runs, jobs, monkeypatch, kind, skips):
    async def body():
        for invoice in "ABC":
            is_paid = f"pay {invoice}" in jobs.ran
            if not (is_paid and skips == "all of it"):
                await noting(jobs, f"mail {invoice}")
            if not is_paid:
                await (ask_user("Pay it?") if kind == "question" else durable_sleep(3600))
                await noting(jobs, f"pay {invoice}")

    monkeypatch.setattr("flyteplugins.agents.core._run.occurrences.OTHER_BRANCH_SECONDS", 0.05)
    run_id, clock = await jobs.start(body), time.time
    for wakes in range(4):
        monkeypatch.setattr(time, "time", lambda wakes=wakes: clock() + wakes * 3700)
        await answer_all(runs, "Yes.")
        await jobs.worker().run_due()
        assert [one for one in jobs.ran if "pay" in one] == ["pay A", "pay B", "pay C"][:wakes]
    assert (await runs.get(run_id)).status == "finished"


@pytest.mark.parametrize("between", [False, True])
async def test_sleep_that_a_deploy_removes_does_not_end_a_later_one(runs, jobs, monkeypatch, between):
    async def body():
        if jobs.attempts == 1:
            await durable_sleep(0)
        if between:
            await noting(jobs, "between")
        await asyncio.gather(durable_sleep(3600), ask_user("Wake up?"))

    monkeypatch.setattr("flyteplugins.agents.core._run.occurrences.OTHER_BRANCH_SECONDS", 0.05)
    await jobs.start(body)
    await jobs.worker(suspend_after=0.1).run_due()
    [sleep] = [wait for wait in await runs.waits() if wait.kind == "sleep"]
    await answer_all(runs, "Yes.")
    await jobs.worker().run_due()
    assert [wait for wait in await runs.waits() if wait.kind == "sleep"] == [sleep]


@pytest.mark.parametrize("first", ["question", "sleep"])
@pytest.mark.parametrize("winner", ["question", "sleep"])
@pytest.mark.parametrize("cancels", [False, True])
async def test_race_of_waits_has_one_winner_however_late_the_worker_is(runs, jobs, monkeypatch, first, winner, cancels):
    async def body():
        waits = {"question": lambda: ask_user("Ship it?"), "sleep": lambda: durable_sleep(3600)}
        racing = {asyncio.ensure_future(waits[kind]()): kind for kind in sorted(waits, key=first.__ne__)}
        done, losers = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
        for loser in losers if cancels else ():
            loser.cancel()
        jobs.ran.append([racing[one] for one in done])
        await ask_user("Close it?")

    clock = time.time
    await jobs.start(body)
    await jobs.worker().run_due()
    for hours in (0 if winner == "question" else 2, 3):
        monkeypatch.setattr(time, "time", lambda hours=hours: clock() + hours * 3600)
        await answer_all(runs, "Yes.")
        monkeypatch.setattr(time, "time", lambda: clock() + 3 * 3600)
        await jobs.worker().run_due()
    assert jobs.ran == [[winner], [winner]]


async def test_job_is_started_once_although_a_label_differs(runs, jobs, caplog):
    async def body():
        await runs.start(double, {"number": 2}, labels={"release": str(jobs.attempts)})
        await ask_user("Go on?")

    await jobs.start(body)
    for _ in range(2):
        await jobs.worker().run_due()
        await answer_all(runs, "Yes.")
    assert [run.labels for run in await runs.list() if run.agent == "double"] == [{"release": "1"}]
    assert "with other labels, which it keeps" in caplog.text
