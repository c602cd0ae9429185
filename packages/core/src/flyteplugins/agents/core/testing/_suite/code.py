"""Code mode."""

import asyncio
import contextvars
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from ... import ToolError
from .. import _ledger
from .._provider import Hangup
from .._world import World
from .approval import Approver
from .base import Scenarios, Worlds, echo, once
from .binding import pay

PROGRAM = """
import asyncio, random, time
started, done = time.time(), []
for _ in range(2):
    done.append(await lookup(order=str(random.randrange(10**9))))
done += await asyncio.gather(track("a"), track("b"))
try:
    await fail()
except RuntimeError as error:
    done.append(str(error))
done.append(await refund(order=f"{random.random()} at {started}"))
done
"""


async def fail() -> str:
    """Act, and then fail."""
    await _ledger.act_async("fail")
    raise ToolError("Out of stock.")


class Code(Scenarios):
    """Code mode"""

    @pytest.mark.parametrize("calls", range(1, 7))
    async def test_snippet_killed_after_each_call_repeats_nothing(self, worlds: Worlds, calls: int) -> None:
        """A snippet with loops, `gather`, a caught error, `random`, a clock and a gated tool resumes at any call"""

        async def track(order: str) -> str:
            """Track an order. The first ends after the second."""
            if order == "a":
                await asyncio.to_thread(world.wait_until, lambda: world.recorded("outcome") >= 3)
            return await _ledger.act_async("track", order=order)

        approver, driver = Approver(), self.driver
        with worlds() as world:
            gated = driver.adapter.tool(_ledger.refund, requires_approval=True)
            keywords = {"tools": [_ledger.lookup, track, fail, gated], "approval_callback": approver}
            world.script = once("run_code", {"code": PROGRAM})
            world.crash_at(1 + calls)
            await world.in_task(lambda: world.attempt(world.run(code_mode=True, **keywords)), retries=1)
            assert world.recorded("attempt") == 2
        orders = [execution.args.get("order") for execution in world.executions]
        assert world.ran == ["lookup", "lookup", "track", "track", "fail", "refund"]
        assert json.loads(world.last.results[0].text) == [
            *(f"lookup #{n} done: {orders[n - 1]}" for n in (1, 2)),
            *("track #2 done: a", "track #1 done: b", "Out of stock.", f"refund #1 done: {orders[5]}"),
        ]
        assert (approver.asked, len(world.provider.answered)) == ([("refund", {"order": orders[5]})], 2)
        assert list(world.last.tools) == ["run_code"]

    async def test_model_sees_every_stub_and_no_hidden_parameter(self, world: World) -> None:
        """The model is shown a typed stub of each of many tools, without hidden parameters"""
        tools = [self.driver.adapter.tool(pay, name=f"pay_{number}", params={"limit": 1}) for number in range(60)]
        world.script = echo
        await world.run(tools=tools, code_mode=True, tool_context={"tenant": "acme"}, durable=False)
        sent = json.dumps(world.provider.exchanges[0].body)
        assert all(f"async def pay_{number}(order: str) -> str:" in sent for number in range(60))
        assert "tenant" not in sent

    async def test_snippet_from_a_sync_entry_point(self, world: World) -> None:
        """From sync code, a snippet calls a sync tool, a task and a gated tool; each runs once and the gate holds"""
        code = "await reserve('1')\nawait refund('2')\nawait notify('3')"
        world.script, approver, adapter = once("run_code", {"code": code}), Approver(False), self.driver.adapter
        tools = [_ledger.reserve, _ledger.refund, adapter.tool(_ledger.notify, requires_approval=True)]
        keywords = world.built(tools=tools, code_mode=True, approval_callback=approver)

        def before(what: str) -> None:
            if what == "refund":
                world.before_step = lambda _: None
                raise Hangup

        async def run() -> object:
            call = functools.partial(contextvars.copy_context().run, adapter.run_agent_sync, "Go.", **keywords)
            return await asyncio.wrap_future(thread.submit(call))

        world.before_step = before
        with ThreadPoolExecutor(1) as thread:  # Both attempts use one client, which works only on its thread's loop.
            await world.in_task(run, retries=1)
        assert (world.ran, len(approver.asked), world.recorded("attempt")) == (["reserve", "refund"], 1, 2)
        assert "was denied" in world.last.results[0].text

    async def test_snippet_calls_mcp_and_the_sdks_own_tools(self, world: World) -> None:
        """A snippet calls MCP tools and the SDK's own, across a crash"""
        world.script = once("run_code", {"code": "[await ship(order='7'), await lookup('8'), await track(order='9')]"})
        extra: dict[str, Any] = {"tools": [self.driver.native_tool(_ledger.lookup)], "code_mode": True, "run_id": "r"}
        with world.mcp_server() as server:
            async with self.driver.with_mcp(server) as agent:
                await world.crash(3, world.run_with(agent | extra))
            async with self.driver.with_mcp(server) as agent:
                await world.run_with(agent | extra | {"on_drift": "raise"})
        assert (world.ran, list(world.last.tools)) == (["ship", "lookup", "track"], ["run_code"])
        assert all(f"{name} #1 done" in world.last.results[0].text for name in world.ran)
