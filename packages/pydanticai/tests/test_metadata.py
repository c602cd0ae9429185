"""What a tool changes in `ctx.metadata` is there after a replay."""

import pytest
from pydantic_ai import Agent, RunContext

from flyteplugins.agents.core import UnstorableResultError
from flyteplugins.agents.core.testing import Call, _ledger
from flyteplugins.agents.pydanticai import FlyteDurability, run_agent_result

MODEL = "openai:gpt-5"

pytestmark = pytest.mark.exhaustive


async def add(ctx: RunContext, item: str) -> str:
    await _ledger.act_async("add", item=item)
    ctx.metadata["cart"].append(item)
    ctx.metadata["count"] = ctx.metadata.get("count", 0) + 1
    return repr(sorted(ctx.metadata["cart"]))


def adding(*items):
    return [Call("add", {"item": item}) for item in items]


# Each gives the keywords for the agent and for the run, from the run's `deps`.
SOURCES = {
    "agent": lambda deps: ({"metadata": {"cart": []}}, {}),
    "run": lambda deps: ({}, {"metadata": {"cart": []}}),
    "both": lambda deps: ({"metadata": {"cart": []}}, {"metadata": {"shop": "north"}}),
    "function": lambda deps: ({"metadata": lambda ctx: {"cart": []}}, {}),
    "deps": lambda deps: ({}, {"metadata": deps}),
    "part of deps": lambda deps: ({"metadata": lambda ctx: {"cart": ctx.deps["cart"]}}, {}),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("parallel", [False, True])
async def test_resumed_and_replayed_runs_have_the_metadata_of_the_bare_one(world, turns, source, parallel):
    async def shop(*capabilities):
        for_agent, for_run = SOURCES[source](deps := {"cart": []})
        agent = Agent(MODEL, tools=[add], capabilities=capabilities, **for_agent)
        result = await agent.run("Shop.", deps=deps, **for_run)
        return result.metadata, deps, result.all_messages()[-2].parts[0].content

    turns(*([adding("tea", "tea")] if parallel else adding("tea", "tea")), adding("jam"))
    bare, steps = await shop(), world.steps
    assert bare[2] == "['jam', 'tea', 'tea']"
    await world.crash(2 * steps - 2, shop(FlyteDurability(run_id="r")))
    for _ in range(2):
        assert (await shop(FlyteDurability(run_id="r")), world.steps) == (bare, 2 * steps)


async def test_metadata_may_differ_between_attempts(world, turns):
    turns(adding("tea"))
    for host in ("a", "b"):
        metadata = {"cart": [], "host": host}
        result = await run_agent_result(
            "Shop.", model=MODEL, tools=[add], metadata=metadata, run_id="r", on_drift="raise"
        )
        assert (result.native.metadata, world.ran) == ({"cart": ["tea"], "count": 1, "host": host}, ["add"])


async def test_change_that_cannot_be_stored_stops_a_resume(world, turns, caplog):
    def load(ctx: RunContext) -> str:
        ctx.metadata["rows"] = iter([1, 2])
        return _ledger.act("load")

    turns("load")
    agent = Agent(MODEL, tools=[load], capabilities=[FlyteDurability(run_id="r")])
    await agent.run("Load.", metadata={"shop": "north"})
    assert "`load` changed `metadata" in caplog.text
    with pytest.raises(UnstorableResultError, match="`load` changed `metadata"):
        await agent.run("Load.", metadata={"shop": "north"})


async def test_list_that_is_in_deps_too_is_changed_once(world, turns):
    def take(ctx: RunContext) -> str:
        ctx.metadata["taken"] = ctx.deps["cart"].pop(0)
        return _ledger.act("take")

    turns("take", "take")
    agent = Agent(MODEL, tools=[take], capabilities=[FlyteDurability(run_id="r")])
    for _ in range(2):
        deps = {"cart": ["tea", "jam", "egg"]}
        result = await agent.run("Take two.", deps=deps, metadata={"cart": deps["cart"]})
        assert (deps, result.metadata) == ({"cart": ["egg"]}, {"cart": ["egg"], "taken": "jam"})
    assert world.ran == ["take", "take"]
