"""What a record is good for besides a crash."""

import json

import pytest

from ... import read_memory
from .. import _ledger
from .._replay import replaying
from .._world import World
from .base import ALL_FOUR, Scenarios
from .delegation import delegating, team


class Forking(Scenarios):
    """Forks and replays"""

    async def test_fork_pays_only_from_its_step(self, world: World) -> None:
        """A fork at turn 3 with new instructions sends only turns 3 onward, and leaves its source and memory alone"""
        await world.run(run_id="order-42", instructions="Be brief.", memory_key="ann")
        source = await world.command("export", "order-42")
        forked = json.loads(await world.command("fork", "order", "--at", "turn-3", "--json"))
        assert [call["step"] for call in forked["may_run_again"]] == ["turn-3/call-1", "turn-4/call-1"]

        result = await world.run(run_id=forked["id"], instructions="Be kind.", memory_key="ann")
        asked = [exchange.conversation for exchange in world.provider.exchanges[5:]]
        assert [(len(one.results), "Be kind." in one.instructions) for one in asked] == [
            (2, True),
            (3, True),
            (4, True),
        ]
        assert (world.ran, result.usage.replayed.requests) == ([*ALL_FOUR, "refund", "notify"], 2)
        assert (await world.command("export", "order-42"), len(await read_memory("ann"))) == (source, 1)

    async def test_export_replays_with_the_provider_stopped(self, world: World) -> None:
        """An export replays as a test with no provider and no tool run, and fails with what changed"""
        output, export = (
            (await world.run(run_id="order-42", instructions="Be brief.")).output,
            world.folder / "run.jsonl",
        )
        await world.command("export", "order-42", "--output", str(export))
        world.provider.stop()
        with replaying(export):
            assert (await world.run(instructions="Be brief.")).output == output
        with pytest.raises(AssertionError, match="at turn-1: the instructions"), replaying(export):
            await world.run(instructions="Be kind.")
        with pytest.raises(AssertionError, match=r"the tool `notify` \(removed\)"), replaying(export):
            await world.run(instructions="Be brief.", tools=_ledger.TOOLS[:3])
        assert world.ran == ALL_FOUR

    async def test_recorded_run_is_shown_with_its_sub_agent(self, world: World) -> None:
        """`show` nests a sub-agent's steps under the call that started it"""
        world.script = delegating(self.driver.ask_specialist("Refund it."))
        await world.run_with(team(world, self.driver.with_sub_agent))
        shown = json.loads(await world.command("show", "order-42", "--json"))
        assert [(step["depth"], step["kind"]) for step in shown["steps"]] == [
            *[(0, "turn"), (0, "tool")] * 2,
            *((1, "agent"), (2, "turn"), (2, "tool"), (2, "turn"), (0, "turn")),
        ]
        assert (shown["status"], shown["total"]["tokens"]["input_tokens"], shown["total"]["unpriced"]) == (
            "finished",
            500,
            0,
        )
