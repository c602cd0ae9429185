"""Runs that wait without a process, and runs that are drained or cancelled."""

import asyncio
import os
import threading
import time
from typing import Any
from unittest import mock

import pytest

from ... import RunCancelledError, Runs, RunSuspended, ask_user, durable_sleep
from .. import _jobs, _ledger, _mcp
from .._driver import Keywords
from .._provider import Call
from .._world import PROMPT, World, calling
from .approval import ship
from .base import Scenarios, in_turns, once
from .delegation import SPECIALIST, delegating


def gated(world: World, **options: Any) -> Any:
    return world.driver.adapter.tool(_ledger.refund, requires_approval=True, **options)


async def start_job(world: World, keywords: Keywords, **options: Any) -> None:
    async def body() -> object:
        return (await world.run_with(keywords)).output

    await _jobs.start(body, **options)


def in_a_tool(world: World) -> tuple[Keywords, int]:
    world.script = calling("lookup", "refund")
    return world.built(tools=[_ledger.lookup, gated(world)]), 3


def in_a_sub_agent(world: World) -> tuple[Keywords, int]:
    driver = world.driver
    world.script = delegating(driver.ask_specialist("Refund it."))
    tools = [driver.native_tool(_ledger.lookup)]
    return driver.with_sub_agent(tools=tools, instructions=SPECIALIST, its_tools=[gated(world)]), 5


def in_code_mode(world: World) -> tuple[Keywords, int]:
    world.script = once("run_code", {"code": "await lookup('7')\nawait refund('7')"})
    return world.built(tools=[_ledger.lookup, gated(world)], code_mode=True), 2


class SlowTool:
    """A tool that acts only once `may_end` is set."""

    def __init__(self, world: World, **options: Any) -> None:
        self.started, self.may_end, self.cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def pack(order: str) -> str:
            """Pack an order."""
            self.started.set()
            try:
                await self.may_end.wait()
            except asyncio.CancelledError:
                self.cancelled.set()
                raise
            return await _ledger.act_async("pack", order=order)

        self.tool = world.driver.adapter.tool(pack, **options)


async def swallow_cancellation(started: asyncio.Event, ending: str) -> None:
    """Set `started` and wait to be cancelled. Then raise another error if `ending` is "raises", or else return."""
    started.set()
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        if ending == "raises":
            raise ConnectionError("Could not roll back.") from None


def refunding(world: World, refund: Any, where: str) -> Keywords:
    """A run that calls `refund`, from its own agent or, if `where` is "sub-agent", from that."""
    driver = world.driver
    if where != "sub-agent":
        world.script = calling("refund")
        return world.built(tools=[refund])
    world.script, tools = delegating(driver.ask_specialist("Refund it.")), [driver.native_tool(_ledger.lookup)]
    return driver.with_sub_agent(tools=tools, instructions=SPECIALIST, its_tools=[refund])


