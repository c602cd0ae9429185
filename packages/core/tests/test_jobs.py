"""Jobs: starting them, and a worker that recovers, retries, drains and cancels them."""

import asyncio
import datetime
import functools
import sys
import threading
import uuid
from pathlib import Path

import flyte
import pydantic
import pytest

from flyteplugins.agents.core import (
    Budget,
    ConfigError,
    NotFoundError,
    RunCancelledError,
    RunConflictError,
    RunFailedError,
    Runs,
    Worker,
    ask_user,
    durable_step,
    tool,
)
from flyteplugins.agents.core._worker import endings


class Order(pydantic.BaseModel):
    number: int
    placed: datetime.date
    reference: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


async def typed(order: Order, note: str = "", token: pydantic.SecretStr | None = None) -> dict:
    return {"year": order.placed.year, "reference": order.reference, "note": note}


def blocking(number: int) -> int:
    return number + 1


@flyte.TaskEnvironment("jobs").task
async def as_task(number: int) -> int:
    return number * 2


ORDER = {"number": 42, "placed": "2030-01-02"}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(endings, "_FIRST_PAUSE_SECONDS", 0.01)


async def test_job_is_queued_without_a_worker_and_gets_typed_inputs(runs, command):
    started = await runs.start(typed, {"order": ORDER}, run_id="a", labels={"customer": "c7"})
    assert (started.status, started.agent, started.sdk, started.labels) == (
        "queued",
        "typed",
        "job",
        {"customer": "c7"},
    )
    assert [run.id for run in await runs.list(status="queued", labels={"customer": "c7"})] == ["a"]
    async with Worker([blocking]):
        with pytest.raises(TimeoutError):
            await runs.result("a", timeout=0.3)
    assert "until a worker that has the job" in (await command("show", "a")).output
    async with Worker([typed]):
        assert (await runs.result("a"))["year"] == 2030
    assert (await runs.get("a")).status == "finished"


async def test_sync_function_and_task_are_jobs(runs):
    async with Worker([blocking, as_task]):
        started = [await runs.start(job, {"number": 4}) for job in (blocking, as_task)]
        assert [await runs.result(run.id) for run in started] == [5, 8]


async def test_same_request_gives_the_same_run_and_another_is_refused(runs, desk):
    start = functools.partial(runs.start, run_id="a", labels={"k": "v"})
    await asyncio.gather(*(start(typed, {"order": ORDER}) for _ in range(4)))
    async with Worker([typed]):
        output = await runs.result("a")
    assert (await start(typed, {"order": Order(**ORDER)})).output == output
    with pytest.raises(RunConflictError, match="other inputs"):
        await start(typed, {"order": ORDER, "note": "x"})
    with pytest.raises(RunConflictError, match="other labels"):
        await start(typed, {"order": ORDER}, labels={})
    with pytest.raises(RunConflictError, match="belongs to the job"):
        await start(blocking, {"number": 1})
    await desk().run.aio("Hi.", run_id="b")
    with pytest.raises(RunConflictError, match="not a job"):
        await start(blocking, {"number": 1}, run_id="b")
    with pytest.raises(ConfigError, match="is a job's"):
        await desk().run.aio("Hi.", run_id="a")


def nested():
    async def inner(): ...

    return inner


