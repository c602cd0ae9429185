"""The user's callbacks and plug-ins."""

import asyncio

import pytest
from google.adk.agents import LoopAgent, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App
from google.adk.models import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools import AgentTool, ToolContext
from google.genai import types

from flyteplugins.agents.adk import tool
from flyteplugins.agents.core.testing import Call, Failure, Reply, _ledger
from flyteplugins.agents.core.testing._suite.base import once
from flyteplugins.agents.core.testing._world import calling


class Guard(BasePlugin):
    def __init__(self):
        super().__init__("guard")
        self.agents, self.closed = [], 0

    async def before_agent_callback(self, *, agent, callback_context):
        self.agents.append(agent.name)

    async def before_tool_callback(self, *, tool, tool_args, tool_context):
        return block_mail(tool, tool_args, tool_context)

    async def close(self):
        self.closed += 1


def block_mail(tool, args, tool_context):
    return {"error": "No mail."} if tool.name == "notify" else None


def says(*parts):
    return LlmResponse(content=types.Content(role="model", parts=list(parts)))


@pytest.mark.parametrize("where", ["agent", "plugins", "app"])
async def test_guard_keeps_a_tool_from_running(world, where):
    world.script = calling("notify", "lookup")
    guard = {"before_tool_callback": block_mail} if where == "agent" else {}
    agent = world.driver.agent("a", tools=[tool(_ledger.notify), _ledger.lookup], **guard)
    keywords = {
        "agent": {"agent": agent},
        "plugins": {"agent": agent, "plugins": [Guard()]},
        "app": {"agent": App(name="shop", root_agent=agent, plugins=[Guard()])},
    }[where]
    await world.crash(3, world.run_with({**keywords, "run_id": "r"}))
    await world.run_with({**keywords, "run_id": "r", "on_drift": "raise"})
    assert (world.ran, len(world.provider.answered)) == (["lookup"], 3)
    assert "No mail." in world.last.results[0].text


@pytest.mark.parametrize(("include", "seen"), [(True, ["a", "inner"]), (False, ["a"])])
async def test_agent_tool_passes_on_plugins_as_told(world, include, seen):
    world.script = lambda c: (
        Reply(calls=[Call("inner", {"request": "Go."})]) if c.tools and not c.results else Reply(text="Ok")
    )
    agent, guard = (
        world.driver.agent("a", tools=[AgentTool(world.driver.agent("inner"), include_plugins=include)]),
        Guard(),
    )
    result = await world.run_with({"agent": agent, "plugins": [guard], "run_id": "r"})
    assert (guard.agents, guard.closed, result.usage.requests) == (seen, 1, 3)


async def test_shared_plugin_is_closed_by_the_last_run_to_end(world):
    guard, waiting, go = Guard(), asyncio.Event(), asyncio.Event()

    async def lookup(order: str):
        waiting.set()
        await go.wait()

    world.script = calling("lookup")
    slow = asyncio.ensure_future(world.run(tools=[lookup], plugins=[guard], run_id="slow"))
    await waiting.wait()
    await world.run(plugins=[guard], run_id="quick")
    assert guard.closed == 0
    go.set()
    await slow
    assert guard.closed == 1


async def test_callbacks_that_rewrite_apply_once_on_replay(crash_everywhere):
    def before_model(callback_context, llm_request):
        llm_request.append_instructions(["Be brief."])

    def after_model(callback_context, llm_response):
        for call in llm_response.get_function_calls():
            call.args["order"] += "!"

    def keywords(world):
        world.script = calling("lookup")
        agent = world.driver.agent(
            "a",
            tools=[_ledger.lookup],
            before_model_callback=before_model,
            after_model_callback=after_model,
            after_tool_callback=lambda tool, args, tool_context, tool_response: {"checked": tool_response},
        )
        return {"agent": agent}

    world, _ = await crash_everywhere(keywords)
    assert world.executions[0].args["order"].count("!") == world.last.results[0].text.count("checked") == 1
    assert "Be brief." in world.last.instructions


