"""A sync tool's thread runs on after its run is cancelled."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

import flyte
import pytest

from ... import ExecutionContext
from .. import _ledger
from .._world import World
from .base import Scenarios, once

env = flyte.TaskEnvironment("conformance_timeouts")


async def cancel_and_retry(
    world: World, caplog: pytest.LogCaptureFixture, make: Callable[[Callable[[], str]], Any], **keywords: Any
) -> list[bool]:
    """Cancel a run in a sync tool, and retry it at once. Return whether each execution overlapped with another."""
    started, may_end, running, overlaps = threading.Event(), threading.Event(), threading.Lock(), []

    def charge() -> str:
        """Charge."""
        overlaps.append(running.locked())
        with running:
            started.set()
            may_end.wait(60)
            return _ledger.act("charge")

    async def both() -> None:
        first = asyncio.ensure_future(world.run(tools=tools, **keywords))
        await asyncio.to_thread(started.wait, 60)
        first.cancel()
        await asyncio.wait([first])
        retry = asyncio.ensure_future(world.run(tools=tools, **keywords))
        await asyncio.to_thread(world.wait_until, lambda: "is waiting for a sync tool" in caplog.text or overlaps[1:])
        may_end.set()
        await retry

    world.script, tools = once("charge"), [make(charge)]
    await world.in_task(both)
    assert len(world.provider.answered) == 2
    return overlaps


class Timeouts(Scenarios):
    """Timeouts"""

    @pytest.mark.parametrize("make", [lambda func: func, env.task], ids=["function", "task"])
    async def test_sync_tool_outlasts_a_cancelled_run(self, world: World, make: Any, caplog: Any) -> None:
        """A sync tool that a cancelled run leaves running has its result recorded, and runs once"""
        assert await cancel_and_retry(world, caplog, make) == [False]

    async def test_retry_waits_for_a_cancelled_sync_tool(self, world: World, caplog: Any) -> None:
        """A sync tool that was told of the cancellation runs again only after it has returned"""

        def make(func: Callable[[], str]) -> Any:
            def charge(context: ExecutionContext) -> str:
                """Charge."""
                return func()

            return charge

        assert await cancel_and_retry(world, caplog, make) == [False, False]
