"""A decision is final, and the open requests are exactly those that a run is waiting for."""

import asyncio
import uuid

import pydantic
import pytest

from flyteplugins.agents.core import Runs, S, ToolError, step, tool
from flyteplugins.agents.core.adapter import Tool
from flyteplugins.agents.core.native import stream_agent


@pytest.fixture
def ran():
    return []


@pytest.fixture
def refund(ran):
    def refund(text: str = "7") -> str:
        ran.append(text)
        return "refunded"

    return refund


async def left_waiting(work):
    """Interrupt a run once it waits for approval, and return its request."""
    running = asyncio.ensure_future(work)
    while not (waits := await Runs().waits()):
        assert not (await asyncio.wait([running], timeout=0.01))[0], running.result()
    running.cancel()
    await asyncio.wait([running])
    return waits[0]


async def test_denial_travels_with_an_export(call_tool, refund, ran, tmp_path, monkeypatch):
    request = await left_waiting(call_tool(Tool(refund, requires_approval=True), run_id="r"))
    await Runs().deny(request.id)
    exported = await Runs().export("r")
    monkeypatch.setenv("FLYTE_AGENTS_HOME", str(tmp_path / "elsewhere"))
    await Runs().import_(exported)
    assert ((await call_tool(refund, run_id="r")).failed, ran) == (True, [])


@pytest.mark.parametrize("recorded", [False, True])
async def test_denial_travels_with_a_fork(call_tool, refund, ran, recorded):
    request = await left_waiting(call_tool(Tool(refund, requires_approval=True), run_id="r"))
    await Runs().deny(request.id)
    if recorded:
        await call_tool(refund, run_id="r")
    fork = await Runs().fork("r", "turn-1/call-1")
    assert ((await call_tool(refund, run_id=fork.id)).failed, ran) == (True, [])


async def test_fork_asks_an_open_request_for_itself(call_tool, refund, ran):
    request = await left_waiting(call_tool(Tool(refund, requires_approval=True), run_id="r"))
    fork = await Runs().fork("r", "turn-1/call-1")
    await Runs().approve(request.id)
    outcome = await call_tool(refund, run_id=fork.id, approval_callback=lambda *_: False)
    assert (outcome.failed, ran) == (True, [])


async def test_denial_in_a_nested_run_travels_with_a_fork(call_tool, refund, ran):
    async def delegate() -> bool:
        return (await call_tool(inner)).failed

    inner = Tool(refund, requires_approval=True)
    request = await left_waiting(call_tool(delegate, run_id="r"))
    await Runs().deny(request.id)
    inner, fork = refund, await Runs().fork("r", "turn-1/call-1")
    assert ((await call_tool(delegate, run_id=fork.id)).value, ran) == (True, [])


async def test_denial_outlasts_a_rerun_of_its_turn(call_tool, refund, ran):
    request = await left_waiting(call_tool(Tool(refund, requires_approval=True), run_id="r"))
    await Runs().deny(request.id)
    assert ((await call_tool(refund, input="Another.", run_id="r", on_drift="rerun")).failed, ran) == (True, [])


@pytest.mark.parametrize(("shown", "later"), [({"a": 10}, {"b": 5000}), (["old", "new"], ["new", "old"])])
async def test_any_change_within_a_default_is_a_new_question(call_tool, shown, later):
    def moving(default):
        def move(what: dict | list = default) -> None:
            return None

        return Tool(move, requires_approval=True)

    await Runs().approve((await left_waiting(call_tool(moving(shown), run_id="r"))).id)
    assert (await call_tool(moving(later), run_id="r", approval_callback=lambda *_: False)).failed


async def test_denied_step_of_a_pipeline_never_runs(refund, ran):
    request = await left_waiting((S.set(text="7") >> step(tool(refund, requires_approval=True))).run(run_id="r"))
    await Runs().deny(request.id)
    with pytest.raises(ToolError, match="denied"):
        await (S.set(text="7") >> step(refund)).run(run_id="r", on_drift="continue")
    assert ran == []


async def test_new_optional_parameter_is_no_new_question(call_tool, refund):
    def newer(text: str = "7", note: str = "") -> str:
        return "refunded"

    request = await left_waiting(call_tool(Tool(refund, requires_approval=True), run_id="r"))
    await Runs().approve(request.id)
    gated = Tool(newer, name="refund", requires_approval=True)
    assert (await call_tool(gated, run_id="r", approval_callback=lambda *_: False)).value == "refunded"


async def test_call_runs_with_the_generated_default_that_was_shown(call_tool):
    class Payment(pydantic.BaseModel):
        reference: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex)

    def pay(payment: Payment) -> str:
        return payment.reference

    gated = Tool(pay, requires_approval=True)
    request = await left_waiting(call_tool(gated, {"payment": {}}, run_id="r"))
    await Runs().approve(request.id)
    assert (await call_tool(gated, {"payment": {}}, run_id="r")).value == request.args["payment"]["reference"]


async def test_request_can_be_answered_when_it_is_announced(desk, refund, ran):
    async for event in stream_agent("7", agent=desk(tool(refund, requires_approval=True)), run_id="r"):
        if event.type == "approval_request":
            await Runs().approve(event.data["id"])
    assert ran == ["7"]


async def test_request_that_a_rerun_abandons_is_closed(call_tool, refund):
    await left_waiting(call_tool(Tool(refund, requires_approval=True), run_id="r"))
    await call_tool(refund, input="Another.", run_id="r", on_drift="rerun")
    assert await Runs().waits() == []
