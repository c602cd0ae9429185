"""The promise: a crash costs no finished step."""

import contextlib
import hashlib
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeAlias

import pytest

from ..._usage import RunResult
from .. import _ledger
from .._provider import Call, Conversation, Reply
from .._world import PROMPT, CrashedError, World
from .base import ALL_FOUR, Scenarios, Worlds, in_turns

# Runs a scenario to its end in a world, resuming it after the crash that the world may have been told to cause.
Scenario: TypeAlias = Callable[[World], Coroutine[Any, Any, RunResult[Any]]]


async def resuming(world: World, start: Callable[[], Coroutine[Any, Any, RunResult[Any]]]) -> RunResult[Any]:
    with contextlib.suppress(CrashedError):
        return await world.attempt(start())
    return await start()


async def with_run_id(world: World) -> RunResult[Any]:
    return await resuming(world, lambda: world.run(run_id="order-42"))


async def with_task_retries(world: World) -> RunResult[Any]:
    return await world.in_task(lambda: world.attempt(world.run()), retries=1)


async def with_run_name(world: World) -> RunResult[Any]:
    with contextlib.suppress(CrashedError):
        return await world.in_task(lambda: world.attempt(world.run()))
    return await world.in_task(world.run)


async def prebuilt(world: World) -> RunResult[Any]:
    def start() -> Coroutine[Any, Any, RunResult[Any]]:
        driver = world.driver
        tools = [*map(driver.native_tool, (_ledger.lookup, _ledger.reserve)), driver.adapter.tool(_ledger.refund)]
        agent = driver.prebuilt(name="support", instructions="You handle refunds.", tools=tools)
        return world.run_with({**agent, "tools": [_ledger.notify], "run_id": "order-42"})

    return await resuming(world, start)


async def crash_at_every_step(worlds: Worlds, scenario: Scenario, tools: list[str], **keywords: Any) -> None:
    with worlds(**keywords) as world:
        uncrashed = await scenario(world)
        expected, steps = world.transcript(), world.steps
        assert world.ran == tools
        assert uncrashed.usage.paid.requests == len(world.provider.answered)
    for step in range(steps):
        with worlds(**keywords) as world:
            crashed_with: list[int] = []

            def now(_: str, world: World = world, step: int = step, seen: list[int] = crashed_with) -> bool:
                seen[:] = [len(world.provider.answered)] if world.steps == step else []
                return bool(seen)

            world.crash_when(now)
            resumed = await scenario(world)
            assert crashed_with, f"no crash at step {step}"
            assert world.steps == steps, f"a finished step was repeated after a crash at step {step}"
            assert world.transcript() == expected, f"after a crash at step {step}"
            assert resumed.output == uncrashed.output
            assert resumed.usage.total_tokens == uncrashed.usage.total_tokens
            assert resumed.usage.replayed.requests == crashed_with[0]


