"""Checks for the adapters' own tests of hooks, and of tools that come and go."""

from collections.abc import Callable

import pytest

from ..._errors import DriftError
from .._driver import Keywords
from .._world import World, calling

# What a hook under test says in place of a result or an answer.
DECIDED = "Decided by the hook."


async def check_decision_stands(world: World, build: Callable[[bool], Keywords], ran: list[str]) -> None:
    """Check that a hook that changes its mind, either way, changes nothing in a replay.

    `build` makes an agent with the tools `lookup` and `reserve`, and is told whether its hook steps in. If it does,
    only the tools in `ran` run, and the model or the caller is given `DECIDED`.
    """
    world.script = calling("lookup", "reserve")
    for steps_in in (True, False):
        executions, requests = len(world.ran), len(world.provider.answered)
        first = await world.run_with({**build(steps_in), "run_id": f"order-{steps_in}"})
        shown = [first.output, *(exchange.body for exchange in world.provider.answered[requests:])]
        assert (DECIDED in repr(shown)) == steps_in
        assert world.ran[executions:] == (ran if steps_in else ["lookup", "reserve"])
        steps = world.steps
        # With "raise", any message that differs from the recorded run's is an error.
        again = await world.run_with({**build(not steps_in), "run_id": f"order-{steps_in}", "on_drift": "raise"})
        assert (again.output, world.steps) == (first.output, steps)


async def check_unfinished_call_can_be_blocked(world: World, build: Callable[[bool], Keywords]) -> None:
    """`build` is as above, and its hook blocks `lookup`."""
    world.script = calling("lookup", "reserve")
    await world.crash(1, world.run_with({**build(False), "run_id": "order-42"}))
    await world.run_with({**build(True), "run_id": "order-42"})
    assert (world.ran, len(world.provider.answered)) == (["reserve"], 3)
    assert DECIDED in world.last.results[0].text


async def check_tool_that_is_gone(world: World, build: Callable[[bool], Keywords], *, ran: bool = True) -> None:
    """Check that only an unfinished call needs its tool. `build` is told whether to offer `lookup` beside `reserve`.

    Without `ran`, a hook answers each call to `lookup` with `DECIDED`.
    """
    world.script = calling("lookup", "reserve")
    if ran:
        await world.crash(1, world.run_with({**build(True), "run_id": "order-42"}))
        with pytest.raises(DriftError, match=r"(?s)`lookup`.*rerun"):
            await world.run_with({**build(False), "run_id": "order-42"})
    await world.crash(1 + ran, world.run_with({**build(True), "run_id": "order-42"}))
    await world.run_with({**build(False), "run_id": "order-42"})
    assert (world.ran, len(world.provider.answered)) == (["lookup"] * ran + ["reserve"], 3)
    assert ("lookup #1 done" if ran else DECIDED) in world.last.results[0].text
    assert "lookup" not in world.last.tools


async def check_unknown_tool_stays_unknown(world: World, build: Callable[[bool], Keywords]) -> None:
    """Check that a call that was refused, as its tool was not offered yet, does not run in a replay."""
    world.script = calling("lookup", "reserve")
    await world.crash(3, world.run_with({**build(False), "run_id": "order-42"}))
    await world.run_with({**build(True), "run_id": "order-42"})
    assert (world.ran, len(world.provider.answered)) == (["reserve"], 3)
