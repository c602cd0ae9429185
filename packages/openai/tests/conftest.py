import itertools
import runpy
from pathlib import Path

import agents
import pytest

from flyteplugins.agents.core.testing import World

conformance = runpy.run_path(str(Path(__file__).with_name("test_conformance.py")))
Responses = conformance["Responses"]


@pytest.fixture
def world(tmp_path):
    with World(Responses(), tmp_path / "world") as world:
        yield world


@pytest.fixture
def through():
    return conformance["through"]


@pytest.fixture(params=["Runner.run", pytest.param("Runner.run_streamed", marks=pytest.mark.exhaustive)])
def method(request):
    return request.param


@pytest.fixture
def like_bare(tmp_path, method, through):
    """Checks that `program(run, world)` does the same bare, crashed before each step and resumed, and replayed.

    `run` takes the arguments of `Runner.run`. The check returns the bare run's world and what its program returned.
    """
    numbers = itertools.count()

    def new_world(script):
        world = World(Responses(), tmp_path / str(next(numbers)))
        world.script = script
        return world

    def seen(world, value):
        requests = [world.driver.comparable_to_bare(exchange.body) for exchange in world.provider.answered]
        return world.provider.refused, [(one.tool, one.args) for one in world.executions], value, requests

    async def check(program, script, *, replay=True, **options):
        def durable(world):
            ids = itertools.count()
            return program(lambda *a, **k: through(method, *a, run_id=f"run-{next(ids)}", **options, **k), world)

        with new_world(script) as bare:
            value = await program(lambda *a, **k: through(method, *a, agents.Runner, **k), bare)
        for step in range(bare.steps):
            with new_world(script) as world:
                await world.crash(step, durable(world))
                assert seen(world, await durable(world)) == seen(bare, value), f"after a crash at step {step}"
                if replay and step == 0:
                    assert seen(world, await durable(world)) == seen(bare, value), "in a replay"
        return bare, value

    return check
