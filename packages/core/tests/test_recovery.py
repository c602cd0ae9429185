"""No record traps a run: a retry takes back the turn at fault, but never a success or a decision."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from flyteplugins.agents.core import ExecutionContext, Runs, ToolError
from flyteplugins.agents.core.adapter import Answer, Call, Prompt, RunOptions, Tool, open_run


class RefusedError(Exception):
    pass


@pytest.fixture
def attempt():
    """Runs one turn that calls each tool. The SDK then refuses the answer if any call failed."""

    async def run(*tools, run_id="r", **options):
        calls = [Call(str(number), tool.name, {}) for number, tool in enumerate(tools)]

        async def ask():
            run.asked += 1
            return Answer(payload=None, calls=calls)

        keywords = {"options": RunOptions(run_id=run_id, **options), "bad_answer": (RefusedError,)}
        async with open_run(sdk="bare", name="a", input="", **keywords) as opened:
            await opened.branch().turn(Prompt(model="m"), ask)
            pairs = zip(calls, tools, strict=True)
            outcomes = [await opened.branch().call(call, lambda tool=tool: tool.invoke({})) for call, tool in pairs]
            if any(outcome.failed for outcome in outcomes):
                raise RefusedError
            return opened.finish("done", None).output

    run.asked = 0
    return run


@pytest.fixture
def stock():
    def stock(context: ExecutionContext) -> str:
        made.keys.append(context.idempotency_key)
        if made.down:
            raise ToolError("The warehouse is down.")
        return "7 left"

    made = Tool(stock)
    made.keys, made.down = [], True
    return made


async def test_failed_call_that_is_asked_for_again_keeps_its_key(attempt, stock):
    with pytest.raises(RefusedError):
        await attempt(stock)
    stock.down = False
    assert (await attempt(stock), attempt.asked) == ("done", 2)
    assert stock.keys == stock.keys[:1] * 2


async def test_turn_is_taken_back_twice_and_then_the_error_names_the_way_on(attempt, stock):
    for _ in range(4):
        with pytest.raises(RefusedError) as raised:
            await attempt(stock)
    assert (attempt.asked, len(stock.keys)) == (3, 3)
    assert "flyte agents fork r --at turn-1" in raised.value.__notes__[0]
    stock.down = False
    assert await attempt(stock, run_id=(await Runs().fork("r", "turn-1")).id) == "done"


async def test_success_beside_a_failure_is_not_repeated(attempt, stock):
    paid = []

    def pay() -> None:
        paid.append(1)

    with pytest.raises(RefusedError):
        await attempt(Tool(pay), stock)
    stock.down = False
    assert (await attempt(Tool(pay), stock), attempt.asked, paid) == ("done", 1, [1])


@pytest.mark.parametrize("option", [{"retry_safe": False}, {"requires_approval": True}], ids=["unsafe", "denied"])
async def test_decision_or_unsafe_call_is_never_taken_back(attempt, option):
    acted = []

    def pay() -> None:
        acted.append("paid")
        raise ToolError("No answer from the bank.")

    for _ in range(2):
        with pytest.raises(RefusedError) as raised:
            await attempt(Tool(pay, **option), approval_callback=lambda *_: acted.append("asked"))
    assert (attempt.asked, len(acted)) == (1, 1)
    assert "was decided on or is not retry-safe" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    ("error", "asked"), [(KeyError("#42"), 2), (ConnectionError(), 1), (RuntimeError(), 1)], ids=repr
)
async def test_call_that_keeps_raising_is_asked_again_only_if_its_arguments_may_be_why(attempt, error, asked):
    async def invoke(_):
        raise type(error)(*error.args)

    for _ in range(3):
        with pytest.raises(type(error)):
            await attempt(SimpleNamespace(name="stock", invoke=invoke))
    assert attempt.asked == asked


@pytest.mark.parametrize(("error", "asked"), [(AssertionError, 2), (PermissionError, 1)])
async def test_answer_that_a_check_keeps_failing_on_is_asked_again_or_the_error_names_the_way_on(error, asked):
    answers = []

    async def ask():
        answers.append(Answer(payload=None, text="An answer."))
        return answers[-1]

    async def attempt():
        async with open_run(sdk="bare", name="a", input="", options=RunOptions(run_id="r")) as opened:
            await opened.branch().turn(Prompt(model="m"), ask)
            raise error

    for _ in range(3):
        with pytest.raises(error) as raised:
            await attempt()
    notes = "".join(getattr(raised.value, "__notes__", ()))
    assert (len(answers), "flyte agents fork r --at turn-1" in notes) == (asked, asked == 1)


async def test_only_the_blamed_branch_is_asked_again():
    asked = []

    async def attempt(*, refuse):
        keywords = {"options": RunOptions(run_id="r"), "bad_answer": (RefusedError,)}
        async with open_run(sdk="bare", name="a", input="", **keywords) as opened:
            for name in ("planner", "sibling"):

                async def ask(name=name):
                    asked.append(name)
                    return Answer(payload=None, text="An answer.")

                await opened.branch(name).turn(Prompt(model="m"), ask)
            if refuse:
                opened.branch("planner").blame(error := RefusedError())
                raise error
            opened.finish(None, None)

    with pytest.raises(RefusedError):
        await attempt(refuse=True)
    await attempt(refuse=False)
    assert asked == ["planner", "sibling", "planner"]


def test_sync_tool_is_recorded_although_its_event_loop_is_shutting_down(call_tool):
    started, may_end, ran = threading.Event(), threading.Event(), []

    def charge() -> str:
        started.set()
        ran.append(may_end.wait(60))
        return "charged"

    async def end_when_cancelled():
        try:
            await asyncio.Future()
        finally:
            may_end.set()

    async def time_out():
        running, _ = [asyncio.ensure_future(work) for work in (call_tool(charge, run_id="r"), end_when_cancelled())]
        await asyncio.to_thread(started.wait, 60)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(time_out())
    assert (asyncio.run(call_tool(charge, run_id="r")).value, ran) == ("charged", [True])