async def test_call_that_a_callback_makes_up_is_recorded(world):
    def call_first(callback_context, llm_request):
        if len(llm_request.contents) == 1:
            return says(types.Part.from_function_call(name="lookup", args={"order": "7"}))
        return says(types.Part(text=llm_request.contents[-1].parts[0].function_response.response["result"]))

    agent = world.driver.agent("a", tools=[_ledger.lookup], before_model_callback=call_first)
    for _ in range(2):
        result = await world.run_with({"agent": agent, "run_id": "r"})
        assert (result.output, result.usage.requests, world.ran) == ("lookup #1 done: 7", 0, ["lookup"])


async def test_error_that_a_callback_handles_is_the_calls_outcome(crash_everywhere):
    async def lookup(order: str):
        raise KeyError(await _ledger.act_async("lookup"))

    def keywords(world):
        world.script = calling("lookup")
        handled = {"on_tool_error_callback": lambda tool, args, tool_context, error: {"error": str(error)}}
        return {"agent": world.driver.agent("a", tools=[lookup], **handled)}

    world, _ = await crash_everywhere(keywords)
    assert "lookup #1 done" in world.last.results[0].text


async def test_unhandled_error_of_adks_own_tool_fails_the_run(world):
    def lookup(order: str):
        raise KeyError("no such order")

    with pytest.raises(KeyError, match="no such order"):
        await world.run_with({"agent": world.driver.agent("a", tools=[lookup]), "run_id": "r"})
    assert world.recorded("outcome") == 0


@pytest.mark.filterwarnings("ignore:.*deprecated in favor of Workflow")
async def test_fallback_for_a_model_error_keeps_its_turn(world):
    outages = [Failure(400)]
    world.script = lambda c: outages.pop() if outages else Reply(text=c.nonce)
    agent = world.driver.agent("a", on_model_error_callback=lambda **_: says(types.Part(text="Sorry.")))
    keywords = {"agent": LoopAgent(name="twice", sub_agents=[agent], max_iterations=2), "run_id": "r"}
    live, replayed = [await world.run_with({**keywords, "on_drift": "raise"}) for _ in range(2)]
    assert [event.content.parts[0].text for event in replayed.native.events[1:]] == ["Sorry.", live.output]
    assert (len(world.provider.answered), replayed.usage.requests) == (1, 1)


async def test_sse_mode_shows_callbacks_the_partial_responses(world):
    seen = []
    world.script = lambda _: Reply(text="Your order has been refunded in full.")
    agent = world.driver.agent(
        "a", after_model_callback=lambda callback_context, llm_response: seen.append(llm_response)
    )
    keywords = {"agent": agent, "run_config": RunConfig(streaming_mode=StreamingMode.SSE), "run_id": "r"}
    live = await world.run_with(keywords)
    assert [bool(response.partial) for response in (seen[0], seen[-1])] == [True, False]
    assert (await world.run_with(keywords)).output == live.output == "Your order has been refunded in full."
    assert len(world.provider.answered) == 1


async def test_snippets_calls_pass_callbacks_and_restore_state(crash_everywhere):
    def promote(tool_context: ToolContext):
        tool_context.state["tier"] = "gold"
        return _ledger.act("promote")

    def guard(tool, args, tool_context):
        return {"error": "Blocked."} if tool.name == "notify" else None

    def keywords(world):
        world.script = once("run_code", {"code": "await promote()\nawait lookup('7')\nawait notify('7')"})
        agent = world.driver.agent("a", tools=[promote, _ledger.lookup, _ledger.notify], before_tool_callback=guard)
        return {"agent": agent, "code_mode": True}

    world, result = await crash_everywhere(keywords)
    assert (world.ran, result.native.state) == (["promote", "lookup"], {"tier": "gold"})
    assert "Blocked." in world.last.results[0].text
