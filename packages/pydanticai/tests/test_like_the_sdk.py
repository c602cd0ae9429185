"""Features that the SDK switches off in a durable run, and that work here as they do without the adapter."""

import asyncio

import pydantic
import pytest
from pydantic_ai import Agent, RunCancelled, RunContext, UserError
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.openai import OpenAIResponsesModel

from flyteplugins.agents.core.testing import Reply, _ledger
from flyteplugins.agents.pydanticai import FlyteDurability, run_agent


class Receipt(pydantic.BaseModel):
    text: str


async def test_tool_may_submit_the_output(world, turns):
    async def pay(ctx: RunContext) -> str:
        await ctx.submit_output("final_result", {"text": await _ledger.act_async("pay")})
        return "Paid."

    turns("pay")
    agent = world.driver.agent("a", tools=[pay], output_type=Receipt)
    bare = (await agent.run("Pay.")).output
    live, replayed = [await run_agent("Pay.", agent=agent, run_id="r") for _ in range(2)]
    assert live == replayed == Receipt(text=bare.text.replace("#1", "#2"))
    assert (world.ran, len(world.provider.answered)) == (["pay"] * 2, 2)


async def test_tool_may_cancel_the_run(world, turns):
    def halt(ctx: RunContext) -> str:
        receipt = _ledger.act("halt")
        ctx.cancel()
        return receipt

    turns("halt")
    agent = world.driver.agent("a", tools=[halt])
    for run in (agent.run("Go."), *(run_agent("Go.", agent=agent, run_id="r") for _ in range(2))):
        with pytest.raises(RunCancelled):
            await run
    assert (world.ran, len(world.provider.answered)) == (["halt"] * 2, 2)


async def test_tool_may_request_compaction(world, turns):
    class Compactor(AbstractCapability):
        async def compact_history(self, ctx, request):
            asked.append((ctx.run_step, request.focus))

    def tidy(ctx: RunContext) -> str:
        ctx.request_compaction(focus="refunds")
        return _ledger.act("tidy")

    asked = []
    turns("tidy")
    agent = world.driver.agent("a", tools=[tidy], capabilities=[Compactor()])
    await agent.run("Go.")
    bare = list(asked)
    for _ in range(2):
        await run_agent("Go.", agent=agent, run_id="r")
    assert (asked, world.ran) == (bare * 3, ["tidy"] * 2)
    assert bare


async def test_what_a_step_cannot_do_fails_the_run_by_name(world, turns):
    async def spawn(ctx: RunContext) -> str:
        return str(ctx.in_flight)

    turns("spawn")
    with pytest.raises(UserError, match="in_flight"):
        await world.run(tools=[spawn], run_id="r")


def test_model_works_on_a_second_event_loop(world):
    world.script = lambda _: Reply(text="Hello.")
    agent = Agent(OpenAIResponsesModel("gpt-4.1"), capabilities=[FlyteDurability()])
    # A client that is left from a closed loop fails on its kept-alive connection.
    assert [asyncio.run(run_agent("Hi.", agent=agent, run_id=name)) for name in "ab"] == ["Hello."] * 2
