"""What cannot be recorded is refused by name, and runs with `durable=False`."""

import runpy

import pytest
from google.adk.agents import InvocationContext, LiveRequestQueue, RunConfig
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.code_executors import BaseCodeExecutor, BuiltInCodeExecutor
from google.adk.tools import AgentTool
from google.adk.workflow import Workflow, node

from flyteplugins.agents.adk import _sdk
from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.testing import Call, Reply


class Stateful(BaseCodeExecutor):
    stateful: bool = True

    def execute_code(self, invocation_context, code_execution_input):
        raise NotImplementedError


def compacting(agent):
    config = EventsCompactionConfig(compaction_interval=1, overlap_size=0)
    return App(name="shop", root_agent=agent, events_compaction_config=config)


REFUSED = {
    "StreamingMode.BIDI": lambda make: {"agent": make("a"), "run_config": RunConfig(streaming_mode=StreamingMode.BIDI)},
    "stateful Stateful of 'b'": lambda make: {
        "agent": Workflow(
            name="flow", edges=[("START", make("a", tools=[AgentTool(make("b", code_executor=Stateful()))]))]
        )
    },
    "node 'greet' on its own": lambda make: {"agent": node(lambda: "Hello.", name="greet")},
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


async def test_built_in_code_executor_is_part_of_the_turn(world):
    world.script = lambda _: Reply(text="42")
    agent = world.driver.agent("a", code_executor=BuiltInCodeExecutor())
    assert [(await world.run_with({"agent": agent, "run_id": "r"})).output for _ in range(2)] == ["42", "42"]
    assert [exchange.body["tools"] for exchange in world.provider.exchanges] == [[{"codeExecution": {}}]]


def test_private_name_that_has_gone_is_named_at_import(monkeypatch):
    monkeypatch.delattr(InvocationContext, "_enqueue_event")
    with pytest.raises(
        ImportError, match=r"google-adk 2\.17.*`InvocationContext._enqueue_event` has gone.*pip install"
    ):
        runpy.run_path(_sdk.__file__)