@pytest.mark.parametrize(
    ("job", "inputs", "keywords", "message"),
    [
        (lambda: 1, {}, {}, "top level"),
        (nested(), {}, {}, "top level"),
        (functools.partial(blocking, 1), {}, {}, "top level"),
        (blocking, {}, {}, "missing a required argument: 'number'"),
        (blocking, {"number": 1, "other": 2}, {}, "unexpected keyword argument 'other'"),
        (blocking, {"number": "many"}, {}, "`number`: Input should be a valid integer"),
        (blocking, [1], {}, "are a dict"),
        (typed, {"order": {"number": 1}}, {}, "`order.placed`"),
        (typed, {"order": ORDER, "token": "sk-1"}, {}, "`token`"),
        (typed, {"order": ORDER, "note": "x" * 2**24}, {}, "the limit is"),
        (blocking, {"number": 1}, {"labels": {"k": 1}}, "labels="),
        (blocking, {"number": 1}, {"labels": {"k": "v" * 1025}}, "up to 1,024"),
        (blocking, {"number": 1}, {"budget": 2}, "takes a Budget"),
        (blocking, {"number": 1}, {"run_id": ""}, "run_id="),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_request_is_refused_and_nothing_is_stored(runs, job, inputs, keywords, message):
    with pytest.raises(ConfigError, match=message):
        await runs.start(job, inputs, **keywords)
    assert not await asyncio.to_thread(Path(runs.location).exists)


async def test_two_workers_run_each_job_once(runs, jobs):
    async def body():
        jobs.ran.append(1)
        await asyncio.sleep(0.01)

    ids = [await jobs.start(body) for _ in range(12)]
    async with jobs.worker(concurrency=3), jobs.worker(concurrency=3):
        for run_id in ids:
            await runs.result(run_id)
    assert len(jobs.ran) == 12


async def test_providers_fault_is_retried_and_repeats_nothing(runs, jobs, desk):
    agent, faults = desk(jobs.tool("lookup")), [False, True, True, False]
    answer = agent.call_llm

    async def flaky(*request):
        if faults.pop(0):
            raise ConnectionError("The provider is down.")
        return await answer(*request)

    agent.call_llm = flaky
    async with jobs.worker(max_attempts=2):
        assert "lookup" in await runs.result(await jobs.start(lambda: jobs.ask(agent)))
    assert (jobs.ran, desk.asked, faults) == (["lookup"], 2, [])


async def test_job_fails_after_attempts_without_a_step_and_can_be_retried(runs, jobs, desk, command):
    agent, tries = desk(), []
    answer = agent.call_llm

    async def down(*_):
        tries.append(1)
        raise ConnectionError("Bad key sk-123.")

    agent.call_llm = down
    async with jobs.worker(max_attempts=3):
        run_id = await jobs.start(lambda: jobs.ask(agent))
        with pytest.raises(RunFailedError, match=r"ConnectionError\. To go on: flyte agents retry"):
            await runs.result(run_id)
        assert (len(tries), (await runs.get(run_id)).status) == (3, "failed")
        assert b"sk-123" not in await runs.export(run_id)
        agent.call_llm = answer
        assert (await command("retry", run_id)).exit_code == 0
        assert await runs.result(run_id)
    with pytest.raises(ConfigError, match="is finished"):
        await runs.retry(run_id)


@pytest.mark.parametrize(
    ("ending", "message"),
    [(lambda: 1 / 0, "division by zero"), (lambda: sys.exit(3), "sys.exit"), (object, "cannot be stored")],
)
async def test_any_other_error_fails_the_job_at_once(runs, jobs, ending, message):
    async def body():
        jobs.ran.append(1)
        return ending()

    async with jobs.worker():
        with pytest.raises(RunFailedError, match=message):
            await runs.result(await jobs.start(body))
    assert jobs.ran == [1]


async def test_failing_job_lets_the_step_beside_it_finish(runs, jobs, desk):
    charge = jobs.slow_tool("charge", retry_safe=False)

    async def fail():
        await charge.started.wait()
        asyncio.get_running_loop().call_later(0.05, charge.may_end.set)
        if jobs.attempts == 1:
            raise ValueError("A bug.")

    async with jobs.worker():
        run_id = await jobs.start(lambda: asyncio.gather(jobs.ask(desk(charge.tool)), fail()))
        with pytest.raises(RunFailedError):
            await runs.result(run_id)
        assert (await runs.waits(), desk.asked) == ([], 1)
        await runs.retry(run_id)
        await runs.result(run_id)
    assert jobs.ran == ["charge"]


@pytest.mark.parametrize("is_sync", [False, True], ids=["async job", "sync job"])
async def test_drain_finishes_the_running_step_and_starts_no_other(runs, jobs, desk, is_sync):
    charge = jobs.slow_tool("charge", retry_safe=False)
    agent = desk(charge.tool, jobs.tool("notify"))
    async with jobs.worker():
        run_id = await jobs.start(lambda: jobs.ask(agent), is_sync=is_sync)
        await charge.started.wait()
        asyncio.get_running_loop().call_later(0.2, charge.may_end.set)
    run = await runs.get(run_id)
    assert (jobs.ran, desk.asked, run.status, run.waits) == (["charge"], 1, "queued", [])
    async with jobs.worker(max_attempts=1):
        await runs.result(run_id)
    assert (jobs.ran, desk.asked) == (["charge", "notify"], 3)


async def test_drain_lets_an_unsafe_tool_finish_its_own_steps(runs, jobs, desk):
    started, may_go_on = asyncio.Event(), asyncio.Event()

    async def ship(text: str) -> str:
        started.set()
        await may_go_on.wait()
        jobs.ran.append(await desk(name="writer").run.aio("Write a label.") and "ship")
        return "shipped"

    async with jobs.worker():
        run_id = await jobs.start(lambda: jobs.ask(desk(tool(ship, retry_safe=False))))
        await started.wait()
        asyncio.get_running_loop().call_later(0.05, may_go_on.set)
    assert (jobs.ran, (await runs.get(run_id)).waits) == (["ship"], [])


async def test_unknown_outcome_is_a_wait_and_resolving_it_wakes_the_job(runs, jobs, desk):
    charge = jobs.slow_tool("charge", retry_safe=False)

    async def body():
        try:
            return await jobs.ask(desk(charge.tool))
        except Exception:  # noqa: BLE001
            return "caught"

    async with jobs.worker(drain=0):
        run_id = await jobs.start(body)
        await charge.started.wait()
    async with jobs.worker(suspend_after=60):
        [wait] = await jobs.suspended(run_id)
        assert (wait.kind, wait.run_id) == ("outcome", run_id)
        await runs.resolve(wait.id, result="Charged by hand.")
        assert "Charged by hand." in await runs.result(run_id)
    assert jobs.ran == []


async def test_timestamp_in_a_prompt_stops_the_job(runs, jobs, desk, monkeypatch):
    monkeypatch.setattr("flyteplugins.agents.core._run.notices.OTHER_BRANCH_SECONDS", 0.05)
    agent = desk(jobs.tool("lookup"), jobs.tool("refund", requires_approval=True))
    async with jobs.worker():
        run_id = await jobs.start(lambda: jobs.ask(agent, f"It is {jobs.attempts} o'clock."))
        await runs.approve((await jobs.suspended(run_id))[0].id)
        with pytest.raises(RunFailedError, match=r"DriftError.*a timestamp"):
            await runs.result(run_id)
    assert jobs.ran == ["lookup"]


@pytest.mark.parametrize(
    ("is_gated", "change", "options"),
    [(True, "name", {}), (False, "name", {"on_drift": "raise"}), (False, "prompt", {"on_drift": "raise"})],
)
async def test_deploy_that_would_pay_again_stops_the_job(runs, jobs, desk, monkeypatch, is_gated, change, options):
    async def body():
        new = {change: f"Version {jobs.attempts}"}
        await jobs.ask(agent, **new, **options)
        await ask_user("Close it?")

    monkeypatch.setattr("flyteplugins.agents.core._run.notices.OTHER_BRANCH_SECONDS", 0.05)
    agent = desk(jobs.tool("pay"), jobs.tool("refund", requires_approval=is_gated))
    async with jobs.worker():
        [wait] = await jobs.suspended(run_id := await jobs.start(body))
        await (runs.approve(wait.id) if is_gated else runs.answer(wait.id, "Yes."))
        with pytest.raises(RunFailedError, match=r"DriftError.*its name or its input differs"):
            await runs.result(run_id)
    assert jobs.ran.count("pay") == 1


async def test_new_run_may_come_before_an_unfinished_one_in_another_branch(runs, jobs, desk):
    gated = desk(jobs.tool("refund", requires_approval=True))

    async def late():
        await asyncio.sleep(0.1 if jobs.attempts > 1 else 0)
        return await jobs.ask(gated, "Old.")

    async with jobs.worker():
        run_id = await jobs.start(
            lambda: asyncio.gather(late(), *[jobs.ask(desk(), "New.") for _ in range(jobs.attempts - 1)])
        )
        await runs.approve((await jobs.suspended(run_id))[0].id)
        assert len(await runs.result(run_id)) == 2


async def test_cancel_stops_a_live_job_and_all_within_it(runs, jobs, desk):
    charge = jobs.slow_tool("charge")
    async with jobs.worker():
        run_id = await jobs.start(lambda: asyncio.gather(jobs.ask(desk(charge.tool)), ask_user("Why?")))
        await charge.started.wait()
        [wait] = await jobs.waits()
        assert (await runs.cancel(run_id, reason="A duplicate.", by="support")).status == "cancelled"
        with pytest.raises(RunCancelledError, match=r"by support \(A duplicate.\)"):
            await runs.result(run_id)
    assert (charge.cancelled, await runs.waits()) == ([1], [])
    assert [run.status for run in await runs.list(nested=True)] == ["cancelled"] * 3
    with pytest.raises(NotFoundError):
        await runs.answer(wait.id, "Because.")
    with pytest.raises(RunCancelledError):
        await runs.retry(run_id)


async def test_cancelled_job_never_starts_and_a_finished_one_stays_finished(runs, jobs, command):
    async def body():
        jobs.ran.append(1)

    cancelled, finished = await jobs.start(body), await jobs.start(body)
    assert (await command("cancel", cancelled)).exit_code == 0
    await jobs.worker().run_due()
    assert (jobs.ran, (await runs.cancel(finished)).status) == ([1], "finished")
    assert [run.id for run in await runs.list(status="cancelled")] == [cancelled]
    assert "cancelled" in (await command("show", cancelled)).output
    assert "cancelled" in await runs.report(cancelled)


@pytest.mark.parametrize("is_sync", [False, True], ids=["async tool", "sync tool"])
async def test_cancel_ends_a_run_that_is_no_job_for_good(runs, desk, is_sync, tmp_path):
    started, may_end = threading.Event(), threading.Event()

    def blocks(text: str) -> None:
        started.set()
        may_end.wait(60)

    async def waits(text: str) -> None:
        started.set()
        await asyncio.Event().wait()

    agent = desk(blocks if is_sync else waits)
    running = asyncio.ensure_future(agent.run.aio("Go.", run_id="r"))
    await asyncio.to_thread(started.wait, 60)
    await runs.cancel("r")
    for attempt in (running, agent.run.aio("Go.", run_id="r", on_drift="rerun")):
        with pytest.raises(RunCancelledError):
            await attempt
        may_end.set()
    assert (desk.asked, (await runs.get("r")).status) == (1, "cancelled")
    assert (await Runs(tmp_path / "other").import_(await runs.export("r"))).status == "cancelled"


@pytest.mark.parametrize("suspend_after", [0, 60], ids=["suspended", "live"])
@pytest.mark.parametrize("lead", [0, 0.002, 0.01])
async def test_cancel_against_approve_never_starts_a_tool_afterwards(runs, jobs, desk, suspend_after, lead):
    agent = desk(jobs.tool("refund", requires_approval=True), jobs.slow_tool("notify").tool)
    async with jobs.worker(suspend_after=suspend_after):
        run_id = await jobs.start(lambda: jobs.ask(agent))
        [wait] = await (jobs.waits() if suspend_after else jobs.suspended(run_id))
        approving = asyncio.ensure_future(runs.approve(wait.id))
        await asyncio.sleep(lead)
        await runs.cancel(run_id)
        then = [*jobs.ran], desk.asked
        [outcome] = await asyncio.gather(approving, return_exceptions=True)
    await jobs.worker().run_due()
    assert (jobs.ran, desk.asked) == then
    assert jobs.ran == [] if isinstance(outcome, NotFoundError) else outcome.id == wait.id
    assert ((await runs.get(run_id)).status, await runs.waits()) == ("cancelled", [])


async def test_nested_runs_inherit_labels_and_cannot_change_them(runs, jobs, desk):
    async def body():
        await durable_step("k", lambda: asyncio.sleep(0))
        await jobs.ask(desk(), labels={"team": "billing"})
        await jobs.ask(desk(), "Again.", labels={"customer": "c8"})

    async with jobs.worker():
        with pytest.raises(RunFailedError, match="cannot change its outer run's label 'customer'"):
            await runs.result(await jobs.start(body, labels={"customer": "c7"}))
    found = await runs.list(labels={"customer": "c7"}, nested=True)
    assert {run.agent: run.labels.get("team") for run in found} == {
        "job": None,
        "durable_step": None,
        "desk": "billing",
    }


async def test_job_moves_with_an_export_and_leaves_nothing_when_deleted(runs, jobs, tmp_path, monkeypatch):
    run_id = await jobs.start(lambda: ask_user("Which?"), budget=Budget(turns=3))
    await jobs.worker().run_due()
    other = Runs(tmp_path / "other")
    assert (await other.import_(await runs.export(run_id))).status == "waiting"
    await runs.delete(run_id)
    assert (await runs.list(nested=True), await runs.waits(), await runs._store.records.names("queue")) == ([], [], [])
    monkeypatch.setenv("FLYTE_AGENTS_STORE", str(tmp_path / "other"))
    await other.answer((await other.waits())[0].id, "This.")
    await jobs.worker().run_due()
    assert await other.result(run_id, timeout=0) == "This."
