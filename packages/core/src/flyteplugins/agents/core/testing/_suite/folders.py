"""A resumed run gets its files back."""

import asyncio
import os
import shutil
from pathlib import Path
from typing import Any

import pytest

from ... import Runs
from .. import _ledger
from .._provider import Call
from .._world import World
from .base import Scenarios, Worlds, in_turns, once
from .delegation import SPECIALIST, delegating

CALLS = ("append", "rearrange", "append")


def files_in(folder: Path) -> dict[str, object]:
    """Everything in a folder: each file's content and executable bit, each link's target, and each folder."""
    found: dict[str, object] = {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink():
            found[name] = path.readlink()
        else:
            found[name] = (path.read_bytes(), os.access(path, os.X_OK)) if path.is_file() else "folder"
    return found


class Project:
    """A small folder, and tools that change it. Each tells the world of itself only after half of its work."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.root = self._check_out("project")

    def _check_out(self, name: str) -> Path:
        (root := self._world.folder / name).mkdir()
        (root / "log.txt").write_text("start\n")
        (root / "old.txt").write_text("old\n")
        return root

    def move_to(self, place: str) -> None:
        if place == "empty":
            shutil.rmtree(self.root)
            self.root.mkdir()
        elif place == "fresh":
            self.root = self._check_out("fresh")

    def tools(self) -> list[Any]:
        def add(line: str) -> None:
            with (self.root / "log.txt").open("a") as log:
                log.write(f"{line}\n")

        async def append(order: str) -> str:
            """Add two lines to the log."""
            add(f"before {order}")
            await _ledger.act_async("append", order=order)
            add(f"after {order}")
            return "Added."

        async def rearrange(order: str) -> str:
            """Move some files around."""
            (self.root / "bin").mkdir()
            (self.root / "old.txt").rename(self.root / "bin/run")
            await _ledger.act_async("rearrange", order=order)
            (self.root / "bin/run").chmod(0o755)
            (self.root / "latest").symlink_to("bin/run")
            (self.root / "empty").mkdir()
            return "Moved."

        return [append, rearrange]

    async def run(self) -> object:
        return await self._world.run(tools=self.tools(), folder=self.root, run_id="coding")


class Folders(Scenarios):
    """Folders"""

    @pytest.mark.parametrize("place", ["fresh", "empty", "same"])
    async def test_files_after_a_crash_at_every_call(self, worlds: Worlds, place: str) -> None:
        """Killed in or after any call, a run ends with the same files, in a new folder or in its own"""
        script = in_turns(*([Call(name, {"order": str(number)})] for number, name in enumerate(CALLS)))
        with worlds() as world:
            world.script, project = script, Project(world)
            await project.run()
            expected, steps = files_in(project.root), world.steps
            assert expected["log.txt"] == (b"start\nbefore 0\nafter 0\nbefore 2\nafter 2\n", False)
        for step in range(1, steps):
            with worlds() as world:
                world.script, project = script, Project(world)
                await world.crash(step, project.run())
                project.move_to(place)
                await project.run()
                assert files_in(project.root) == expected, f"after a crash at step {step}"
                assert (world.ran, world.steps) == (list(CALLS), steps)

    async def test_sub_agents_files_come_back(self, world: World) -> None:
        """What a sub-agent's finished calls changed is restored, although the call that started it had not finished"""
        driver, project = self.driver, Project(world)

        async def refund(order: str) -> str:
            """Refund an order."""
            with (project.root / "log.txt").open("a") as log:
                log.write("refunded\n")
            return await _ledger.act_async("refund", order=order)

        async def run() -> object:
            tools, its_tools = [driver.native_tool(_ledger.lookup)], [driver.native_tool(refund)]
            agent = driver.with_sub_agent(tools=tools, instructions=SPECIALIST, its_tools=its_tools)
            return await world.run_with(agent | {"folder": project.root, "run_id": "coding"})

        world.script = delegating(driver.ask_specialist("Refund it."))
        world.crash_when(lambda what: what == "model" and "refund" in world.ran)
        await world.crash(None, run())
        project.move_to("fresh")
        await run()
        assert ((project.root / "log.txt").read_text(), world.ran) == ("start\nrefunded\n", ["lookup", "refund"])

    async def test_parallel_calls_write_one_at_a_time(self, world: World) -> None:
        """Calls that would run side by side take turns at the folder, and one that waits for approval holds up none"""
        project, tool, side_by_side = Project(world), self.driver.adapter.tool, self.driver.side_by_side()

        async def write(name: str) -> str:
            """Write a file in two parts."""
            for part in ("first", "second"):
                (project.root / f"{name}-{part}").touch()
                await asyncio.sleep(0.02)
            return await _ledger.act_async("write", name=name)

        gated = tool(write, name="gated", requires_approval=True, **side_by_side)
        world.script = in_turns(
            [Call("gated", {"name": "c"}), Call("write", {"name": "a"}), Call("write", {"name": "b"})]
        )
        run = asyncio.ensure_future(
            world.run(tools=[gated, tool(write, **side_by_side)], folder=project.root, run_id="coding")
        )
        (request,) = await world.waiting(run)
        await asyncio.to_thread(world.wait_until, lambda: len(world.ran) == 2)
        await Runs().approve(request["id"])
        await run
        assert await Runs().files("coding") == {
            f"turn-1/call-{number}": {f"{name}-first": "added", f"{name}-second": "added"}
            for number, name in enumerate("cab", 1)
        }

    async def test_code_mode_keeps_its_finished_calls_files(self, world: World) -> None:
        """In code mode, the files of a snippet's finished calls come back, and those of its interrupted call do not"""
        project = Project(world)
        world.script = once("run_code", {"code": "await append('1')\nawait append('2')"})

        async def run() -> object:
            return await world.run(tools=project.tools(), code_mode=True, folder=project.root, run_id="coding")

        await world.crash(2, run())
        await run()
        assert (project.root / "log.txt").read_text() == "start\nbefore 1\nafter 1\nbefore 2\nafter 2\n"
        assert world.ran == ["append", "append"]
