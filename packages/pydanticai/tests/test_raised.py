"""What a tool has changed in `deps=` before it raises."""

import asyncio
import contextlib

import pytest
from pydantic_ai import Agent, ModelRetry, RunContext
from pydantic_ai.capabilities import Hooks

from flyteplugins.agents.core import UnstorableResultError
from flyteplugins.agents.core.testing import Call, _ledger
from flyteplugins.agents.pydanticai import FlyteDurability

MODEL = "openai:gpt-5"


async def book(ctx: RunContext[dict]) -> str:
    await _ledger.act_async("book")
    ctx.deps["log"].append("held")
    ctx.deps["seats"].pop()
    if len(ctx.deps["seats"]) == 2:
        raise ValueError("The card was declined.")
    return "Booked."


async def note(ctx: RunContext[dict]) -> str:
    ctx.deps["notes"] += 1
    return "Noted."


async def answer(ctx, *, error, **_):
    ctx.deps["log"].append(str(error))
    return "It failed."


async def ask_again(ctx, *, error, **_):
    raise ModelRetry(str(error))


async def try_again(ctx, *, args, handler, **_):
    with contextlib.suppress(ValueError):
        return await handler(args)
    return await handler(args)


async def catch(ctx, *, args, handler, **_):
    ctx.deps["began"] += 1
    try:
        return await handler(args)
    except ValueError:
        return "It failed."
    finally:
        ctx.deps["ended"] += 1


@pytest.mark.parametrize(
    ("hooks", "beside"),
    [
        ({"tool_execute_error": answer}, []),
        pytest.param({"tool_execute_error": answer}, [Call("note")], marks=pytest.mark.exhaustive),
        pytest.param({"tool_execute_error": ask_again}, [], marks=pytest.mark.exhaustive),
        pytest.param({"tool_execute": try_again}, [], marks=pytest.mark.exhaustive),
        pytest.param({"tool_execute": try_again}, [Call("note")], marks=pytest.mark.exhaustive),
        pytest.param({"tool_execute": catch}, [], marks=pytest.mark.exhaustive),
        pytest.param({"tool_execute": catch}, [Call("note")], marks=pytest.mark.exhaustive),
    ],
)
async def test_changes_of_a_tool_that_raised_come_back(world, turns, hooks, beside):
    async def final_deps(*capabilities):
        deps = {"log": [], "seats": [1, 2, 3], "notes": 0, "began": 0, "ended": 0}
        await Agent(MODEL, tools=[book, note], capabilities=[Hooks(**hooks), *capabilities]).run("Go.", deps=deps)
        return deps

    turns([Call("book"), *beside], "note")
    bare, ran = await final_deps(), world.ran
    await world.crash(world.steps + len(ran) + 2, final_deps(FlyteDurability(run_id="r")))
    for _ in range(2):
        assert (await final_deps(FlyteDurability(run_id="r")), world.ran) == (bare, ran * 2)


@pytest.mark.exhaustive
async def test_replay_stops_if_such_a_change_was_not_stored(world, turns):
    def load(ctx: RunContext[dict]) -> str:
        ctx.deps["rows"] = iter([1])
        raise ValueError("Half of it is missing.")

    turns("load")
    agent = Agent(MODEL, tools=[load], capabilities=[Hooks(tool_execute_error=answer), FlyteDurability(run_id="r")])
    await agent.run("Go.", deps={"log": []})
    with pytest.raises(UnstorableResultError, match=r"`load` changed `deps\.rows`"):
        await agent.run("Go.", deps={"log": []})


def racing(first):
    """Two tools for one turn. `first` names the one that acts first, and `fail` raises the first time that it runs."""
    events, failures = {"fail": asyncio.Event(), "work": asyncio.Event()}, [ConnectionError()]
    has_begun = asyncio.Event()

    async def act(ctx, name):
        if name == first:
            await has_begun.wait()
        else:
            has_begun.set()
            await events[first].wait()
        ctx.deps["log"].append(name)
        ctx.deps["count"] += 1
        events[name].set()

    async def fail(ctx: RunContext[dict]) -> str:
        await act(ctx, "fail")
        if failures:
            raise failures.pop()
        return "Done."

    async def work(ctx: RunContext[dict]) -> str:
        await act(ctx, "work")
        return "Done."

    return [fail, work]


@pytest.mark.exhaustive
async def test_retry_does_not_repeat_the_changes_of_a_call_that_raised_beside_another(world, turns):
    turns([Call("fail"), Call("work")])
    agent = Agent(MODEL, tools=racing("fail"), capabilities=[FlyteDurability(run_id="r")])
    with pytest.raises(ConnectionError):
        await agent.run("Go.", deps={"log": [], "count": 0})
    for _ in range(2):
        await agent.run("Go.", deps=(deps := {"log": [], "count": 0}))
        assert (sorted(deps["log"]), deps["count"]) == (["fail", "work"], 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("first", ["fail", "work"])
async def test_hooks_around_parallel_calls_end_as_they_first_did(world, turns, first):
    async def logged(ctx, *, call, args, handler, **_):
        ctx.deps["log"].append(f"before {call.tool_name}")
        try:
            return await handler(args)
        except ConnectionError:
            return "It failed."
        finally:
            ctx.deps["log"].append(f"after {call.tool_name}")
            ctx.deps["count"] += 10

    turns([Call("fail"), Call("work")])
    agent = Agent(MODEL, tools=racing(first), capabilities=[Hooks(tool_execute=logged), FlyteDurability(run_id="r")])
    await agent.run("Go.", deps=(live := {"log": [], "count": 0}))
    await agent.run("Go.", deps=(again := {"log": [], "count": 0}))
    assert (again, len(live["log"]), live["count"]) == (live, 6, 22)
