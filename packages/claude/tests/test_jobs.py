"""Waits and budgets, where the work is the CLI's own."""

import os

import claude_agent_sdk as sdk
import pytest

from flyteplugins.agents.core import Budget, BudgetExceededError, ConfigError, Runs, ask_user
from flyteplugins.agents.core._run import supervisor
from flyteplugins.agents.core.testing import Call, Reply, _jobs, _ledger
from flyteplugins.agents.core.testing._suite.base import echo, in_turns
from flyteplugins.agents.core.testing._suite.suspension import gated, start_job

pytestmark = pytest.mark.exhaustive


async def test_can_use_tool_asks_about_each_call_and_no_cli_runs_meanwhile(world):
    async def can_use_tool(name, args, context):
        allowed = await ask_user("May it run?", answer_type=bool)
        return sdk.PermissionResultAllow() if allowed else sdk.PermissionResultDeny(message="No.")

    world.script = in_turns(*([Call("Bash", {"command": f"sh -c 'echo $0 > {name}' $PPID"})] for name in "ab"))
    options = world.driver.options(tools=["Bash"], can_use_tool=can_use_tool, cwd=world.folder)
    await start_job(world, {"options": options})
    await Runs().answer((await _jobs.suspended()).id, True)
    second = await _jobs.suspended()
    with pytest.raises(ProcessLookupError):
        os.kill(int((world.folder / "a").read_text()), 0)
    await Runs().answer(second.id, False)
    await _jobs.finished()
    assert ((world.folder / "b").exists(), len(world.provider.exchanges)) == (False, 3)


async def test_call_of_the_clis_beside_a_wait_is_recorded_first(world):
    (note := world.folder / "note.txt").write_text("draft")
    world.script = in_turns([Call("refund", {"order": "7"}), Call("Grep", {"pattern": "draft"})])
    tools = [gated(world, **world.driver.side_by_side())]
    await start_job(world, world.built(tools=tools, allowed_tools=["Grep"], cwd=world.folder))
    wait = await _jobs.suspended()
    assert world.recorded("outcome") == 1
    note.unlink()
    await Runs().approve(wait.id)
    await _jobs.finished()
    assert (world.ran, "note.txt" in world.last.results[1].text) == (["refund"], True)


async def test_budget_stops_a_built_in_tools_own_request(world, monkeypatch):
    def script(conversation):
        if conversation.results or "WebSearch" not in conversation.tools:
            return Reply(text="It is sunny.")
        return Reply(calls=[Call("WebSearch", {"query": "weather"})])

    monkeypatch.setattr(supervisor, "_LONGEST_WAIT_FOR_OTHERS", 3600)
    world.script, keywords = script, {"allowed_tools": ["WebSearch"], "run_id": "r"}
    with pytest.raises(BudgetExceededError):
        await world.run(budget=Budget(turns=1), **keywords)
    await world.run(budget=Budget(turns=3), **keywords)
    assert (len(world.provider.exchanges), "sunny" in world.last.results[0].text) == (3, True)


async def test_cost_budget_prices_an_alias(world):
    env = {"ANTHROPIC_DEFAULT_SONNET_MODEL": "claude-sonnet-4-6"}  # The CLI's own choice may be too new for a price.
    with pytest.raises(BudgetExceededError):
        await world.run(model="sonnet", env=env, tools=[_ledger.lookup], run_id="r", budget=Budget(cost=0.00001))
    assert world.ran == ["lookup"]


async def test_budget_is_refused_where_turns_cannot_be_counted(world):
    world.script, keywords = echo, world.built(durable=False, extra_args={"continue": None})
    with pytest.raises(ConfigError, match=r"budget=.*--continue"):
        await world.run_with({**keywords, "budget": Budget(turns=5)})
    await start_job(world, keywords, budget=Budget(turns=5))
    await _jobs.worker().run_due()
    assert ((await Runs().get(_jobs.JOB_ID)).error, world.provider.exchanges) == ("ConfigError", [])
