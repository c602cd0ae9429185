import dataclasses

import agents
import pytest

from flyteplugins.agents.core import ConfigError, durable_step
from flyteplugins.agents.core.testing import Call, Reply
from flyteplugins.agents.openai import run_agent


def outer_then_inner(call):
    def script(conversation):
        if "Specialist" in conversation.instructions or conversation.results:
            return Reply(text=f"Answer {conversation.nonce}.")
        return Reply(calls=[call])

    return script


async def test_agent_made_during_a_handoff_is_recorded(world):
    async def make(context, arguments):
        return world.driver.agent("specialist", instructions="Specialist")

    schema = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
    agent = world.driver.agent("support", handoffs=[agents.Handoff("pass_on", "Pass on.", schema, make, "specialist")])
    world.script = outer_then_inner(Call("pass_on"))
    first, second = [await world.run_with({"agent": agent, "run_id": "r"}) for _ in range(2)]
    assert (first.output, len(world.provider.answered)) == (second.output, 2)


async def test_last_agent_is_the_users_own(world):
    specialist = world.driver.agent("specialist", instructions="Specialist")
    world.script = outer_then_inner(Call("transfer_to_specialist"))
    result = await world.run_with({"agent": world.driver.agent("support", handoffs=[specialist]), "run_id": "r"})
    assert result.native.last_agent is specialist


@pytest.mark.parametrize("streamed", [False, True])
async def test_agent_tool_keeps_its_options_and_is_recorded(world, streamed):
    async def extract(result):
        assert result.last_agent is result.new_items[-1].agent is specialist
        return f"<{result.final_output}>"

    events, specialist = [], agents.Agent("specialist", instructions="Specialist")
    tool = specialist.as_tool(
        "ask",
        "Ask.",
        custom_output_extractor=extract,
        run_config=agents.RunConfig(model=world.driver.model("gpt-4.1")),
        on_stream=events.append if streamed else None,
    )
    keywords = {"agent": world.driver.agent("support", tools=[tool]), "run_id": "r"}
    world.script = outer_then_inner(Call("ask", {"input": "Well?"}))
    await world.crash(2, world.run_with(keywords))
    result = await world.run_with(keywords)
    assert [exchange.conversation.model for exchange in world.provider.answered] == ["gpt-5", "gpt-4.1", "gpt-5"]
    assert (world.last.results[0].text[:7], bool(events)) == ("<Answer", streamed)
    if streamed:
        assert events[0]["event"].new_agent is events[-1]["event"].item.agent is events[-1]["agent"] is specialist
    assert result.native.context_wrapper.usage.total_tokens == result.usage.total_tokens == 330


async def test_replayed_agent_tool_restores_the_parts_of_its_usage(world):
    script = outer_then_inner(Call("ask", {"input": "Well?"}))
    world.script = lambda asked: dataclasses.replace(script(asked), cache_write_tokens=30, reasoning_tokens=4)
    tool = world.driver.agent("specialist", instructions="Specialist").as_tool("ask", "Ask.")
    for _ in range(2):
        result = await world.run_with({"agent": world.driver.agent("support", tools=[tool]), "run_id": "r"})
        usage = result.native.context_wrapper.usage
        assert (usage.input_tokens_details.cache_write_tokens, usage.output_tokens_details.reasoning_tokens) == (90, 12)


async def test_realtime_agent_is_refused_by_name(world):
    from agents.realtime import RealtimeAgent

    with pytest.raises(ConfigError, match="RealtimeAgent"):
        await world.run_with({"agent": RealtimeAgent("voice")})


async def test_guardrails_run_and_hooks_step_are_recorded_under_the_run(world):
    @agents.input_guardrail(run_in_parallel=False)
    async def screen(context, agent, text):
        verdict = await run_agent(text, name="screen", model="gpt-4.1")
        return agents.GuardrailFunctionOutput(verdict, tripwire_triggered=False)

    class Hooks(agents.RunHooks):
        async def on_agent_end(self, context, agent, output):
            await durable_step("bill", bill)

    async def bill():
        bills.append(True)

    bills, world.script = [], lambda conversation: Reply(text=conversation.nonce)
    keywords = {"agent": world.driver.agent("support", input_guardrails=[screen]), "hooks": Hooks(), "run_id": "r"}
    first, second = [await world.run_with(keywords) for _ in range(2)]
    assert (len(world.provider.answered), bills) == (2, [True])
    assert first.usage.paid.requests == second.usage.replayed.requests == 2


async def test_agent_tool_may_have_an_output_schema_object(world):
    schema = agents.AgentOutputSchema(int, strict_json_schema=False)
    tool = world.driver.agent("specialist", output_type=schema).as_tool("ask", "Ask.")
    world.script = lambda it: (
        Reply(text='{"response": 7}' if not it.tools else "Done.")
        if it.results or not it.tools
        else Reply(calls=[Call("ask", {"input": "Well?"})])
    )
    await world.run_with({"agent": world.driver.agent("support", tools=[tool]), "run_id": "r"})
    assert world.last.results[0].text == "7"