class Suspension(Scenarios):
    """Suspending, draining and cancelling"""

    @pytest.mark.parametrize("where", [in_a_tool, in_a_sub_agent, in_code_mode])
    async def test_job_suspends_at_an_approval(self, world: World, where: Any) -> None:
        """A job is suspended at an approval, in a sub-agent or in code mode too, and a new worker finishes it"""
        keywords, turns = where(world)
        await start_job(world, keywords)
        wait = await _jobs.suspended()
        assert (wait.tool, world.ran) == ("refund", ["lookup"])
        await Runs().approve(wait.id)
        assert "reference" in await _jobs.finished()
        assert (world.ran, len(world.provider.exchanges)) == (["lookup", "refund"], turns)

    async def test_job_suspends_at_the_sdks_own_flag(self, worlds: Any) -> None:
        """A job is suspended at each of the SDK's own approval flags"""
        routes = [route for route in self.driver.approval_routes if route not in self.driver.routes_with_an_approver]
        for route in routes:
            with worlds() as world, world.mcp_server() as server:

                async def body(world: World = world, route: str = route, server: Any = server) -> object:
                    async with self.driver.flagged(route, ship, server, None) as agent:
                        return (await world.run_with(agent)).output

                world.script = once("ship", {"order": "7"})
                await _jobs.start(body)
                wait = await _jobs.suspended()
                assert (wait.args, world.ran) == ({"order": "7"}, []), route
                await Runs().approve(wait.id)
                await _jobs.finished()
                assert (world.ran, len(world.provider.exchanges)) == (["ship"], 2), route
        assert routes

    @pytest.mark.parametrize("how", ["job", "on_wait"])
    async def test_suspension_is_no_error(self, world: World, how: str) -> None:
        """`ask_user` suspends a job, or a run with `on_wait="suspend"`, and no handler or hook sees an error"""
        seen: list[object] = []

        async def consult(order: str) -> str:
            """Ask the customer."""
            try:
                return await _ledger.act_async("consult", order=await ask_user("Which size?"))
            except Exception as error:
                seen.append(error)
                raise

        world.script = once("consult", {"order": "7"})
        keywords = self.driver.with_error_hooks(consult, seen.append)
        if how == "job":
            await start_job(world, keywords)
            await Runs().answer((await _jobs.suspended()).id, "Large.")
            await _jobs.finished()
        else:
            keywords |= {"run_id": "order-7", "on_wait": "suspend", "labels": {"customer": "c7"}}
            with pytest.raises(RunSuspended) as suspension:
                await world.run_with(keywords)
            assert suspension.value.waits == await Runs().waits(labels={"customer": "c7"})
            await Runs().answer(suspension.value.waits[0].id, "Large.")
            await world.run_with(keywords)
        assert (seen, world.ran, len(world.provider.exchanges)) == ([], ["consult"], 2)
        assert "Large." in world.last.results[0].text

    @pytest.mark.parametrize("how", ["sync", "stream"])
    async def test_other_entry_points_suspend(self, world: World, how: str) -> None:
        """`run_agent_sync` and `stream_agent` raise `RunSuspended` from a sub-agent, and a second call goes on"""

        async def run() -> None:
            keywords = in_a_sub_agent(world)[0] | {"run_id": "order-7", "on_wait": "suspend"}
            if how == "sync":
                await asyncio.to_thread(self.driver.adapter.run_agent_sync, PROMPT, **keywords)
            else:
                assert [event async for event in world.stream_with(keywords)][-1].data["result"]

        with pytest.raises(RunSuspended) as suspension:
            await run()
        await Runs().approve(suspension.value.waits[0].id)
        await run()
        assert (world.ran, len(world.provider.exchanges)) == (["lookup", "refund"], 5)

    async def test_job_sleeps_without_a_process(self, world: World) -> None:
        """`durable_sleep` in a tool suspends a job until its deadline"""

        async def remind(order: str) -> str:
            """Remind the customer later."""
            await durable_sleep(3600)
            return await _ledger.act_async("remind", order=order)

        world.script = calling("lookup", "remind")
        await start_job(world, world.built(tools=[_ledger.lookup, remind]))
        assert ((await _jobs.suspended()).kind, world.ran) == ("sleep", ["lookup"])
        now = time.time
        with mock.patch("time.time", side_effect=lambda: now() + 3601):
            await _jobs.finished()
        assert (world.ran, len(world.provider.exchanges)) == (["lookup", "remind"], 3)

    async def test_tool_beside_a_wait_is_recorded_first(self, world: World) -> None:
        """A tool that is running beside the wait finishes and is recorded before the job is suspended"""
        slow = SlowTool(world, **self.driver.side_by_side())
        world.script = in_turns([Call("refund", {"order": "7"}), Call("pack", {"order": "7"})])
        await start_job(world, world.built(tools=[gated(world, **self.driver.side_by_side()), slow.tool]))
        working = asyncio.ensure_future(_jobs.suspended())
        await world.waiting(working)
        await slow.started.wait()
        assert not (await asyncio.wait([working], timeout=0.3))[0]
        slow.may_end.set()
        await Runs().approve((await working).id)
        await _jobs.finished()
        assert (world.ran, slow.cancelled.is_set(), len(world.provider.exchanges)) == (["pack", "refund"], False, 2)

    async def test_suspended_job_holds_nothing(self, world: World) -> None:
        """A suspended job has ended its MCP server, and the thread that ran its agent"""
        ended = threading.Event()

        async def run() -> None:
            async with self.driver.with_mcp(_mcp.over_stdio(world.folder)) as agent:
                await world.run_with(agent | {"tools": [gated(world)]})

        def in_thread() -> None:
            try:
                asyncio.run(run())
            finally:
                ended.set()

        world.script = calling("ship", "refund")
        await _jobs.start(lambda: asyncio.to_thread(in_thread))
        await _jobs.suspended()
        (execution,) = world.executions
        await asyncio.to_thread(world.wait_until, lambda: ended.is_set() and not _is_alive(execution.pid))

    async def test_drain_leaves_no_unknown_outcome(self, world: World) -> None:
        """A worker that stops during a `retry_safe=False` tool records it, and a new worker goes on from there"""
        slow = SlowTool(world, retry_safe=False)
        world.script = calling("pack", "lookup")
        await start_job(world, world.built(tools=[slow.tool, _ledger.lookup]))
        async with _jobs.worker():
            await slow.started.wait()
            asyncio.get_running_loop().call_later(0.3, slow.may_end.set)
        assert (world.ran, len(world.provider.exchanges), await Runs().waits()) == (["pack"], 1, [])
        await _jobs.finished()
        assert (world.ran, len(world.provider.exchanges)) == (["pack", "lookup"], 3)

    @pytest.mark.parametrize("where", ["tool", "sub-agent"])
    async def test_cancel_stops_a_live_run(self, world: World, where: str) -> None:
        """`Runs.cancel` stops a live run and its tools, and the run never starts again"""
        slow = SlowTool(world, name="refund")
        keywords = refunding(world, slow.tool, where)
        running = asyncio.ensure_future(world.run_with(keywords | {"run_id": "order-7"}))
        await slow.started.wait()
        steps = world.steps
        await Runs().cancel("order-7")
        for attempt in (running, world.run_with(keywords | {"run_id": "order-7"})):
            with pytest.raises(RunCancelledError):
                await attempt
        assert (slow.cancelled.is_set(), world.steps) == (True, steps)
        assert (await Runs().get("order-7")).status == "cancelled"

    @pytest.mark.parametrize("where", ["tool", "sub-agent"])
    @pytest.mark.parametrize("ending", ["raises", "returns"])
    async def test_cancellation_that_a_tool_swallows(self, world: World, ending: str, where: str) -> None:
        """A cancelled run ends and takes no further step, even if its tool then raises an error or returns"""
        started = asyncio.Event()

        async def refund(order: str) -> str:
            """Refund an order."""
            await swallow_cancellation(started, ending)
            return "Rolled back."

        keywords = refunding(world, self.driver.native_tool(refund), where)
        running = asyncio.ensure_future(world.run_with(keywords | {"run_id": "order-7"}))
        await started.wait()
        steps = world.steps
        await Runs().cancel("order-7")
        with pytest.raises(RunCancelledError):
            await running
        assert (world.steps, (await Runs().get("order-7")).status) == (steps, "cancelled")


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
