"""Runs one generated agent in the bare SDK and through the adapter, and compares everything that can be seen."""

import contextlib
import difflib
import itertools
import json
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._generated.plan import draw_agent
from ..._world import World
from .trial import Trial


@contextlib.contextmanager
def explained(seed: int, description: Iterable[str]) -> Iterator[None]:
    """Add the seed, and a description of what was drawn from it, to any failure in the block."""
    try:
        yield
    except BaseException as error:  # `pytest.fail` raises no `Exception`.
        error.add_note("\n".join([f"Drawn from seed {seed}:", *description]))
        raise


async def compare_four_ways(worlds: Callable[[], World], seed: int, entry: str | None = None) -> None:
    """Run the agent of a seed bare, through the adapter, with a crash and a resume, and once more when finished.

    The way into the adapter is one of the driver's `entries`, or else `run_agent_result`.
    """
    rng, world = random.Random(seed), worlds()
    driver = world.driver
    plan = draw_agent(rng, driver.features)
    with explained(seed, plan.describe()):
        with world:
            await (bare := Trial(world, plan, entry)).attempt(bare=True)
        if bare.error and not bare.steps and plan.guardrails != "reject the input":
            raise bare.error  # The driver is broken. Four equal failures would prove nothing.

        with worlds() as world:
            await (uncrashed := Trial(world, plan, entry)).attempt()
            _require_same("the bare SDK", bare, "the adapter", uncrashed, driver.comparable_to_bare)
            if not bare.error:  # A run that raised is not finished, and its retry may ask the model again.
                await uncrashed.replay()
                _require_same("the bare SDK", bare, "the finished run's replay", uncrashed, driver.comparable_to_bare)

        if len(bare.steps) > 1:
            # Parallel calls start in any order. Sorting makes a seed always pick the same step.
            step, occurrence = rng.choice(sorted(_numbered(bare.steps)[1:]))
            interrupt = Trial.kill if rng.random() < 0.7 else Trial.cancel
            with worlds() as world:
                await interrupt(resumed := Trial(world, plan, entry), step, occurrence)
                await resumed.attempt()
            # The uncrashed run equals the bare one, and this comparison can leave less out of the requests.
            name = f"the resume after a {interrupt.__name__} before `{step}` number {occurrence}"
            _require_same("the uncrashed run", uncrashed, name, resumed, driver.comparable)


def _numbered(steps: list[str]) -> list[tuple[str, int]]:
    return [(step, steps[: place + 1].count(step)) for place, step in enumerate(steps)]


def _require_same(
    first_name: str, first: Trial, second_name: str, second: Trial, comparable: Callable[[dict[str, Any]], object]
) -> None:
    sides = first.seen(comparable, second), second.seen(comparable, first)
    if sides[0] != sides[1]:
        expected, got = (json.dumps(side, indent=1, sort_keys=True, default=repr).splitlines() for side in sides)
        lines = itertools.islice(difflib.unified_diff(expected, got, first_name, second_name, lineterm=""), 60)
        difference = "\n".join(line[:400] for line in lines)
        raise AssertionError(f"{second_name} differs from {first_name}:\n{difference}") from second.error or first.error
