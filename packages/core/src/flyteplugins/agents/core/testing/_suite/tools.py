"""What can be a tool, and what goes in and comes out."""

import asyncio
import functools
import json
import threading
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

import flyte
import pydantic
import pytest

from ... import UnstorableResultError
from ... import tool as core_tool
from .. import _ledger
from .._provider import Call
from .._world import World, calling
from .base import Scenarios, in_turns, once

env = flyte.TaskEnvironment("conformance_tools")


class Line(pydantic.BaseModel):
    sku: str
    price: float
    note: str = "none"


@dataclass
class Receipt:
    total: float
    at: datetime


@env.task
async def quote(lines: list[Line], speed: Literal["slow", "fast"], rate: float, retries: int = 3) -> Receipt:
    """Price some lines.

    Args:
        rate: The exchange rate.
    """
    await _ledger.act_async("quote", seen=repr((lines, speed, rate, retries)))
    return Receipt(total=lines[0].price * rate, at=datetime(2026, 1, 2))


@env.task
async def tag(labels: dict[str, Any]) -> None:
    """Tag the order."""
    await _ledger.act_async("tag", labels=labels)


@flyte.trace
async def traced(order: str) -> str:
    """A traced helper."""
    return await _ledger.act_async("traced", order=order)


class Caller:
    """A callable object."""

    async def __call__(self, order: str) -> str:
        return await _ledger.act_async("Caller", order=order)

    def method(self, order: str) -> str:
        """A bound method."""
        return _ledger.act("method", order=order)


def partial(order: str, tenant: str) -> str:
    """A function with a fixed argument."""
    return _ledger.act("partial", order=order, tenant=tenant)


class Tools(Scenarios):
    """Tools"""

    async def test_every_kind_of_callable_is_recorded(self, world: World) -> None:
        """Traced helpers, objects, methods, partials, and tools from `tool` and the SDK are all recorded"""
        tools = [
            traced,
            Caller(),
            Caller().method,
            functools.partial(partial, tenant="acme"),
            core_tool(_ledger.refund, name="pay"),
            self.driver.adapter.tool(name="tell", description="Send a mail.")(_ledger.notify),
            self.driver.native_tool(_ledger.lookup),
        ]
        world.script = calling("traced", "Caller", "method", "partial", "pay", "tell", "lookup")
        for _ in range(2):
            await world.in_task(lambda: world.run(tools=tools))
        assert world.ran == ["traced", "Caller", "method", "partial", "refund", "notify", "lookup"]
        assert list(world.last.tools["partial"]["properties"]) == ["order"]
        assert "Send a mail." in json.dumps(world.provider.exchanges[0].body)

    async def test_every_route_to_a_tool_is_recorded(self, world: World) -> None:
        """A tool is recorded however the SDK came to have it"""
        world.script = calling("lookup")
        routes = list(self.driver.routes(_ledger.lookup))
        assert routes
        for count, route in enumerate(routes, 1):
            await world.crash(
                world.steps + 2, world.run_with({**self.driver.routes(_ledger.lookup)[route], "run_id": route})
            )
            await world.run_with({**self.driver.routes(_ledger.lookup)[route], "run_id": route})
            assert (world.ran, len(world.provider.answered)) == (["lookup"] * count, 2 * count), route

    @pytest.mark.slow
    async def test_long_tool_and_another_after_it(self, world: World) -> None:
        """A task that lasts 90 seconds, and the call after it, each reach the model once"""

        @env.task
        async def grind(order: str) -> str:
            """Work for a long time."""
            await asyncio.sleep(90)
            return await _ledger.act_async("grind", order=order)

        world.script = calling("grind", "lookup")
        await world.in_task(lambda: world.run(tools=[grind, _ledger.lookup]))
        assert [result.text.split()[0] for result in world.last.results] == world.ran == ["grind", "lookup"]

    async def test_rich_parameters_and_results(self, world: World) -> None:
        """Nested models, defaults, `Literal` and open dicts pass a strict provider, and results arrive as JSON"""
        labels = {"Any Key": [1, {"deep": "x"}]}
        args = {"lines": [{"sku": "a", "price": 42}], "speed": "fast", "rate": 2, "retries": None}
        world.script = in_turns([Call("quote", args)], [Call("tag", {"labels": labels})])
        await world.in_task(lambda: world.run(tools=[quote, tag]))
        assert world.provider.refused == []
        assert [execution.args for execution in world.executions] == [
            {"seen": repr(([Line(sku="a", price=42.0)], "fast", 2.0, 3))},
            {"labels": labels},
        ]
        assert json.loads(world.last.results[0].text) == {"total": 84.0, "at": "2026-01-02T00:00:00"}
        assert "The exchange rate." in json.dumps(world.last.tools["quote"])

    @pytest.mark.parametrize("args", [{}, {"order": 7}, {"order": "7", "extra": 1}], ids=["missing", "type", "unknown"])
    async def test_bad_arguments_go_back_to_the_model(self, world: World, args: dict[str, Any]) -> None:
        """Bad arguments go back to the model, and the tool does not run"""
        world.script = in_turns([Call("refund", args)], [Call("refund", {"order": "7"})])
        for _ in range(2):
            await world.in_task(world.run)
        assert ("extra" if "extra" in args else "order") in world.last.results[0].text
        assert (world.ran, len(world.provider.answered)) == (["refund"], 3)

    @pytest.mark.parametrize("kind", ["function", "task"])
    async def test_unstorable_result_is_named_and_not_repeated(self, world: World, kind: str) -> None:
        """A result that cannot be stored names the tool and the type, and a retry does not repeat the call"""
        results: list[Any] = [{"held": threading.Lock()}]

        async def acquire() -> dict[str, Any]:
            """Take the lock."""
            await _ledger.act_async("acquire")
            return results[-1]  # type: ignore[no-any-return]

        world.script = once("acquire")
        tools = [acquire if kind == "function" else env.task(retries=2)(acquire)]
        with pytest.raises(UnstorableResultError, match="`acquire` returned a `lock` inside a `dict`"):
            await world.in_task(lambda: world.run(tools=tools), retries=1)
        assert world.ran == ["acquire"]
        results.append({"held": True})
        await world.in_task(lambda: world.run(tools=tools, on_drift="rerun"))
        assert (world.ran, len(world.provider.answered)) == (["acquire"] * 2, 2)