class Crashes(Scenarios):
    """Crashes"""

    @pytest.mark.parametrize("scenario", [with_run_id, with_task_retries, with_run_name, prebuilt])
    async def test_crash_at_every_step(self, worlds: Worlds, scenario: Scenario) -> None:
        """A crash before any step of a five-turn run repeats nothing"""
        await crash_at_every_step(worlds, scenario, ALL_FOUR)

    @pytest.mark.parametrize("scenario", [with_run_id, with_task_retries, with_run_name, prebuilt])
    async def test_crash_tests_fail_without_recording(self, worlds: Worlds, scenario: Scenario) -> None:
        """With `durable=False` the crash scenarios fail, as they should"""
        with pytest.raises(AssertionError, match="a finished step was repeated after a crash at step 1"):
            await crash_at_every_step(worlds, scenario, ALL_FOUR, durable=False, run_id=None)

    @pytest.mark.parametrize(
        "steps", [pytest.param([5, 6], id="twice"), pytest.param(range(9), id="every_step", marks=pytest.mark.slow)]
    )
    async def test_sigkill_of_flyte_run(self, worlds: Worlds, steps: Sequence[int]) -> None:
        """`flyte run --local --name X`, killed and typed again, repeats nothing"""
        with worlds() as world:
            output, expected = (await world.run(run_id="uncrashed")).output, world.transcript()
        with worlds() as world:
            command = ("flyte", "run", "--local", "--name", world.run_name, "app.py", "main")
            for step in steps:
                world.crash_at(step)
                status, printed = await world.process(*command)
                assert (status, world.steps) == (-signal.SIGKILL, step), printed
            status, printed = await world.process(*command)
            assert status == 0, printed
            assert f"OUTPUT {output}" in printed
            assert world.transcript() == expected

    async def test_sigkill_then_another_hash_seed_and_date(self, world: World) -> None:
        """A killed script resumes in a process with another hash seed, clock and set of SDK-made ids"""
        command = (sys.executable, "app.py", "order-42")
        world.crash_at(6)
        status, printed = await world.process(*command, PYTHONHASHSEED="1", TZ="WEST+12")
        assert (status, world.ran) == (-signal.SIGKILL, ALL_FOUR[:3]), printed
        interrupted = len(world.provider.exchanges) - 1

        status, printed = await world.process(*command, PYTHONHASHSEED="2", TZ="EAST-14")
        assert status == 0, printed
        assert "differs from its record" not in printed
        assert world.ran == ALL_FOUR
        assert [len(exchange.conversation.results) for exchange in world.provider.answered] == [0, 1, 2, 3, 4]
        before, after = world.provider.exchanges[interrupted], world.provider.answered[3]
        assert self.driver.comparable(after.body) == self.driver.comparable(before.body)

    async def test_pending_call_resumes_with_another_home_and_folder(self, world: World) -> None:
        """A call that was pending at the kill completes once, with an empty home and in another folder"""
        command = (sys.executable, "app.py", "order-42")
        world.crash_when(lambda what: what == "refund")
        status, printed = await world.process(*command)
        assert (status, world.ran) == (-signal.SIGKILL, ALL_FOUR[:2]), printed
        (elsewhere := world.folder / "elsewhere").mkdir()
        status, printed = await world.process(*command, cwd=elsewhere, HOME=str(elsewhere))
        assert status == 0, printed
        assert "differs from its record" not in printed
        assert (world.ran, len(world.provider.answered), world.provider.refused) == (ALL_FOUR, 5, [])
        assert world.last.prompts == [PROMPT]

    async def test_signed_parallel_calls_replay_exactly(self, worlds: Worlds) -> None:
        """After parallel calls and a crash, the next request has each signature, byte for byte, where it was"""
        requests = []
        for crash in (False, True):
            with worlds() as world:
                world.script = in_turns([Call("lookup", {"order": "1"}), Call("reserve", {"order": "2"})])
                if crash:
                    await world.crash(3, world.run(run_id="order-42"))
                await world.run(run_id="order-42")
                assert (world.provider.refused, sorted(world.ran)) == ([], ["lookup", "reserve"])
                requests.append(world.transcript()["requests"])
        assert requests[0] == requests[1]

    async def test_resumes_after_the_provider_forgets_its_ids(self, world: World) -> None:
        """Recorded reasoning is complete, so recovery needs nothing that the provider stored"""
        await world.crash(4, world.run(run_id="order-42"))
        world.provider.forget()
        await world.run(run_id="order-42")
        assert (world.provider.refused, len(world.provider.answered), world.ran) == ([], 5, ALL_FOUR)

    @pytest.mark.parametrize("name", ["lookup", "refund"])
    async def test_identical_parallel_calls_each_run_once(self, world: World, name: str) -> None:
        """Of two identical calls in one turn, the one that had not finished really runs"""
        world.script = in_turns([Call(name, {"order": "7"})] * 2)
        arrivals = iter(range(2))
        world.crash_when(
            lambda what: what == name and next(arrivals) == 1 and world.wait_until(lambda: world.recorded("outcome"))
        )
        await with_task_retries(world)
        assert next(arrivals, None) is None
        assert world.ran == [name, name]
        assert sorted(result.text for result in world.last.results) == [f"{name} #{n} done: 7" for n in (1, 2)]
        assert (len(world.provider.answered), world.provider.refused) == (2, [])

    async def test_storage_grows_linearly(self, worlds: Worlds) -> None:
        """Twice the turns take about twice the bytes"""

        async def page(number: int) -> str:
            """Read a page."""
            return hashlib.shake_256(bytes([number])).hexdigest(2500)

        async def stored(turns: int) -> int:
            def script(conversation: Conversation) -> Reply:
                done = len(conversation.results)
                return Reply(calls=[Call("page", {"number": done})]) if done < turns else Reply(text="Read.")

            with worlds() as world:
                world.script = script
                await world.run(tools=[page], max_turns=turns + 5, run_id="reading")
                assert len(world.last.results) == turns
                return sum(file.stat().st_size for file in world.journal.parent.iterdir())

        hundred, two_hundred = await stored(100), await stored(200)
        assert 100 * 5000 < hundred < 100 * 5000 * 4
        assert 1.7 < two_hundred / hundred < 2.2
