"""A cancelled run ends, whatever its tools and nodes make of the cancellation. In bare ADK, it would hang."""

import asyncio

import pytest
from google.adk.agents import ParallelAgent, SequentialAgent
from google.adk.tools import AgentTool
from google.adk.workflow import Workflow

from flyteplugins.agents.core.testing import Call, Reply

SHAPES = {
    "tool": lambda agent, refund: agent("a", tools=[refund]),
    "agent tool": lambda agent, refund: agent("a", tools=[AgentTool(agent("b", tools=[refund]))]),
    "agent tool without plug-ins, in a sequence": lambda agent, refund: SequentialAgent(
        name="s", sub_agents=[agent("a", tools=[AgentTool(agent("b", tools=[refund]), include_plugins=False)])]
    ),
    "parallel agent": lambda agent, refund: ParallelAgent(name="p", sub_agents=[agent("a", tools=[refund])]),
    "agent node": lambda agent, refund: Workflow(name="w", edges=[("START", agent("a", tools=[refund]))]),
    "function node": lambda agent, refund: Workflow(name="w", edges=[("START", refund)]),
}


def call_the_only_tool(conversation):
    if conversation.results:
        return Reply(text="Done.")
    return Reply(calls=[Call("b", {"request": "Refund it."}) if "b" in conversation.tools else Call("refund", {})])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ending", ["raises", "returns"])
@pytest.mark.parametrize("entry", ["run_agent", pytest.param("runner", marks=pytest.mark.exhaustive)])
async def test_cancelled_run_ends_and_can_be_resumed(world, chat, entry, ending, shape):
    started, executions = asyncio.Event(), []

    async def refund() -> str:
        """Refund the order."""
        executions.append("refund")
        if not started.is_set():
            started.set()
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                if ending == "raises":
                    raise ConnectionError("Could not roll back.") from None
        return "Refunded."

    def build():
        return SHAPES[shape](world.driver.agent, refund)

    def run():
        return talk.send() if entry == "runner" else world.run_with({"agent": build(), "run_id": "order-7"})

    world.script, talk = call_the_only_tool, chat(build)
    running = asyncio.ensure_future(run())
    await started.wait()
    steps = world.steps
    running.cancel()
    await asyncio.wait([running])
    assert (running.cancelled(), world.steps) == (True, steps)
    await run()
    assert len(executions) == (2 if ending == "raises" else 1)
