"""A retry that differs from the record."""

from typing import Any

import pytest

from ... import DriftError
from .. import _ledger
from .._world import World, calling
from .base import ALL_FOUR, Scenarios


async def lookup(order: str, archived: bool = False) -> str:
    """Look up an order."""
    return await _ledger.act_async("lookup", order=order)


async def crash_then_change(world: World, change: str) -> tuple[dict[str, Any], str]:
    """Crash after two turns and two tools. Gives a retry's keywords, and the words that must name the change."""
    keywords = {"run_id": "order-42", "instructions": "Be kind."}
    await world.crash(4, world.run(**keywords))
    changed, words = {
        "instructions": ({"instructions": "Be firm."}, "the instructions"),
        "model": ({"model": world.driver.model_names[1]}, "the model"),
        "schema": ({"tools": [lookup, *_ledger.TOOLS[1:]]}, "the tool `lookup`"),
    }[change]
    return keywords | changed, words  # type: ignore[operator]


changes = pytest.mark.parametrize("change", ["instructions", "model", "schema"])


class Drift(Scenarios):
    """Drift"""

    @changes
    async def test_drift_continue(self, world: World, change: str, caplog: pytest.LogCaptureFixture) -> None:
        """`on_drift="continue"` keeps the record, names the change and applies it from there"""
        keywords, words = await crash_then_change(world, change)
        await world.run(**keywords)
        assert (len(world.provider.answered), world.ran) == (5, ALL_FOUR)
        assert caplog.text.count(words) == 1
        live = world.provider.answered[2].conversation
        assert {
            "instructions": "Be firm." in live.instructions,
            "model": live.model in self.driver.model_names[1] and live.model not in self.driver.model_names[0],
            "schema": "archived" in live.tools["lookup"]["properties"],
        }[change]

    @changes
    async def test_drift_raise(self, world: World, change: str) -> None:
        """`on_drift="raise"` stops before any new step, and leaves the record whole"""
        keywords, words = await crash_then_change(world, change)
        with pytest.raises(DriftError, match=words):
            await world.run(**keywords, on_drift="raise")
        assert world.steps == 4
        await world.run(run_id="order-42", instructions="Be kind.", on_drift="raise")
        assert (len(world.provider.answered), world.ran) == (5, ALL_FOUR)

    @changes
    async def test_drift_rerun(self, world: World, change: str, caplog: pytest.LogCaptureFixture) -> None:
        """`on_drift="rerun"` goes live from the change, warns of finished tools, and survives its own crash"""
        keywords, words = await crash_then_change(world, change)
        await world.crash(6, world.run(**keywords, on_drift="rerun"))
        assert words in caplog.text
        assert "may run again: lookup, reserve" in caplog.text
        result = await world.run(**keywords, on_drift="raise")
        assert (len(world.provider.answered), world.ran) == (7, ALL_FOUR[:2] + ALL_FOUR)
        assert [r.args["order"] for r in world.last.results] == [e.args["order"] for e in world.executions[2:]]
        assert (result.usage.requests, result.usage.paid.requests) == (7, 4)

    async def test_recorded_call_to_a_lost_tool(self, world: World) -> None:
        """An unfinished call to a tool that is gone raises, unless told to rerun"""
        await world.crash(1, world.run(run_id="order-42"))
        world.script = calling("notify")
        with pytest.raises(DriftError, match="called `lookup`, which the agent no longer has"):
            await world.run(run_id="order-42", tools=[_ledger.notify])
        await world.run(run_id="order-42", tools=[_ledger.notify], on_drift="rerun")
        assert world.ran == ["notify"]
