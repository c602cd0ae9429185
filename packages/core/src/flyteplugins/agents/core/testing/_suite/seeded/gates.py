"""A deploy changes an approval gate, or the tool behind it, while a run is down."""

import asyncio
import contextlib
import random
from collections.abc import Callable
from typing import Any

from ...._inspect.runs import Runs
from ... import _ledger
from ..._generated.agent import named
from ..._world import CrashedError, World, calling
from .four_ways import explained

REMOVES_THE_GATE = ("drops the gate", "loosens the gate", "passes a callback that approves everything")
CHANGES_THE_TOOL = ("changes a default", "adds an optional parameter")
ADDS_THE_GATE = "adds the gate"


def _pay(deploy: str) -> Callable[..., Any]:
    async def pay(order: str, amount: int = 5000 if deploy == "changes a default" else 10) -> str:
        return await _ledger.act_async("pay", order=order, amount=amount)

    async def pay_with_note(order: str, amount: int = 10, note: str = "") -> str:
        return await pay(order, amount)

    return named(pay_with_note if deploy == "adds an optional parameter" else pay, "pay", {})


class _Approver:
    """Answers as a person or as a callback, and remembers each decision by the order and amount that were shown."""

    def __init__(self) -> None:
        self.decisions: dict[tuple[str, int], bool] = {}

    def decide(self, args: dict[str, Any], approved: bool) -> bool:
        shown = args["order"], args["amount"]
        assert shown not in self.decisions, f"The approver was asked twice about {shown}."
        self.decisions[shown] = approved
        return approved

    async def answer(self, request: dict[str, Any], approved: bool) -> None:
        await (Runs().approve if self.decide(request["args"], approved) else Runs().deny)(request["id"])


async def check(world: World, seed: int) -> None:
    rng, approver = random.Random(seed), _Approver()
    deploy = rng.choice([*REMOVES_THE_GATE, *REMOVES_THE_GATE, *CHANGES_THE_TOOL, "changes a default", ADDS_THE_GATE])
    answer, later_answer = rng.choice([False, False, True, None]), rng.random() < 0.5
    answer = True if deploy in CHANGES_THE_TOOL and rng.random() < 0.5 else answer
    answer = bool(answer) if deploy.startswith("passes") else answer  # It would race with the person who is asked.
    calls = ["lookup"] * rng.randint(0, 1) + ["pay"] + ["reserve"] * rng.randint(0, 1)
    crash = rng.randint(1, 2 * len(calls))
    world.script = calling(*calls)

    def keywords(deploy: str, gate: Any) -> dict[str, Any]:
        pay = world.driver.adapter.tool(_pay(deploy), requires_approval=gate)
        return {"tools": [_ledger.lookup, _ledger.reserve, pay], "run_id": "order-42"}

    verdict = {True: "approved", False: "denied", None: "left open"}[answer]
    story = f"The run dies while `pay` waits, and the request is {verdict}."
    story = f"The run crashes after {crash} steps." if deploy == ADDS_THE_GATE else story
    with explained(seed, [f"The model calls {calls}.", story, f"A deploy {deploy}. Later answers: {later_answer}."]):
        if deploy == ADDS_THE_GATE:
            await world.crash(crash, world.run(**keywords("", False)))
        else:
            first = asyncio.ensure_future(world.attempt(world.run(**keywords("", True))))
            (request,) = await world.waiting(first)
            world.crash_now()
            with contextlib.suppress(CrashedError):
                await first
            if answer is not None:
                await approver.answer(request, answer)
        paid_before = _payments(world)

        gate = {"drops the gate": False, "loosens the gate": lambda args: args["amount"] > 100}.get(deploy, True)
        callback = (lambda _, args: approver.decide(args, True)) if deploy.startswith("passes") else None
        async for event in world.stream(**keywords(deploy, gate), approval_callback=callback):
            if event.type == "approval_request" and not callback:
                for request in await world.approvals():
                    await approver.answer(request, later_answer)

        amount = 5000 if deploy == "changes a default" else 10
        approved = [shown for shown, yes in approver.decisions.items() if yes and shown[1] == amount]
        assert _payments(world) == (paid_before or approved), f"The decisions were {approver.decisions}."
        assert bool(approver.decisions) != bool(paid_before), "Exactly the unfinished call needs a decision."
        if deploy == "changes a default" and answer:
            assert len(approver.decisions) == 2, "A changed value is a new question."
        assert [name for name in world.ran if name != "pay"] == [name for name in calls if name != "pay"]
        assert (len(world.provider.answered), await world.approvals()) == (len(calls) + 1, [])


def _payments(world: World) -> list[tuple[str, int]]:
    return [(run.args["order"], run.args["amount"]) for run in world.executions if run.tool == "pay"]
