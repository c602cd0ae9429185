"""What cannot be recorded is refused by name, and runs with `durable=False`."""

import pytest
from google.adk.agents import LiveRequestQueue, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.code_executors import BuiltInCodeExecutor, UnsafeLocalCodeExecutor
from google.adk.tools import AgentTool, FunctionTool, ToolContext
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import Workflow

from flyteplugins.agents.adk import tool
from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.testing import Call, Reply, _ledger
from flyteplugins.agents.core.testing._world import calling


class Gated(BaseToolset):
    async def get_tools(self, readonly_context=None):
        return [FunctionTool(_ledger.lookup, require_confirmation=True)]


async def progress():
    yield "half way"


def compacting(agent):
    config = EventsCompactionConfig(compaction_interval=1, overlap_size=0)
    return App(name="shop", root_agent=agent, events_compaction_config=config)


REFUSED = {
    "StreamingMode.BIDI": lambda make: {"agent": make("a"), "run_config": RunConfig(streaming_mode=StreamingMode.BIDI)},
    "events_compaction_config": lambda make: {"agent": compacting(make("a"))},
    "UnsafeLocalCodeExecutor of 'b'": lambda make: {
        "agent": make("a", tools=[AgentTool(make("b", code_executor=UnsafeLocalCodeExecutor()))])
    },
    "confirmation that `refund`": lambda make: {
        "agent": make("a", sub_agents=[make("b", tools=[tool(_ledger.refund, require_confirmation=True)])])
    },
    "confirmation that `lookup`": lambda make: {"agent": make("a", tools=[Gated()])},
    "generator behind `progress`": lambda make: {"agent": make("a", tools=[progress])},
    "mode='single_turn'": lambda make: {"agent": make("a", sub_agents=[make("b", mode="single_turn")])},
    "Workflow 'flow'": lambda make: {"agent": Workflow(name="flow", edges=[("START", make("a"))])},
}


@pytest.mark.parametrize("name", REFUSED)
async def test_refused_before_the_first_model_call(world, name):
    world.script = lambda _: Reply(text="Hello.")
    keywords = REFUSED[name](world.driver.agent)
    with pytest.raises(ConfigError, match=f"{name}.*cannot be recorded.*durable=False"):
        await world.run_with({**keywords, "run_id": "r"})
    assert world.provider.exchanges == []
    assert (await world.run_with({**keywords, "durable": False})).output == "Hello."


async def test_live_sessions_are_refused(world):
    with pytest.raises(ConfigError, match=r"live session \(support_cfc\)"):
        await world.run(run_config={"support_cfc": True}, run_id="r")
    with pytest.raises(ConfigError, match=r"not a LiveRequestQueue.*run_live"):
        await world.run(LiveRequestQueue(), run_id="r")
    assert world.provider.exchanges == []


async def test_unrecorded_run_compacts_and_leaves_the_app_alone(world):
    world.script, app = lambda _: Reply(text="Hello."), compacting(world.driver.agent("a"))
    session = (await world.run_with({"agent": app, "durable": False})).native
    assert session.events[-1].actions.compaction
    assert (app.events_compaction_config.summarizer, app.plugins) == (None, [])


async def test_unrecorded_run_calls_a_single_turn_agent(world):
    def script(conversation):
        return (
            Reply(calls=[Call("b", {"request": "Go."})])
            if "b" in conversation.tools and not conversation.results
            else Reply(text="Hi.")
        )

    world.script, make = script, world.driver.agent
    result = await world.run_with({"agent": make("a", sub_agents=[make("b", mode="single_turn")]), "durable": False})
    assert (world.last.results[0].text, result.usage.requests) == ("Hi.", 3)


@pytest.mark.parametrize("rule", [True, lambda order: order], ids=["always", "truthy"])
async def test_unrecorded_run_keeps_adks_confirmation(world, rule):
    world.script = calling("refund")
    session = (await world.run(tools=[tool(_ledger.refund, require_confirmation=rule)], durable=False)).native
    assert "adk_request_confirmation" in [call.name for event in session.events for call in event.get_function_calls()]
    assert world.ran == []


async def test_confirmation_that_shows_only_during_the_run_stops_it(world):
    def lookup(order: str, tool_context: ToolContext):
        tool_context.request_confirmation(hint="Sure?")

    class Careful(FunctionTool):
        async def check_require_confirmation(self, args, tool_context):
            return True

    for number, gated in enumerate([lookup, Careful(_ledger.lookup)]):
        with pytest.raises(ConfigError, match="confirmation that `lookup`"):
            await world.run(tools=[gated], run_id=str(number))
    assert (world.ran, world.recorded("outcome")) == ([], 0)


async def test_built_in_code_executor_is_part_of_the_turn(world):
    world.script = lambda _: Reply(text="42")
    agent = world.driver.agent("a", code_executor=BuiltInCodeExecutor())
    assert [(await world.run_with({"agent": agent, "run_id": "r"})).output for _ in range(2)] == ["42", "42"]
    assert [exchange.body["tools"] for exchange in world.provider.exchanges] == [[{"codeExecution": {}}]]
