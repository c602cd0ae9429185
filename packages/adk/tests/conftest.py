import itertools
import runpy
from pathlib import Path

import pytest

from flyteplugins.agents.core.testing import World

DRIVERS = runpy.run_path(str(Path(__file__).with_name("test_conformance.py")))


@pytest.fixture
def worlds(tmp_path):
    """Makes worlds that share nothing."""
    numbers = itertools.count()
    return lambda driver="GeminiApi": World(DRIVERS[driver](), tmp_path / str(next(numbers)))


@pytest.fixture
def world(worlds):
    with worlds() as world:
        yield world


@pytest.fixture
def crash_everywhere(worlds):
    """Runs `keywords(world)` uncrashed, and with a crash before each step. Gives the uncrashed world and result.

    Requests and executions are compared as sets, since agents that run side by side have no order.
    """

    def facts(world, result):
        transcript = world.transcript()
        requests, executions = (sorted(map(repr, transcript[part])) for part in ("requests", "executions"))
        session = result.native
        events = [(event.author, event.actions.model_dump(exclude_defaults=True)) for event in session.events]
        return result.output, result.usage.total_tokens, session.state, events, requests, executions

    async def check(keywords):
        with worlds() as uncrashed:
            result = await uncrashed.run_with({**keywords(uncrashed), "run_id": "order-42"})
            expected = facts(uncrashed, result)
        assert (uncrashed.provider.refused, result.usage.requests) == ([], len(uncrashed.provider.answered))
        for step in range(1, uncrashed.steps):
            with worlds() as world:
                await world.crash(step, world.run_with({**keywords(world), "run_id": "order-42"}))
                resumed = await world.run_with({**keywords(world), "run_id": "order-42", "on_drift": "raise"})
                assert facts(world, resumed) == expected, f"after a crash at step {step}"
        return uncrashed, result

    return check
