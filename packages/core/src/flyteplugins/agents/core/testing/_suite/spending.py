"""What a run uses, what that costs, and the limits on it."""

import dataclasses

import pytest

from ... import Budget, BudgetExceededError, Runs
from .. import _jobs, _ledger
from .._world import World, calling
from .base import Scenarios
from .delegation import delegating, team
from .suspension import start_job


class Spending(Scenarios):
    """Usage and budgets"""

    @pytest.mark.parametrize("whose", ["run", "job"])
    async def test_budget_stops_a_sub_agent(self, world: World, whose: str) -> None:
        """A budget that runs out in a sub-agent raises to the caller, and the run goes on under a larger one"""
        world.script = delegating(self.driver.ask_specialist("Refund it."))
        keywords = team(world, self.driver.with_sub_agent)
        if whose == "job":
            await start_job(world, keywords, budget=Budget(turns=3))
            await _jobs.worker().run_due()
        with pytest.raises(BudgetExceededError, match="3 of 3 turns"):
            await (
                Runs().result(_jobs.JOB_ID)
                if whose == "job"
                else world.run_with(keywords | {"budget": Budget(turns=3)})
            )
        assert (world.ran, len(world.provider.exchanges)) == (["lookup", "refund"], 3)
        if whose == "job":
            await Runs().retry(_jobs.JOB_ID, budget=Budget(turns=5))
            await _jobs.finished()
        else:
            await world.run_with(keywords | {"budget": Budget(turns=5)})
        assert (world.ran, len(world.provider.exchanges)) == (["lookup", "refund"], 5)
        assert "Settled" in world.last.results[-1].text

    async def test_cost_budget_knows_the_models_price(self, world: World) -> None:
        """A limit on cost finds the price of the model, by the name that the SDK gives it"""
        with pytest.raises(BudgetExceededError):
            await world.run(run_id="order-7", budget=Budget(cost=0.00001))
        assert (world.ran, len(world.provider.exchanges)) == (["lookup"], 1)
        assert 0.00001 < ((await Runs().get("order-7")).cost or 0) < 0.01

    @pytest.mark.parametrize("how", ["run", "job"])
    async def test_usage_has_cache_and_reasoning_tokens(self, world: World, how: str) -> None:
        """Usage has the cache reads, cache writes and reasoning tokens that the provider reports, in a job too"""
        script = calling("lookup")
        parts = {"cached_tokens": 20, "cache_write_tokens": 30, "reasoning_tokens": 4}
        world.script = lambda conversation: dataclasses.replace(script(conversation), **parts)  # type: ignore[arg-type]
        keywords = world.built(tools=[_ledger.lookup], run_id="order-7")
        if how == "job":
            await start_job(world, keywords)
            await _jobs.finished()
        usage = (await world.run_with(keywords)).usage
        if world.last.wire in ("gemini", "chat"):  # Neither has a count of cache writes.
            parts["cache_write_tokens"] = 0
        assert {name: getattr(usage, name) / 2 for name in parts} == parts
        assert (usage.input_tokens, usage.output_tokens, len(world.provider.exchanges)) == (200, 20, 2)
