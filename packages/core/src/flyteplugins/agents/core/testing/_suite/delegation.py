"""Agents that call, or hand over to, other agents."""

from collections.abc import Callable
from typing import Any

import pytest

from ... import AgentEvent, RunResult
from .. import _ledger
from .._driver import Driver, Keywords
from .._provider import Call, Conversation, Failure, Reply, Script
from .._world import World
from .base import Scenarios, Worlds
from .crashes import crash_at_every_step, resuming
from .streaming import consume

SPECIALIST = "You are the specialist for refunds."


def delegating(call: Call) -> Script:
    """The first agent looks up the order and makes `call`. The specialist refunds it. Whoever is left answers."""

    def script(conversation: Conversation) -> Reply:
        done, order = {result.name for result in conversation.results}, {"order": f"order-{conversation.nonce}"}
        steps = [Call("refund", order)] if SPECIALIST in conversation.instructions else [Call("lookup", order), call]
        left = [step for step in steps if step.name not in done]
        return Reply(calls=left[:1]) if left else Reply(text=f"Settled, reference {conversation.nonce}.")

    return script


def team(world: World, make: Callable[..., Keywords]) -> Keywords:
    lookup, refund = world.driver.native_tool(_ledger.lookup), world.driver.adapter.tool(_ledger.refund)
    return {**make(tools=[lookup], instructions=SPECIALIST, its_tools=[refund]), "run_id": "order-42"}


async def sub_agent(world: World) -> RunResult[Any]:
    world.script = delegating(world.driver.ask_specialist("Refund it."))
    return await resuming(world, lambda: world.run_with(team(world, world.driver.with_sub_agent)))


async def handoff(world: World) -> RunResult[Any]:
    world.script = delegating(world.driver.hand_off())
    return await resuming(world, lambda: world.run_with(team(world, world.driver.with_handoff)))


async def run_in_a_tool(world: World) -> RunResult[Any]:
    async def consult() -> str:
        """Ask the specialist."""
        keywords = world.built(tools=[_ledger.refund], instructions=SPECIALIST)
        return str(await world.driver.adapter.run_agent("Refund it.", **keywords))

    world.script = delegating(Call("consult"))
    return await resuming(world, lambda: world.run(tools=[_ledger.lookup, consult], run_id="order-42"))


class Delegation(Scenarios):
    """Sub-agents and handoffs"""

    @pytest.mark.parametrize("scenario", [sub_agent, handoff, run_in_a_tool])
    async def test_delegating_crash_at_every_step(self, worlds: Worlds, scenario: Any) -> None:
        """A crash before any step of either agent repeats nothing, and the totals are the uncrashed run's"""
        await crash_at_every_step(worlds, scenario, ["lookup", "refund"])

    @pytest.mark.parametrize("kind", ["with_sub_agent", "with_handoff"])
    async def test_tool_of_the_same_name_keeps_its_own_on_replay(self, world: World, kind: str) -> None:
        """A replay does not run a tool again because another agent's tool of that name has `on_replay="rerun"`"""
        driver = self.driver
        if getattr(type(driver), kind) is getattr(Driver, kind):
            pytest.skip("This SDK has no handoffs.")

        async def refund(order: str) -> str:
            """Refund an order."""
            return await _ledger.act_async("refund", order=order)

        async def run() -> None:
            tools = [driver.native_tool(_ledger.lookup), driver.adapter.tool(refund, on_replay="rerun")]
            its_tools = [driver.native_tool(refund)]
            agent = getattr(driver, kind)(tools=tools, instructions=SPECIALIST, its_tools=its_tools)
            await world.run_with(agent | {"run_id": "order-42"})

        script = delegating(driver.hand_off() if kind == "with_handoff" else driver.ask_specialist("Refund it."))
        world.script = lambda c: Failure(400) if any(one.name == "refund" for one in c.results) else script(c)
        with pytest.raises(Exception, match="scripted failure"):
            await run()
        world.script = script
        await run()
        assert world.ran == ["lookup", "refund"]

    async def test_sub_agents_steps_are_streamed_and_counted(self, world: World) -> None:
        """A sub-agent's steps are in the stream, one level down, and its tokens are in the usage"""
        world.script = delegating(self.driver.ask_specialist("Refund it."))
        events: list[AgentEvent] = []
        result = await consume(world.stream_with(team(world, self.driver.with_sub_agent)), events)
        assert [event.depth for event in events if event.type == "turn_end"] == [0, 0, 1, 1, 0]
        assert (result.usage.requests, result.usage.total_tokens) == (5, 550)
        assert "Settled" in world.last.results[-1].text

        replayed = await world.run_with(team(world, self.driver.with_sub_agent))
        assert (replayed.usage.replayed.total_tokens, replayed.usage.paid.requests) == (550, 0)

    async def test_sub_agents_provider_error_fails_the_attempt(self, world: World) -> None:
        """A provider's error in a sub-agent fails the attempt, and the retry goes on inside the sub-agent"""
        script = delegating(self.driver.ask_specialist("Refund it."))
        world.script = lambda c: Failure(400) if SPECIALIST in c.instructions and c.results else script(c)
        with pytest.raises(Exception, match="scripted failure"):
            await world.run_with(team(world, self.driver.with_sub_agent))
        assert len(world.provider.answered) == 3
        world.script = script
        await world.run_with(team(world, self.driver.with_sub_agent))
        assert (world.ran, len(world.provider.answered)) == (["lookup", "refund"], 5)
