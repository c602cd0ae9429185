"""A deploy changes an agent's tools while a run is down."""

import random
from typing import Any

import pytest

from ...._errors import DriftError, OutcomeUnknownError
from ... import _ledger
from ..._world import World, calling
from .four_ways import explained


async def check(world: World, seed: int) -> None:
    rng = random.Random(seed)
    deploy = rng.choice(["removes", "removes", "adds", "moves to the front", "sets retry_safe=False on"])
    tools: list[Any] = [_ledger.lookup, _ledger.reserve]
    calls = [rng.choice(tools).__name__ for _ in range(rng.randint(2, 3))]
    crash = rng.randint(1, 2 * len(calls))
    begun = calls[: (crash + 1) // 2]
    interrupted = begun[-1] if crash % 2 else None
    name = rng.choice(begun)
    target = getattr(_ledger, name)
    others = [tool for tool in tools if tool is not target]
    deployed = {
        "removes": others,
        "adds": [_ledger.notify, *tools],
        "moves to the front": [target, *others],
        "sets retry_safe=False on": [world.driver.adapter.tool(target, retry_safe=False), *others],
    }[deploy]
    changed = "notify" if deploy == "adds" else name
    story = [f"The model calls {calls}.", f"The run crashes after {crash} steps.", f"A deploy {deploy} `{changed}`."]

    with explained(seed, story):
        world.script = calling(*calls)
        await world.crash(crash, world.run(tools=tools, run_id="order-42"))
        if deploy == "removes":  # A model calls only the tools that it is offered.
            calls = begun + [call for call in calls[len(begun) :] if call != name]
            world.script = calling(*calls)
        retry = world.run(tools=deployed, run_id="order-42")
        if interrupted == name and deploy == "removes":
            with pytest.raises(DriftError, match=f"(?s)`{name}`.*rerun"):
                await retry
            assert world.steps == crash
        elif interrupted == name and deploy.startswith("sets"):
            with pytest.raises(OutcomeUnknownError, match=f"(?s)`{name}`.*flyte agents resolve"):
                await retry
            assert world.steps == crash
        else:
            await retry
            assert (world.ran, len(world.provider.answered)) == (calls, len(calls) + 1)
            for result, execution in zip(world.last.results, world.executions, strict=True):
                assert f"done: {execution.args['order']}" in result.text
