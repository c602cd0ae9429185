"""A deploy inserts a step in a pipeline while a run is down."""

import functools
import operator
import random
from typing import Any

from ...._api import S, step
from ...._errors import DriftError
from ... import _ledger
from ..._provider import Conversation, Reply
from ..._world import World
from .four_ways import explained

KINDS = ("function", "function", "agent", "guard")


async def notify(to: str) -> str:
    await _ledger.act_async("notify", to=to)
    return f"Reached {to}"


def _answer(conversation: Conversation) -> Reply:
    return Reply(text=f"Reached {conversation.prompts[-1]}")


async def check(world: World, seed: int) -> None:
    rng, checked = random.Random(seed), list[str]()
    old = [(rng.choice(KINDS), f"old{number}") for number in range(rng.randint(1, 3))] + [("function", "last")]
    # Steps of one kind have the same name, which is when one could be given another's record.
    inserted = (rng.choice(old)[0], "new")
    new = old.copy()
    new.insert(rng.randrange(len(old)), inserted)
    crash = rng.randrange(sum(kind != "guard" for kind, _ in old))

    def old_guard(state: dict[str, Any]) -> bool:
        return True

    def new_guard(state: dict[str, Any]) -> bool:
        checked.append("new")
        return True

    def build(kind: str, label: str) -> Any:
        if kind == "guard":
            return S.guard(new_guard if label == "new" else old_guard)
        if kind == "function":
            return step(notify, to=label, writes="reached") >> S.rename(reached=label)
        keywords = world.driver.built(world.driver.model_names[0])
        return step(world.driver.adapter.run_agent, label, writes="reached", **keywords) >> S.rename(reached=label)

    async def run(steps: list[tuple[str, str]]) -> Any:
        pipeline = functools.reduce(operator.rshift, [build(*each) for each in steps])
        return await pipeline.run(state={}, run_id="order-42")

    def acted() -> list[str]:
        asked = [exchange.conversation.prompts[-1] for exchange in world.provider.answered]
        return sorted([*asked, *(execution.args["to"] for execution in world.executions)])

    with explained(seed, [f"The pipeline {old} crashes after {crash} steps.", f"A deploy makes it {new}."]):
        world.script = _answer
        await world.crash(crash, run(old))
        try:
            state = await run(new)
        except DriftError as error:
            stopped = str(error)
        else:
            labels = sorted(label for kind, label in new if kind != "guard")
            assert (state, acted()) == ({label: f"Reached {label}" for label in labels}, labels)
            assert checked == (["new"] if inserted[0] == "guard" else [])
            return
        assert "rerun" in stopped or "name=" in stopped, "The error must say how to go on."
        assert len(acted()) == len(set(acted()))
