"""The test kit's own crashes are reliable on a busy machine."""

import asyncio
import threading

import flyte.errors
import pytest

from flyteplugins.agents.core.testing import World, _ledger


async def test_crashed_step_is_refused_even_if_the_attempt_ends_first(tmp_path):
    ended, calls = threading.Event(), []

    async def attempt():
        kill = world._kill
        world._kill = lambda: (kill(), ended.wait(60))  # As if the thread that crashes it then got no processor time.
        calls.append(asyncio.ensure_future(_ledger.lookup("42")))
        await asyncio.wait(calls)

    with World(None, tmp_path) as world:
        await world.crash(0, attempt())
        ended.set()
        with pytest.raises(flyte.errors.RuntimeSystemError, match="crashed"):
            await calls[0]
        assert world.ran == []
