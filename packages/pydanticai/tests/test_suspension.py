"""Suspending and cancelling a run that one of the SDK's own entry points began."""

import asyncio

import pytest
from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.test import TestModel

from flyteplugins.agents.core import Budget, BudgetExceededError, RunCancelledError, Runs, RunSuspended, ask_user
from flyteplugins.agents.pydanticai import FlyteDurability


async def run(agent):
    return (await agent.run("Go.")).output


async def run_sync(agent):
    return (await asyncio.to_thread(agent.run_sync, "Go.")).output


async def iterate(agent):
    async with agent.iter("Go.") as nodes:
        async for _ in nodes:
            pass
    return nodes.result.output


async def run_stream(agent):
    async with agent.run_stream("Go.") as stream:
        return await stream.get_output()


async def run_stream_events(agent):
    async with agent.run_stream_events("Go.") as events:
        return [event async for event in events][-1].result.output


others = [pytest.param(one, marks=pytest.mark.exhaustive) for one in (run_sync, iterate, run_stream, run_stream_events)]
every_entry_point = pytest.mark.parametrize("start", [run, *others])


def agent_with(tool, errors, **options):
    class Watching(AbstractCapability):
        async def on_run_error(self, ctx, *, error):
            errors.append(error)
            raise error

    return Agent(TestModel(), tools=[tool], capabilities=[Watching(), FlyteDurability(run_id="r", **options)])


@every_entry_point
async def test_caller_gets_the_suspension_and_a_second_call_goes_on(start):
    async def consult() -> str:
        return await ask_user("Which size?")

    agent = agent_with(consult, errors := [], on_wait="suspend", labels={"customer": "c7"})
    with pytest.raises(RunSuspended) as suspension:
        await start(agent)
    assert (asyncio.current_task().cancelling(), (await Runs().get("r")).status) == (0, "waiting")
    await Runs().answer(suspension.value.waits[0].id, "Large.")
    assert "Large." in await start(agent)
    info = await Runs().get("r")
    assert (errors, info.usage.requests, info.labels) == ([], 2, {"customer": "c7"})


@every_entry_point
async def test_cancel_stops_the_tool_and_reaches_the_caller(start):
    loop, started, cancelled = asyncio.get_running_loop(), asyncio.Event(), []

    async def pack() -> None:
        loop.call_soon_threadsafe(started.set)
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(1)

    running = asyncio.ensure_future(start(agent_with(pack, [])))
    await started.wait()
    await Runs().cancel("r")
    with pytest.raises(RunCancelledError):
        await running
    assert (cancelled, (await Runs().get("r")).status) == ([1], "cancelled")


async def test_budget_reaches_the_caller_and_a_larger_one_goes_on():
    ran = []

    async def pack() -> None:
        ran.append(1)

    with pytest.raises(BudgetExceededError):
        await run(agent_with(pack, [], budget=Budget(turns=1)))
    await run(agent_with(pack, [], budget=Budget(turns=2)))
    assert ran == [1]
