"""The SDK's own entry points, such as its runner or its client, share the engine of `run_agent`."""

from typing import Any

import pytest

from ... import Budget, BudgetExceededError, Runs, RunSuspended
from .. import _jobs, _ledger
from .._driver import Keywords
from .._provider import Call
from .._world import PROMPT, World, calling
from .base import Scenarios, Worlds, in_turns
from .folders import Project, files_in
from .seeded.four_ways import compare_four_ways
from .suspension import gated

SEEDS = [1, 3, 4, 7, 10]


def agent_with(world: World, *tools: Any) -> Keywords:
    lookup = world.driver.native_tool(_ledger.lookup)
    return world.driver.prebuilt(name="support", instructions="Help.", tools=[lookup, *tools])


class Entries(Scenarios):
    """The SDK's own entry points"""

    @pytest.mark.parametrize("agent", SEEDS)
    async def test_entry_is_like_the_bare_sdk(self, worlds: Worlds, entry: str, agent: int) -> None:
        """Through each, a random agent does what it does in the bare SDK: uncrashed, resumed, and replayed"""
        await compare_four_ways(worlds, agent, entry)

    async def test_entry_suspends_its_job(self, world: World, entry: str) -> None:
        """In a job, each is suspended at an approval, and a new worker finishes it"""
        world.script = calling("lookup", "refund")

        async def body() -> object:
            return (await self.driver.run_through(entry, PROMPT, agent_with(world, gated(world))))[0]

        await _jobs.start(body)
        wait = await _jobs.suspended()
        assert (wait.tool, world.ran) == ("refund", ["lookup"])
        await Runs().approve(wait.id)
        assert "reference" in await _jobs.finished()
        assert (world.ran, len(world.provider.exchanges)) == (["lookup", "refund"], 3)

    async def test_entry_suspends_on_request(self, world: World, entry: str) -> None:
        """With `on_wait="suspend"`, each raises at an approval, and goes on once it has been given"""
        world.script = calling("lookup", "refund")
        options = {"run_id": "order-7", "on_wait": "suspend", "labels": {"customer": "north"}}
        with pytest.raises(RunSuspended):
            await self.driver.run_through(entry, PROMPT, agent_with(world, gated(world)) | options)
        (wait,) = await Runs().waits()
        assert (await Runs().get(wait.run_id)).labels == {"customer": "north"}
        await Runs().approve(wait.id)
        await self.driver.run_through(entry, PROMPT, agent_with(world, gated(world)) | options)
        assert (world.ran, len(world.provider.exchanges)) == (["lookup", "refund"], 3)

    async def test_entry_asks_the_approval_callback(self, world: World, entry: str) -> None:
        """Each asks `approval_callback`, and a denied call never runs"""
        world.script, asked = calling("lookup", "refund"), []

        def deny(tool: Any, args: object) -> bool:
            asked.append(args)
            return False

        options = {"run_id": "order-7", "approval_callback": deny}
        output, _ = await self.driver.run_through(entry, PROMPT, agent_with(world, gated(world)) | options)
        assert (world.ran, len(asked), "reference" in str(output)) == (["lookup"], 1, True)

    async def test_entry_keeps_to_a_budget(self, world: World, entry: str) -> None:
        """Each stops at its budget, and goes on under a larger one"""
        world.script = calling("lookup", "refund")

        async def run(turns: int) -> None:
            agent = agent_with(world, self.driver.adapter.tool(_ledger.refund))
            await self.driver.run_through(entry, PROMPT, agent | {"run_id": "order-7", "budget": Budget(turns=turns)})

        with pytest.raises(BudgetExceededError, match="1 of 1 turn"):
            await run(1)
        assert (world.ran, len(world.provider.exchanges)) == (["lookup"], 1)
        await run(3)
        assert (world.ran, len(world.provider.exchanges)) == (["lookup", "refund"], 3)

    async def test_entry_restores_its_folder(self, world: World, entry: str) -> None:
        """Killed in a call, each gets its files back in a fresh checkout"""
        project = Project(world)

        async def run() -> None:
            agent = agent_with(world, *map(self.driver.native_tool, project.tools()))
            await self.driver.run_through(entry, PROMPT, agent | {"run_id": "coding", "folder": project.root})

        world.script = in_turns([Call("append", {"order": "1"})], [Call("append", {"order": "2"})])
        await world.crash(3, run())
        project.move_to("fresh")
        await run()
        assert files_in(project.root)["log.txt"] == (b"start\nbefore 1\nafter 1\nbefore 2\nafter 2\n", False)
        assert (world.ran, world.steps) == (["append", "append"], 5)
