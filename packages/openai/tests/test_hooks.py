"""What guardrails and callbacks decide, and tools that come and go."""

import asyncio

import agents
import agents.mcp
import mcp
import pytest
from agents import ToolGuardrailFunctionOutput as Verdict

from flyteplugins.agents.core import DriftError
from flyteplugins.agents.core.testing import Call, Reply, _ledger
from flyteplugins.agents.core.testing._suite import decisions
from flyteplugins.agents.core.testing._suite.decisions import DECIDED
from flyteplugins.agents.core.testing._world import calling


def support(world, lookup=None, **options):
    tools = [agents.function_tool(_ledger.lookup, **(lookup or {})), agents.function_tool(_ledger.reserve)]
    return {"agent": world.driver.agent("support", tools=tools, **options)}


def verdict(rejects):
    return lambda _: Verdict.reject_content(DECIDED) if rejects else Verdict.allow()


def blocking(rejects):
    return {"tool_input_guardrails": [agents.ToolInputGuardrail(verdict(one)) for one in (rejects, False)]}


HOOKS = {
    "tool input guardrail": (lambda on: {"lookup": blocking(on)}, ["reserve"]),
    "removed guardrail": (lambda on: {"lookup": blocking(True) if on else None}, ["reserve"]),
    "tool output guardrail": (
        lambda on: {"lookup": {"tool_output_guardrails": [agents.ToolOutputGuardrail(verdict(on))]}},
        ["lookup", "reserve"],
    ),
    "tool_use_behavior": (
        lambda on: {"tool_use_behavior": lambda *_: agents.ToolsToFinalOutputResult(on, DECIDED)},
        ["lookup"],
    ),
}


@pytest.mark.parametrize("hook", HOOKS)
async def test_decision_stands_in_a_replay(world, hook):
    options, ran = HOOKS[hook]
    await decisions.check_decision_stands(world, lambda on: support(world, **options(on)), ran)


async def test_guardrail_may_still_block_an_unfinished_call(world):
    await decisions.check_unfinished_call_can_be_blocked(world, lambda on: support(world, blocking(on)))


async def test_rerun_takes_the_new_decision(world):
    world.script = calling("lookup")
    await world.run_with({**support(world, blocking(True)), "run_id": "r"})
    for on_drift in ("rerun", "raise"):
        await world.run_with({**support(world, blocking(False)), "run_id": "r", "on_drift": on_drift})
        assert (world.ran, len(world.provider.answered)) == (["lookup"], 3)


@pytest.mark.parametrize("how", ["switched off", "removed", "blocked"])
async def test_finished_call_replays_without_its_tool(world, how):
    def build(offered):
        keywords = support(world, {"is_enabled": lambda *_: offered, **blocking(how == "blocked")})
        if how != "switched off" and not offered:
            del keywords["agent"].tools[0]
        return keywords

    await decisions.check_tool_that_is_gone(world, build, ran=how != "blocked")


async def test_tool_that_switched_itself_off_and_was_interrupted_says_how_to_go_on(world):
    ran, used = [], asyncio.Event()

    async def redeem() -> str:
        ran.append("redeem")
        used.set()
        return "redeemed" if len(ran) > 1 else await asyncio.Future()

    def run(is_enabled=lambda *_: not used.is_set()):
        agent = world.driver.agent("a", tools=[agents.function_tool(redeem, is_enabled=is_enabled)])
        return world.run_with({"agent": agent, "run_id": "r"})

    world.script = lambda c: Reply(text=c.results[0].text) if c.results else Reply(calls=[Call("redeem", {})])
    first = asyncio.ensure_future(run())
    await used.wait()
    first.cancel()
    await asyncio.wait([first])
    with pytest.raises(DriftError, match=r"`redeem`.* has switched off.*keep it switched on until"):
        await run()
    assert ((await run(is_enabled=True)).output, len(ran), len(world.provider.answered)) == ("redeemed", 2, 2)


async def test_call_to_a_tool_that_was_not_offered_yet_never_runs(world):
    config = {"run_config": agents.RunConfig(tool_not_found_behavior="return_error_to_model")}
    await decisions.check_unknown_tool_stays_unknown(world, lambda on: support(world, {"is_enabled": on}) | config)


