"""Tools of MCP servers."""

import contextlib
import dataclasses
from typing import Any

import pytest

from ... import RunResult
from .. import _mcp
from .._world import CrashedError, World, calling
from .base import Scenarios, Worlds
from .crashes import crash_at_every_step, resuming


async def run(world: World, server: _mcp.McpServer, **keywords: Any) -> RunResult[Any]:
    async with world.driver.with_mcp(server) as agent:
        return await world.run_with({**agent, "run_id": "order-42", **keywords})


async def stdio(world: World) -> RunResult[Any]:
    world.script = calling("ship")
    return await resuming(world, lambda: run(world, _mcp.over_stdio(world.folder)))


async def http(world: World) -> RunResult[Any]:
    world.script = calling("ship", "track")
    with _mcp.over_http(world.folder) as server:
        return await resuming(world, lambda: run(world, server))


class Mcp(Scenarios):
    """MCP servers"""

    @pytest.mark.parametrize(
        ("scenario", "tools"),
        [pytest.param(stdio, ["ship"], id="stdio"), pytest.param(http, ["ship", "track"], id="http")],
    )
    async def test_mcp_crash_at_every_step(self, worlds: Worlds, scenario: Any, tools: list[str]) -> None:
        """A crash before any step of a run with an MCP server repeats nothing"""
        await crash_at_every_step(worlds, scenario, tools)

    async def test_one_connection_and_one_listing(self, world: World) -> None:
        """Five turns make one connection and one listing, and reordered tools still replay"""
        tools, server = ["ship", "track"] * 2, _mcp.over_stdio(world.folder)
        world.script = calling(*tools)
        first = await run(world, server)
        assert _mcp.seen(world.folder) == ["start", "list"]
        (world.folder / "reversed").touch()
        assert (await run(world, server, on_drift="raise")).output == first.output
        assert (world.ran, len(world.provider.answered)) == (tools, 5)

    async def test_tokens_are_never_stored(self, world: World) -> None:
        """A server's token is in no record or report, and may be rotated between attempts"""
        world.script = calling("ship", "track")
        with _mcp.over_http(world.folder) as server:
            old, new = (dataclasses.replace(server, headers={"Authorization": f"Bearer hush-{n}"}) for n in (1, 2))
            world.crash_at(2)
            with contextlib.suppress(CrashedError):
                await world.in_task(lambda: world.attempt(run(world, old)))
            await world.in_task(lambda: run(world, new, on_drift="raise"))
        assert {"Bearer hush-1", "Bearer hush-2"} <= set(_mcp.seen(world.folder))
        assert (world.ran, len(world.provider.answered)) == (["ship", "track"], 3)
        for secret in (b"hush-", b"dummy-key"):
            assert secret not in world.stored() + world.report.read_bytes()
