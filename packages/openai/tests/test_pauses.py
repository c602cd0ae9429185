import sys

import agents
import agents.mcp
import openai
import pytest

from flyteplugins.agents.core import ConfigError, Runs
from flyteplugins.agents.core.testing import Call, Failure, _ledger
from flyteplugins.agents.core.testing._suite.base import in_turns
from flyteplugins.agents.openai import Runner, run_agent, tool

LOOKUP, REFUND = (Call(name, {"order": "7"}) for name in ("lookup", "refund"))


async def refund(order: str) -> str:
    return await _ledger.act_async("refund", order=order)


def support(world, needs_approval=True):
    tools = [agents.function_tool(_ledger.lookup), agents.function_tool(refund, needs_approval=needs_approval)]
    return world.driver.agent("support", tools=tools)


async def decide_all(run, agent, *, approves=True, saved=False, **keywords):
    """The SDK's usual loop. Returns what was asked, and the last result."""
    result, asked = await run(agent, "Hi.", **keywords), []
    while result.interruptions:
        state = result.to_state()
        if saved:
            state = await agents.RunState.from_string(agent, state.to_string())
        for item in result.interruptions[:1]:
            asked.append((item.agent.name, item.name))
            state.approve(item) if approves else state.reject(item, rejection_message="Not today.")
        result = await run(agent, state, **keywords)
    return asked, result


@pytest.mark.parametrize(
    ("approves", "saved"),
    [
        (True, True),
        (False, False),
        *(pytest.param(one, not one, marks=pytest.mark.exhaustive) for one in (True, False)),
    ],
)
async def test_pause_is_like_the_bare_sdks(like_bare, approves, saved):
    async def program(run, world):
        specialist, session = support(world), agents.SQLiteSession("chat", world.folder / "chat.db")
        triage = world.driver.agent("triage", handoffs=[agents.handoff(specialist)])
        asked, result = await decide_all(run, triage, approves=approves, saved=saved, session=session)
        assert result.last_agent is specialist
        return asked, result.to_input_list(), await session.get_items(), result.context_wrapper.usage.total_tokens

    script = in_turns([Call("transfer_to_support")], [LOOKUP, REFUND, Call("refund", {"order": "8"})])
    bare, (asked, *_) = await like_bare(program, script)
    assert (asked, bare.ran.count("refund")) == ([("support", "refund")] * 2, 2 * approves)