async def test_handoff_that_is_switched_off_replays(world):
    def keywords(enabled):
        handoff = agents.handoff(specialist, is_enabled=lambda *_: enabled)
        return {"agent": world.driver.agent("triage", handoffs=[handoff]), "run_id": "r"}

    specialist = support(world)["agent"]
    turns = [[Call("transfer_to_support")], [Call("lookup", {"order": "7"})]]
    world.script = lambda c: Reply(calls=turns[c.turn - 1]) if c.turn <= 2 else Reply(text="Done.")
    await world.crash(3, world.run_with(keywords(True)))
    with pytest.raises(DriftError, match="transfer_to_support"):
        await world.run_with({"agent": world.driver.agent("triage"), "run_id": "r"})
    result = await world.run_with(keywords(False))
    assert (world.ran, len(world.provider.answered)) == (["lookup"], 3)
    assert result.native.last_agent is specialist


async def test_parallel_guardrail_passes_before_a_replayed_turns_tool_starts(world):
    frozen, starting = False, asyncio.Event()

    class Watch(agents.RunHooks):
        async def on_tool_start(self, *_):
            starting.set()

    @agents.input_guardrail
    async def not_frozen(*_):
        if frozen:
            await starting.wait()
            await asyncio.to_thread(lambda: None)
            await asyncio.sleep(0.2)  # Long enough for a tool that did not wait to act. It cannot fail the test.
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=frozen)

    keywords = {**support(world, input_guardrails=[not_frozen]), "run_id": "r"}
    await world.crash(1, world.run_with(keywords))
    frozen = True
    with pytest.raises(agents.InputGuardrailTripwireTriggered):
        await world.run_with({**keywords, "hooks": Watch()})
    assert (world.ran, world.recorded("start")) == ([], 1)


async def test_hooks_get_the_users_own_agent_and_may_change_it(world):
    class Hooks(agents.RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            seen.append((agent is mine, tool in mine.tools))
            agent.instructions = "Be brief."

    seen, mine = [], support(world)["agent"]
    world.script = calling("lookup")
    result = await world.run_with({"agent": mine, "hooks": Hooks(), "run_id": "r"})
    assert (seen, world.last.instructions) == ([(True, True)], "Be brief.")
    assert all(item.agent is mine for item in result.native.new_items)


async def test_error_handlers_answer_stands(world):
    for answer in (DECIDED, "Something else.", None):
        handlers = {"max_turns": lambda _, answer=answer: answer}
        result = await world.run_with({**support(world), "max_turns": 1, "error_handlers": handlers, "run_id": "r"})
        assert (result.output, world.ran) == (DECIDED, ["lookup"])


async def test_mcp_tools_are_listed_before_each_turn(world):
    class Warehouse(agents.mcp.MCPServer):
        name = "warehouse"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_):
            return [mcp.types.Tool(name="track" if world.ran else "ship", input_schema={"type": "object"})]

        async def call_tool(self, tool_name, *_, **__):
            return mcp.types.CallToolResult(content=[{"type": "text", "text": await _ledger.act_async(tool_name)}])

    world.script = calling("ship", "track")
    keywords = {"agent": world.driver.agent("a", mcp_servers=[Warehouse()]), "run_id": "r"}
    await world.crash(3, world.run_with(keywords))
    await world.run_with(keywords)
    assert (world.ran, len(world.provider.answered)) == (["ship", "track"], 3)


def tripping_once():
    """A guardrail that trips on the first answer of the model, however often that is replayed."""
    first = []

    def check(data):
        first.append(data.context.tool_call_id)
        return Verdict.raise_exception() if first[0] == first[-1] else Verdict.allow()

    return check


async def test_call_that_tripped_an_input_guardrail_is_asked_for_again(world):
    world.script = calling("lookup")
    keywords = support(world, {"tool_input_guardrails": [agents.ToolInputGuardrail(tripping_once())]}) | {"run_id": "r"}
    with pytest.raises(agents.ToolInputGuardrailTripwireTriggered):
        await world.run_with(keywords)
    await world.run_with(keywords)
    assert (world.ran, len(world.provider.answered)) == (["lookup"], 3)


async def test_call_that_tripped_an_output_guardrail_is_not_repeated_and_the_error_names_the_way_on(world):
    world.script = calling("lookup")
    keywords = support(world, {"tool_output_guardrails": [agents.ToolOutputGuardrail(tripping_once())]})
    for _ in range(2):
        with pytest.raises(agents.ToolOutputGuardrailTripwireTriggered, match="flyte agents fork r --at turn-1"):
            await world.run_with(keywords | {"run_id": "r"})
    assert (world.ran, len(world.provider.answered)) == (["lookup"], 1)
