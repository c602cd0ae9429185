"""Budgets hold across attempts, nested runs and the runs that share a key."""

import asyncio

import flyte
import pytest

from flyteplugins.agents.core import Budget, BudgetExceededError, ConfigError, fan_out, step

env = flyte.TaskEnvironment("budgets")


@pytest.fixture
def long(desk, jobs):
    """An agent that needs five turns, of 1,100 tokens and $0.0028 each."""
    return desk(*(jobs.tool(name) for name in "abcd"))


@pytest.mark.parametrize("budget", [Budget(turns=2), Budget(tokens=2000), Budget(cost=0.005)], ids=str)
async def test_budget_counts_all_attempts_and_a_larger_one_goes_on(jobs, desk, long, budget):
    for _ in range(3):
        with pytest.raises(BudgetExceededError, match="larger budget"):
            await jobs.ask(long, run_id="r", budget=budget)
    assert (desk.asked, jobs.ran) == (2, ["a", "b"])
    await jobs.ask(long, run_id="r", budget=Budget(turns=5))
    await jobs.ask(long, run_id="r", budget=Budget(turns=0))  # A replay is free.
    assert (desk.asked, jobs.ran) == (5, ["a", "b", "c", "d"])


@pytest.mark.parametrize("how", ["function", "task", "unstored"])
async def test_nested_run_cannot_loosen_it_and_a_tool_cannot_hide_it(jobs, desk, long, in_task, how):
    async def delegate(text: str) -> str:
        return await jobs.ask(long, budget=Budget(turns=100), durable=how != "unstored")

    outer = desk(env.task(delegate) if how == "task" else delegate, name="outer")
    for _ in range(2):
        with pytest.raises(Exception, match="3 of 3 turns"):
            await in_task(lambda: jobs.ask(outer, budget=Budget(turns=3)))
    assert desk.asked == 3


async def test_runs_side_by_side_keep_to_it_and_lose_no_work(jobs, desk):
    answer, agent = desk().call_llm, desk()

    async def slowly(*request):
        await asyncio.sleep(0.05)
        return await answer(*request)

    agent.call_llm = slowly
    each = step(agent, "Do {element_id}.")
    for on_error in ("raise", "collect"):
        with pytest.raises(BudgetExceededError):
            await fan_out(each, range(8), run_id="r", budget=Budget(turns=3), on_error=on_error)
    assert desk.asked == 3
    assert len(await fan_out(each, range(8), run_id="r", budget=Budget(turns=8))) == desk.asked == 8


async def test_job_fails_on_its_budget_and_is_retried_with_more(runs, jobs, desk, long, command):
    async with jobs.worker():
        run_id = await jobs.start(
            lambda: asyncio.gather(jobs.ask(long), jobs.ask(long, "B")), budget=Budget(1, turns=3)
        )
        with pytest.raises(BudgetExceededError):
            await runs.result(run_id)
        assert ((await runs.get(run_id)).usage.requests, desk.asked) == (3, 3)
        await command("retry", run_id, "--turns", 10)
        await runs.result(run_id)
    assert (desk.asked, (await runs.get(run_id)).budget) == (10, Budget(cost=1, turns=10))


@pytest.mark.parametrize("store", ["sqlite", "folder"])
async def test_key_shares_one_total_that_outlasts_its_runs(runs, jobs, desk, store, tmp_path, monkeypatch):
    if store == "folder":
        monkeypatch.setenv("FLYTE_AGENTS_STORE", str(tmp_path / "store"))
    budget = Budget(turns=6, key="acme")
    await asyncio.gather(*(jobs.ask(desk(), run_id=f"r{number}", budget=budget) for number in range(5)))
    await jobs.ask(desk(), run_id="r0", budget=budget)
    await type(runs)().delete("r1")
    await jobs.ask(desk(), durable=False, budget=budget)
    with pytest.raises(BudgetExceededError, match="'acme': 6 of 6 turns"):
        await jobs.ask(desk(), run_id="late", budget=budget)
    await jobs.ask(desk(), run_id="other", budget=Budget(turns=1, key="globex"))
    assert desk.asked == 7


async def test_cost_limit_needs_a_price(jobs, desk):
    with pytest.raises(ConfigError, match="'home-made' has no known price"):
        await jobs.ask(desk(model="home-made"), run_id="r", budget=Budget(cost=1))
    assert desk.asked == 0


async def test_token_limit_needs_reported_usage(jobs, desk, long):
    answer = long.call_llm

    async def without_usage(*request):
        said = await answer(*request)
        said.raw = None
        return said

    long.call_llm = without_usage
    with pytest.raises(ConfigError, match="reports no usage"):
        await jobs.ask(long, run_id="r", budget=Budget(tokens=10**6))
    assert desk.asked == 1
    with pytest.raises(ConfigError, match="reports no usage"):
        await jobs.ask(long, run_id="r", budget=Budget(tokens=10**6))
    assert desk.asked == 2
    long.call_llm = answer
    await jobs.ask(long, run_id="r", budget=Budget(tokens=10**6))
    assert desk.asked == 5


@pytest.mark.parametrize(
    "limits", [{"cost": -1}, {"cost": float("nan")}, {"cost": "2"}, {"tokens": 1.5}, {"turns": True}, {"key": ""}]
)
def test_bad_budget_is_refused(limits):
    with pytest.raises(ConfigError):
        Budget(**limits)
