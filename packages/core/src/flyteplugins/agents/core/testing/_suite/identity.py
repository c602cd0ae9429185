"""Which records a run gets, and that it has them to itself."""

import asyncio
import contextlib
import itertools
import re
import sys
import threading
from typing import Any

import pytest

from ... import DriftError, RunConflictError, durable_step
from ..._run.notices import warn_unstored
from .. import _ledger
from .._provider import Call, Conversation, Failure, Reply
from .._world import PROMPT, CrashedError, World, calling
from .base import ALL_FOUR, Scenarios, echo


def delegating(conversation: Conversation) -> Reply:
    """The outer agent calls `delegate` twice; an inner one, which has `lookup`, calls that."""
    if "delegate" not in conversation.tools:
        return calling("lookup")(conversation)  # type: ignore[return-value]
    return Reply(calls=[Call("delegate", {"order": "7"})]) if len(conversation.results) < 2 else Reply(text="Done.")


class Identity(Scenarios):
    """Finding the run again"""

    async def test_finished_run_replays_and_says_so(self, world: World, caplog: pytest.LogCaptureFixture) -> None:
        """A finished run replays to the same answer, and says so"""
        first = await world.in_task(world.run)
        assert "already finished" not in caplog.text
        second = await world.in_task(world.run)
        assert (second.output, second.run_id, second.usage.paid.requests) == (first.output, first.run_id, 0)
        assert (len(world.provider.answered), world.ran) == (5, ALL_FOUR)
        assert "already finished" in caplog.text

    async def test_each_part_of_the_identity_counts(self, world: World) -> None:
        """Another Flyte run, agent name, input or occurrence is another run"""
        world.script = echo

        async def four() -> list[str]:
            runs = [world.run("a"), world.run("a"), world.run("b"), world.run("a", name="other")]
            return [(await run).output for run in runs]

        first, again, elsewhere = [await world.in_task(four, name=name) for name in ("x", "x", "y")]
        assert first == again
        assert len({*first, *elsewhere}) == len(world.provider.answered) == 8

    async def test_unnamed_run_says_how_to_resume(self, world: World, caplog: pytest.LogCaptureFixture) -> None:
        """An unnamed local run prints the name that resumes it"""
        world.crash_at(4)
        with pytest.raises(CrashedError):
            await world.in_task(lambda: world.attempt(world.run()), name=None)
        (name,) = re.findall(r"flyte run --local --name (\S+)", caplog.text)
        await world.in_task(world.run, name=name)
        assert (len(world.provider.answered), world.ran) == (5, ALL_FOUR)

    async def test_run_id_holds_across_flyte_runs(self, world: World) -> None:
        """`run_id=` holds across Flyte runs and plain scripts, and takes the id of any run"""
        world.crash_at(4)
        with pytest.raises(CrashedError):
            await world.in_task(lambda: world.attempt(world.run(run_id="order-42")), name="monday")
        resumed = await world.in_task(lambda: world.run(run_id="order-42"), name="tuesday")
        assert (await world.run(run_id="order-42")).output == resumed.output
        assert (len(world.provider.answered), world.ran) == (5, ALL_FOUR)

        derived = await world.in_task(world.run)
        assert (await world.run(run_id=derived.run_id)).output == derived.output
        assert len(world.provider.answered) == 10

    async def test_run_id_refuses_another_input(self, world: World) -> None:
        """Another input under one `run_id=` raises, unless told to rerun"""
        world.script = echo
        await world.run("first", run_id="order-42")
        with pytest.raises(DriftError, match="'order-42' was recorded with another input"):
            await world.run("second", run_id="order-42")
        redone = await world.run("second", run_id="order-42", on_drift="rerun")
        assert redone.output.startswith("second")
        assert (await world.run("second", run_id="order-42")).output == redone.output
        assert len(world.provider.answered) == 2

    async def test_no_identity_warns_once(self, world: World, caplog: pytest.LogCaptureFixture) -> None:
        """Outside a task and without `run_id=`, nothing is stored and one warning says so"""
        world.script = echo
        warn_unstored.cache_clear()
        assert (await world.run()).output != (await world.run()).output
        assert caplog.text.count("Steps are not being stored") == 1
        assert not world.journal.exists()

    @pytest.mark.parametrize("kind", ["function", "task"])
    async def test_runs_inside_a_tool_are_numbered_under_its_call(self, world: World, kind: str) -> None:
        """A run or `durable_step` inside a tool belongs to that call"""

        async def delegate(order: str) -> str:
            """Ask a colleague."""
            step = await durable_step("same key", lambda: _ledger.act_async("step"))
            return f"{step} {(await world.run('Check it.', tools=[_ledger.lookup])).output}"

        world.script = delegating
        tools = [delegate if kind == "function" else _ledger.env.task(delegate)]
        # The second call's nested run crashes before its last turn. Were it numbered in the task, it would now be the
        # task's first, and take the first call's records.
        world.crash_at(9)
        result = await world.in_task(lambda: world.attempt(world.run(tools=tools)), retries=1)
        assert world.ran == ["step", "lookup", "step", "lookup"]
        assert len({result.text for result in world.last.results}) == 2
        assert (result.usage.requests, result.usage.paid.requests, len(world.provider.answered)) == (7, 2, 7)

    async def test_try_loop_resumes(self, world: World) -> None:
        """A run that raised is resumed by calling it again"""
        script = world.script
        world.script = lambda c: Failure(400) if len(c.results) == 2 else script(c)

        async def twice() -> None:
            with pytest.raises(Exception, match="scripted failure"):
                await world.run()
            world.script = script
            await world.run()

        await world.in_task(twice)
        assert (len(world.provider.answered), world.ran) == (5, ALL_FOUR)

    async def test_concurrent_runs_keep_their_own_records(self, world: World) -> None:
        """Concurrent runs keep their own records, whatever order they start in"""
        world.script = echo

        async def together(prompts: str) -> list[str]:
            return sorted(result.output for result in await asyncio.gather(*map(world.run, prompts)))

        first = await world.in_task(lambda: together("abcc"))
        assert await world.in_task(lambda: together("cbca")) == first
        assert [output[0] for output in first] == list("abcc")
        assert len(world.provider.answered) == 4

    async def test_overlapping_lookalikes_raise(self, world: World) -> None:
        """Overlapping runs that differ only in another argument raise"""
        world.script = echo

        async def both(*names: str) -> list[Any]:
            runs = [world.run(name=name, instructions=text) for name, text in zip(names, "xy", strict=True)]
            return list(await asyncio.gather(*runs, return_exceptions=True))

        for error in await world.in_task(lambda: both("same", "same")):
            assert isinstance(error, RunConflictError)
            assert re.search("differ in instructions.*name= or run_id=", str(error))
        await world.in_task(lambda: both("one", "other"))
        assert len(world.provider.answered) == 2

    async def test_unsteady_input_warns(self, world: World, caplog: pytest.LogCaptureFixture) -> None:
        """Starting afresh beside a run that an earlier attempt left warns"""
        clock = itertools.count()
        world.crash_at(2)
        await world.in_task(lambda: world.attempt(world.run(f"It is {next(clock)} o'clock.")), retries=1)
        assert len(re.findall("afresh.*run_id=", caplog.text)) == 1

    async def test_second_process_fails_while_the_first_lives(self, world: World) -> None:
        """A second live process on one run fails, and takes over once the first is dead"""
        holding, tried = threading.Event(), threading.Event()
        world.crash_when(lambda _: world.steps == 2 and not holding.set() and tried.wait())  # type: ignore[func-returns-value]
        first = asyncio.ensure_future(world.process(sys.executable, "app.py", "order-42"))
        try:
            await asyncio.to_thread(world.wait_until, lambda: holding.is_set() or first.done())
            with pytest.raises(RunConflictError, match="'order-42' is already running"):
                await world.run(PROMPT, run_id="order-42")
        finally:
            tried.set()
            with contextlib.suppress(TimeoutError):
                await first
        await world.run(PROMPT, run_id="order-42")
        assert (len(world.provider.answered), world.ran) == (5, ALL_FOUR)
