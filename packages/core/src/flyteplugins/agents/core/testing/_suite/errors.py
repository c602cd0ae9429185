"""Which failures the model hears of, and which fail the attempt."""

import asyncio
from datetime import timedelta
from typing import Any

import flyte
import flyte.errors
import pytest

from ... import DriftError, RunResult, ToolError, ToolTaskError
from .. import _ledger
from .._provider import Call, Conversation, Failure, Reply
from .._world import World
from .base import ALL_FOUR, Scenarios, echo, in_turns, once
from .running import Verdict

env = flyte.TaskEnvironment("conformance_errors")
retrying = env.task(retries=flyte.RetryStrategy(count=3, backoff=flyte.Backoff(base=timedelta(0))))


class Errors(Scenarios):
    """Errors"""

    @pytest.mark.parametrize("kind", ["sdk", "ours"])
    async def test_error_meant_for_the_model_is_not_retried(self, world: World, kind: str) -> None:
        """An error meant for the model runs a task with retries once, and replays as the same text"""

        @retrying
        async def pay() -> str:
            """Pay."""
            await _ledger.act_async("pay")
            raise self.driver.model_error("Ask for the IBAN.") if kind == "sdk" else ToolError("Ask for the IBAN.")

        world.script = once("pay")
        world.crash_at(2)
        await world.in_task(lambda: world.attempt(world.run(tools=[pay])), retries=1)
        live, replayed = (exchange.conversation.results[0].text for exchange in world.provider.exchanges[1:])
        assert "Ask for the IBAN." in live
        assert (replayed, world.ran) == (live, ["pay"])

    @pytest.mark.parametrize(("kind", "runs"), [("function", 1), ("task", 4)])
    async def test_exception_from_a_body_is_an_outcome(self, world: World, kind: str, runs: int) -> None:
        """Any other exception uses up the task's retries, goes to the model, and is recorded"""

        async def pay() -> str:
            """Pay."""
            await _ledger.act_async("pay")
            raise KeyError("no such account")

        world.script = once("pay")
        for _ in range(2):
            await world.in_task(lambda: world.run(tools=[pay if kind == "function" else retrying(pay)]))
        assert "KeyError: 'no such account'" in world.last.results[0].text
        assert (world.ran, len(world.provider.answered)) == (["pay"] * runs, 2)

    async def test_provider_error_fails_the_attempt(self, world: World) -> None:
        """A provider's error fails the attempt, is not recorded, and the retry goes on from there"""
        script, outages = world.script, [Failure(400, "scripted failure with sk-secret")]
        world.script = lambda c: outages[0] if outages and len(c.results) == 3 else script(c)

        async def attempt() -> RunResult[Any]:
            try:
                return await world.run()
            finally:
                outages.clear()  # Only now, since an SDK may ask again by itself.

        result = await world.in_task(attempt, retries=1)
        assert (len(world.provider.answered), world.ran, result.usage.replayed.requests) == (5, ALL_FOUR, 3)
        assert b"sk-secret" not in world.stored()

    async def test_lost_task_fails_the_attempt_and_lets_others_finish(self, world: World) -> None:
        """An infrastructure fault fails the attempt, after the calls beside it have finished"""
        lost, groups = asyncio.Event(), []

        @env.task
        async def fragile() -> str:
            """Work on a node that goes away."""
            groups.append(flyte.ctx().action.name)
            if not lost.is_set():
                lost.set()
                raise flyte.errors.RuntimeSystemError("NodeLost", "The node went away.")
            return "fine"

        async def slow() -> str:
            """Act, and answer late."""
            receipt = await _ledger.act_async("slow")
            await asyncio.sleep(0.3)
            return receipt

        world.script = in_turns([Call("slow"), Call("fragile")])
        with pytest.raises(ToolTaskError, match=r"`fragile` failed \(NodeLost\)"):
            await world.in_task(lambda: world.run(tools=[slow, fragile]))
        await world.in_task(lambda: world.run(tools=[slow, fragile]))
        assert (world.ran, world.last.results[1].text, len(set(groups))) == (["slow"], "fine", 2)

    @pytest.mark.parametrize("kind", ["function", "task", "native"])
    @pytest.mark.parametrize("fault", ["provider", "signal"])
    async def test_nested_fault_fails_the_outer_attempt(self, world: World, kind: str, fault: str) -> None:
        """A nested run's provider error or control signal is never shown to the outer model"""
        world.script, broken = echo, [True]
        await world.run("Recorded input.", tools=[], run_id="taken")

        async def delegate() -> str:
            """Ask a colleague."""
            run_id = "taken" if broken and fault == "signal" else None
            return str((await world.run("Inner.", tools=[], run_id=run_id)).output)

        def script(conversation: Conversation) -> Reply | Failure:
            if "delegate" in conversation.tools:
                return once("delegate")(conversation)
            return Failure(400) if broken else echo(conversation)

        world.script = script
        wrap: Any = {"function": lambda func: func, "task": env.task, "native": self.driver.native_tool}[kind]
        error, message = (DriftError, "another input") if fault == "signal" else (Exception, "scripted failure")
        with pytest.raises(error, match=message):
            await world.in_task(lambda: world.run(tools=[wrap(delegate)]))
        assert not any(exchange.conversation.results for exchange in world.provider.exchanges)
        broken.clear()
        await world.in_task(lambda: world.run(tools=[wrap(delegate)]))
        assert world.last.results[0].text.startswith("Inner.")
        assert len(world.provider.answered) == 4

    async def test_answer_that_failed_the_run_is_asked_again(self, world: World) -> None:
        """If the last answer is what failed the run, the retry asks again and keeps the rest"""
        valid: list[bool] = []

        def script(conversation: Conversation) -> Reply:
            if not conversation.results:
                return Reply(calls=[Call("lookup", {"order": "7"})])
            return Reply(output={"approved": True, "reference": "r"}) if valid else Reply(text="Not what you asked.")

        world.script = script
        with pytest.raises(Exception, match=r"(?i)output|json|valid"):
            await world.run(output_type=Verdict, run_id="order-42")
        valid.append(True)
        paid = len(world.provider.answered)
        result = await world.run(output_type=Verdict, run_id="order-42")
        assert result.output == Verdict(approved=True, reference="r")
        assert (world.ran, len(world.provider.answered)) == (["lookup"], paid + 1)

    async def test_out_of_turns_keeps_the_work(self, world: World) -> None:
        """Running out of turns raises, and a retry with more turns goes on from there"""
        with pytest.raises(Exception, match=r"(?i)turns|limit"):
            await world.run(run_id="order-42", max_turns=2)
        assert len(world.provider.answered) == 2
        await world.run(run_id="order-42", max_turns=9)
        assert (len(world.provider.answered), world.ran) == (5, ALL_FOUR)
