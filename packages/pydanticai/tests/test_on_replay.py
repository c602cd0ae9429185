"""Core's `tool(on_replay=...)` on a function that the SDK's own decorator or toolset makes into a tool."""

import threading

import numpy as np
import pytest
from pydantic_ai import Agent, FunctionToolset, RunContext, Tool

from flyteplugins.agents import core
from flyteplugins.agents.core.testing import Call, _ledger
from flyteplugins.agents.pydanticai import FlyteDurability, tool

MODEL = "openai:gpt-5"

pytestmark = pytest.mark.exhaustive


async def test_change_of_a_renamed_tool_is_not_held_against_the_sync_call_beside_it(world, turns):
    is_watching, has_loaded, has_looked = threading.Event(), threading.Event(), threading.Event()

    @core.tool(on_replay="rerun")
    def load(ctx: RunContext[dict]) -> str:
        is_watching.wait()
        ctx.deps["table"] = np.arange(3)
        has_loaded.set()
        has_looked.wait()
        return _ledger.act("load")

    def look() -> str:
        is_watching.set()
        has_loaded.wait()
        receipt = _ledger.act("look")
        has_looked.set()
        return receipt

    turns([Call("data_load"), Call("look")])
    toolset = FunctionToolset([load]).prefixed("data")
    agent = Agent(MODEL, tools=[look], toolsets=[toolset], capabilities=[FlyteDurability(run_id="r")])
    await agent.run("Load it.", deps={})
    await agent.run("Load it.", deps=(deps := {}))
    assert (world.ran, list(deps["table"])) == (["look", "load", "load"], [0, 1, 2])


async def test_tool_that_takes_over_a_name_does_not_take_over_its_option(world, turns):
    def preview() -> str:
        return _ledger.act("preview")

    def charge() -> str:
        return _ledger.act("charge")

    def for_this_step(ctx: RunContext) -> FunctionToolset:
        made = tool(preview, name="bill", on_replay="rerun") if ctx.run_step <= 1 else Tool(charge, name="bill")
        return FunctionToolset([made])

    turns("bill", "bill")
    agent = Agent(MODEL, toolsets=[for_this_step], capabilities=[FlyteDurability(run_id="r")])
    for _ in range(2):
        await agent.run("Bill it.")
    assert world.ran == ["preview", "charge", "preview"]
