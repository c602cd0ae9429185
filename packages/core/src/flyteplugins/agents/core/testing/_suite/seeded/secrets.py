"""A deploy changes a value in `tool_context` while a run is down."""

import contextlib
import random
from collections.abc import Callable
from typing import Any

import pytest
from pydantic import SecretBytes, SecretStr

from ...._api import Context
from ...._errors import DriftError
from ... import _ledger
from ..._world import CrashedError, World, calling
from .four_ways import explained

SHAPES: dict[str, Callable[[str], Any]] = {
    "a SecretStr": SecretStr,
    "a SecretBytes": lambda text: SecretBytes(text.encode()),
    "a SecretStr in a dict": lambda text: {"user": "shop", "login": SecretStr(text)},
    "plain text": str,
}


async def check(world: World, seed: int) -> None:
    rng, used = random.Random(seed), list[object]()
    shape, crash = rng.choice([*SHAPES]), rng.randint(1, 4)
    # Without `run_id=`, a changed plain value makes a new run by design.
    in_task = rng.random() < 0.5 and shape != "plain text"
    old, new = SHAPES[shape]("the-old-password"), SHAPES[shape]("the-new-password")

    async def charge(order: str, access: Context[Any]) -> str:
        """Charge for an order."""
        receipt = await _ledger.act_async("charge", order=order)
        used.append(access)
        return receipt

    async def attempt(access: object) -> object:
        def start() -> Any:
            keywords = {
                "tool_context": {"tenant": "north", "access": access},
                "run_id": None if in_task else "order-42",
            }
            return world.attempt(world.run(tools=[charge], **keywords))

        return await (world.in_task(start) if in_task else start())

    place = "in a task" if in_task else "with a run_id"
    with explained(seed, [f"A run {place} crashes after {crash} steps.", f"A deploy changes {shape} in tool_context."]):
        world.script = calling("charge", "charge")
        world.crash_at(crash)
        with contextlib.suppress(CrashedError):
            await attempt(old)
        assert world.steps == crash
        if shape == "plain text":
            with pytest.raises(DriftError, match=r"(?s)access.*SecretStr"):
                await attempt(new)
            assert world.steps == crash
        else:
            await attempt(new)
            assert (used, len(world.provider.answered)) == ([old] * (crash // 2) + [new] * (2 - crash // 2), 3)
        assert b"-password" not in world.stored()
