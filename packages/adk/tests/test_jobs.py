"""Waits in agents that run side by side, or within a tool."""

import pytest
from google.adk.agents import ParallelAgent
from google.adk.tools import AgentTool, ToolContext

from flyteplugins.agents.core import Runs
from flyteplugins.agents.core.testing import Call, Reply, _jobs, _ledger
from flyteplugins.agents.core.testing._suite.suspension import gated, start_job

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated in favor of Workflow")


def calls_its_tool(conversation):
    if conversation.results:
        return Reply(text="Done.")
    return Reply(calls=[Call(name, {"order": "7"}) for name in conversation.tools])


def side_by_side(world, payer):
    return ParallelAgent(name="both", sub_agents=[payer, world.driver.agent("finder", tools=[_ledger.lookup])])


def within_a_tool(world, payer):
    team = AgentTool(side_by_side(world, payer))

    async def delegate(order: str, tool_context: ToolContext):
        return await team.run_async(args={"request": order}, tool_context=tool_context)

    return world.driver.agent("support", tools=[delegate])


@pytest.mark.parametrize(
    ("team", "turns"), [pytest.param(side_by_side, 4, marks=pytest.mark.exhaustive), (within_a_tool, 6)]
)
async def test_job_is_suspended_once_every_branch_waits_or_has_ended(world, team, turns):
    ended = []
    payer = world.driver.agent("payer", tools=[gated(world)])
    payer.after_agent_callback = lambda callback_context: ended.append(list(world.ran))
    world.script = calls_its_tool
    await start_job(world, {"agent": team(world, payer)})
    await Runs().approve((await _jobs.suspended()).id)
    assert ended == []
    await _jobs.finished()
    assert (sorted(world.ran), len(world.provider.answered), len(ended)) == (["lookup", "refund"], turns, 1)