@pytest.mark.parametrize("saved", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
async def test_pause_within_an_agent_tool(like_bare, saved):
    async def program(run, world):
        front = world.driver.agent("front", tools=[support(world).as_tool("ask", "Ask.")])
        asked, result = await decide_all(run, front, saved=saved)
        return asked, result.to_input_list()

    outer, inner = in_turns([Call("ask", {"input": "Well?"})]), in_turns([REFUND], [REFUND])
    bare, (asked, _) = await like_bare(program, lambda it: outer(it) if "ask" in it.tools else inner(it))
    assert (asked, bare.ran) == ([("support", "refund")] * 2, ["refund"] * 2)


async def test_context_object_goes_on_through_a_pause(world):
    async def note(context: agents.RunContextWrapper[list], order: str) -> str:
        context.context["orders"].append(order)
        return "Noted."

    world.script = in_turns([Call("note", {"order": "7"})], [Call("note", {"order": "8"})])
    noting = agents.function_tool(note, needs_approval=True, is_enabled=lambda context, _: "live" in context.context)
    agent = world.driver.agent("a", tools=[noting])
    for _ in range(2):
        result = await Runner.run(agent, "Hi.", context=(context := {"orders": [], "live": object()}), run_id="r")
        state = result.to_state()
        state.approve(result.interruptions[0], always_approve=True)
        result = await Runner.run(agent, state, run_id="r")
        assert (result.interruptions, context["orders"], len(world.provider.answered)) == ([], ["7", "8"], 3)


async def test_first_decision_stands(world, caplog):
    async def resume(approves):
        state = (await Runner.run(agent, "Hi.", run_id="r")).to_state()
        (state.approve if approves else state.reject)(state.get_interruptions()[0])
        return await Runner.run(agent, state, run_id="resumed")

    world.script, agent = in_turns([REFUND]), support(world)
    await world.crash(2, resume(True))
    await resume(False)
    assert (world.ran, world.last.results[0].text) == (["refund"], "refund #1 done: 7")
    assert (await Runs().get("resumed")).status == "finished"
    assert "An earlier attempt approved the call of `refund`" in caplog.text


async def test_replay_pauses_only_where_the_run_did(world):
    async def is_flagged(*_):
        return flagged

    world.script = in_turns([REFUND])
    for first in (True, False):
        for flagged in (first, not first):  # noqa: B007 - `is_flagged` reads it
            result = await Runner.run(support(world, is_flagged), "Hi.", run_id=str(first))
            assert len(result.interruptions) == first
    assert world.ran == ["refund"]


async def test_our_requires_approval_pauses_too(world):
    world.script = in_turns([REFUND])
    agent = world.driver.agent("support", tools=[tool(refund, requires_approval=True)])
    asked, _ = await decide_all(lambda *args: Runner.run(*args, run_id="r"), agent)
    assert (asked, world.ran) == ([("support", "refund")], ["refund"])


async def test_local_mcp_server_pauses(world):
    world.script = in_turns([Call("ship", {"order": "7"})])
    with world.mcp_server() as server:
        async with agents.mcp.MCPServerStreamableHttp({"url": server.url}, require_approval="always") as connection:
            for _ in range(2):
                agent = world.driver.agent("support", mcp_servers=[connection])
                asked, _ = await decide_all(lambda *args: Runner.run(*args, run_id="r"), agent)
    assert (asked, world.ran) == ([("support", "ship")], ["ship"])


async def test_open_interruption_goes_to_the_gate_of_run_agent(world):
    world.script, agent, asked = in_turns([REFUND, Call("refund", {"order": "8"})]), support(world), []
    paused = await agents.Runner.run(agent, "Hi.")
    (state := paused.to_state()).approve(paused.interruptions[0])
    await run_agent(state, agent=agent, run_id="r", approval_callback=lambda _, args: bool(asked.append(args)))
    assert (asked, [one.args for one in world.executions]) == ([{"order": "8"}], [{"order": "7"}])


@pytest.mark.parametrize("how", ["interruption", "callback"])
async def test_hosted_mcp_approval_is_like_the_bare_sdks(like_bare, how):
    async def program(run, world):
        async def ask(request):
            return {"approve": False, "reason": await _ledger.act_async("ask", name=request.data.name)}

        config = {
            "type": "mcp",
            "server_label": "docs",
            "server_url": "https://docs.invalid",
            "require_approval": "always",
        }
        agent = world.driver.agent("a", tools=[agents.HostedMCPTool(config, ask if how == "callback" else None)])
        return (await decide_all(run, agent))[1].to_input_list()

    bare, _ = await like_bare(program, in_turns([Call("docs.search", {"query": "refunds"})]))
    assert bare.last.results[0].text == ("denied: ask #1 done: search" if how == "callback" else "approved")


async def test_hosted_mcp_approval_goes_through_the_gate(world):
    config = {"type": "mcp", "server_label": "docs", "server_url": "https://docs.invalid"}
    world.script, asked = in_turns([Call("docs.search", {"query": "refunds"})]), []

    def allow(tool, args):
        asked.append((tool.name, args))
        return True

    keywords = {"tools": [agents.HostedMCPTool(config)], "approval_callback": allow, "run_id": "r"}
    await world.crash(1, world.run(**keywords))
    await world.run(**keywords)
    assert (asked, world.last.results[0].text) == ([("search", {"query": "refunds"})], "approved")


PROGRAM = """
import asyncio, pathlib, agents
from flyteplugins.agents.core.testing import _ledger
from flyteplugins.agents.openai import Runner

async def main():
    agent = agents.Agent("a", tools=[agents.function_tool(_ledger.lookup, needs_approval=True)])
    saved = pathlib.Path("state.json")
    if saved.exists():
        state = await agents.RunState.from_string(agent, saved.read_text())
        state.approve(state.get_interruptions()[0])
        print((await Runner.run(agent, state, run_id="r")).final_output)
    else:
        saved.write_text((await Runner.run(agent, "Hi.", run_id="r")).to_state().to_string())

asyncio.run(main())
"""


@pytest.mark.exhaustive
async def test_saved_state_resumes_in_another_process_that_is_killed(world):
    world.script, world.driver = in_turns([LOOKUP]), None
    world.crash_at(2)
    ends = [await world.process(sys.executable, "-c", PROGRAM) for _ in range(3)]
    assert ([status for status, _ in ends], "All done" in ends[2][1]) == ([0, -9, 0], True)
    assert (world.ran, len(world.provider.answered)) == (["lookup"], 2)


@pytest.mark.exhaustive
async def test_pause_after_a_handoff_that_was_built_by_hand(like_bare):
    async def program(run, world):
        async def choose(context, arguments):
            return specialist

        specialist, schema = support(world), agents.handoff(support(world)).input_json_schema
        triage = world.driver.agent("triage", handoffs=[agents.Handoff("go", "Go.", schema, choose, "support")])
        asked, result = await decide_all(run, triage)
        return asked, result.last_agent is specialist, result.to_input_list()

    bare, _ = await like_bare(program, in_turns([Call("go")], [REFUND], [REFUND]))
    assert bare.ran == ["refund"] * 2


@pytest.mark.exhaustive
async def test_subclass_of_the_context_wrapper_outlasts_a_pause(world):
    class Wrapper(agents.RunContextWrapper):
        tenant = None

    world.script, agent, wrapper = in_turns([REFUND]), support(world), Wrapper({})
    wrapper.tenant = "acme"
    result = await Runner.run(agent, "Hi.", context=wrapper, run_id="r")
    (state := result.to_state()).approve(*result.interruptions)
    assert ((await Runner.run(agent, state, run_id="r")).context_wrapper.tenant, world.ran) == ("acme", ["refund"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("where", ["script", "task", "unrecorded"])
async def test_state_that_is_tried_again_does_not_repeat_its_call(world, where):
    async def program():
        agent, keywords = support(world), {"run_id": "r"} if where == "script" else {}
        result = await Runner.run(agent, "Hi.", **keywords)
        (state := result.to_state()).approve(*result.interruptions)
        world.script = lambda _: Failure(500)
        with pytest.raises(openai.InternalServerError):
            await Runner.run(agent, state, **keywords)
        world.script = script
        return (await Runner.run(agent, state, **keywords)).final_output

    world.script = script = in_turns([REFUND])
    if where == "unrecorded":
        with pytest.raises(ConfigError, match="already gone on from this RunState"):
            await program()
    else:
        assert "All done" in await (world.in_task(program) if where == "task" else program())
    assert world.ran == ["refund"]
