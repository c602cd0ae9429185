"""What was decided or done stands, whatever code the next attempt has."""

import asyncio
from typing import Any

import pytest

from ... import DriftError, OutcomeUnknownError
from .. import _ledger
from .._provider import Reply
from .._world import World
from .approval import Approver, die_while_waiting, ship
from .base import Scenarios, once
from .running import Verdict


class Deploys(Scenarios):
    """Deploys"""

    @pytest.mark.parametrize("change", ["no_gate", "native_tool", "looser_gate", "callback"])
    async def test_denial_outlasts_its_gate(self, world: World, change: str) -> None:
        """A call that was denied while its run was down never runs, whatever gate the next attempt has"""
        tool, approver = self.driver.adapter.tool, Approver()
        gated = tool(ship, requires_approval=True)
        world.script = once("ship", {"order": "7"})
        (request,) = await die_while_waiting(world, lambda: world.run(tools=[gated], run_id="r"))
        await world.command("deny", request["id"], "--reason", "Not this one.")
        changes: dict[str, dict[str, Any]] = {
            "no_gate": {"tools": [ship]},
            "native_tool": {"tools": [self.driver.native_tool(ship)]},
            "looser_gate": {"tools": [tool(ship, requires_approval=lambda _: False)]},
            "callback": {"tools": [gated], "approval_callback": approver},
        }
        await world.run(**changes[change], run_id="r")
        assert (world.ran, approver.asked) == ([], [])
        assert "Not this one." in world.last.results[0].text

    async def test_open_request_outlasts_its_gate(self, world: World) -> None:
        """A request that is still open is waited for after its gate is dropped"""
        gated = self.driver.adapter.tool(ship, requires_approval=True)
        world.script = once("ship", {"order": "7"})
        (request,) = await die_while_waiting(world, lambda: world.run(tools=[gated], run_id="r"))
        events = world.stream(tools=[ship], run_id="r")
        async for event in events:
            if event.type == "approval_request":
                assert world.ran == []
                await world.command("deny", request["id"])
        assert (world.ran, "denied" in world.last.results[0].text) == ([], True)

    async def test_changed_default_is_a_new_question(self, world: World) -> None:
        """An approval does not cover a default that has changed since it was shown"""

        def paying(default: int) -> list[Any]:
            async def pay(amount: int = default) -> str:
                """Pay."""
                return await _ledger.act_async("pay", amount=amount)

            return [self.driver.adapter.tool(pay, requires_approval=True)]

        world.script, approver = once("pay"), Approver(answer=False)
        (request,) = await die_while_waiting(world, lambda: world.run(tools=paying(10), run_id="r"))
        await world.command("approve", request["id"])
        await world.run(tools=paying(5000), approval_callback=approver, run_id="r")
        assert (request["args"], approver.asked, world.ran) == ({"amount": 10}, [("pay", {"amount": 5000})], [])

    async def test_tool_marked_unsafe_after_the_crash(self, world: World) -> None:
        """An interrupted call does not run again once its tool has `retry_safe=False`"""
        world.script = once("ship", {"order": "7"})
        world.crash_after("ship")
        await world.crash(None, world.run(tools=[ship], run_id="r"))
        with pytest.raises(OutcomeUnknownError, match="flyte agents resolve"):
            await world.run(tools=[self.driver.adapter.tool(ship, retry_safe=False)], run_id="r")
        assert world.ran == ["ship"]

    async def test_finished_run_keeps_its_answer(self, world: World) -> None:
        """A finished run that is replayed with another output type pays nothing, and keeps its answer"""

        class Longer(Verdict):
            reason: str

        world.script = lambda conversation: Reply(output={"approved": True, "reference": conversation.nonce})
        first = await world.run(tools=[], output_type=Verdict, run_id="r")
        paid = len(world.provider.answered)
        (refused,) = await asyncio.gather(world.run(tools=[], output_type=Longer, run_id="r"), return_exceptions=True)
        assert isinstance(refused, DriftError) or "reason" in str(refused) or "JSON" in str(refused)
        assert (await world.run(tools=[], output_type=Verdict, run_id="r")).output == first.output
        assert len(world.provider.answered) == paid
