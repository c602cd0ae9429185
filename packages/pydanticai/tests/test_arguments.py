"""Recording the arguments that the SDK has validated neither changes them nor loses a decision about them."""

import asyncio
import dataclasses
import datetime
import uuid
from collections.abc import Iterable

import pytest
from pydantic import BaseModel, Field, FilePath
from pydantic_ai import Agent, ApprovalRequired, RunContext, Tool

from flyteplugins.agents.core import jsonable
from flyteplugins.agents.core.testing import Call, Reply
from flyteplugins.agents.pydanticai import FlyteDurability

MODEL = "openai:gpt-5"


@dataclasses.dataclass(frozen=True)
class Line:
    amount: int
    at: datetime.datetime = dataclasses.field(default_factory=datetime.datetime.now)


class Refund(BaseModel):
    lines: list[Line]
    key: uuid.UUID = Field(default_factory=uuid.uuid4)


def refund_tool(kind, ran):
    async def flat(lines: list[Line], key: uuid.UUID = Field(default_factory=uuid.uuid4)) -> None:  # noqa: B008
        ran.append({"lines": lines, "key": key})

    async def model(refund: Refund) -> None:
        ran.append({"refund": refund})

    async def asking(ctx: RunContext, refund: Refund) -> None:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        ran.append({"refund": refund})

    function = {"parameter": flat, "model": model, "raised": asking}[kind]
    return Tool(function, name="refund", requires_approval=kind != "raised")


@pytest.mark.parametrize(
    ("kind", "answer"), [("parameter", "approve"), ("model", "approve"), ("raised", "approve"), ("model", "deny")]
)
async def test_generated_default_is_asked_about_once_and_runs_as_shown(world, turns, kind, answer):
    def attempt(**keywords):
        return world.run(tools=[refund_tool(kind, ran)], run_id="r", **keywords)

    ran, asked = [], []
    turns(Call("refund", {"lines": [{"amount": 5}]}))
    [request] = await world.waiting(first := asyncio.ensure_future(attempt()))
    first.cancel()
    await asyncio.wait([first])
    await world.command(answer, request["id"])
    await attempt(approval_callback=lambda *_: asked.append(True))
    assert (jsonable(ran), asked) == ([request["args"]] if answer == "approve" else [], [])


async def test_set_is_shown_in_an_order_that_every_process_shares(world, turns):
    async def tag(names: set[str]) -> None: ...

    names = list("hgfedcba")
    turns(Call("tag", {"names": names}))
    running = asyncio.ensure_future(world.run(tools=[Tool(tag, requires_approval=True)], run_id="r"))
    [request] = await world.waiting(running)
    await world.command("approve", request["id"])
    await running
    assert request["args"] == {"names": sorted(names)}


async def test_iterable_reaches_a_tool_and_an_output_function_unread(world, turns):
    sums = []

    async def add(numbers: Iterable[int], start: int) -> int:
        sums.append(sum(numbers, start))
        return sums[-1]

    turns(Call("add", {"numbers": [1, 2], "start": 0}), Call("final_result", {"numbers": [3, 4], "start": 0}))
    result = await world.run_with({"agent": Agent(MODEL, name="a", tools=[add], output_type=add), "run_id": "r"})
    assert (sums, result.output) == ([3, 7], 7)


async def test_sdks_own_run_keeps_its_generated_output(world, turns):
    turns(Call("final_result", {"lines": [{"amount": 5}]}))
    agent = Agent(MODEL, name="a", output_type=Refund, capabilities=[FlyteDurability(run_id="r")])
    assert (await agent.run("Refund.")).output == (await agent.run("Refund.")).output


async def test_answer_that_the_output_type_rejected_stays_rejected(world):
    class Report(BaseModel):
        path: FilePath
        summary: str

    def script(conversation):
        if conversation.turn == 2:
            path.touch()
        return Reply(calls=[Call("final_result", {"path": str(path), "summary": f"Turn {conversation.turn}."})])

    path, world.script = world.folder / "report.md", script
    for _ in range(2):
        assert (await world.run(tools=[], output_type=Report, run_id="r", on_drift="raise")).output.summary == "Turn 2."
