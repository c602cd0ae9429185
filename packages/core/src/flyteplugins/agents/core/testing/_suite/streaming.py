"""`stream_agent`."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Iterable
from typing import Any

import pytest

from ... import AgentEvent, RunResult
from .._provider import Call, Conversation, Failure, Reply
from .._world import World
from .base import ALL_FOUR, Scenarios, Worlds
from .crashes import crash_at_every_step, resuming
from .running import Verdict

ANSWER = "Your order has been refunded in full, and a mail is on its way."


async def consume(stream: AsyncGenerator[AgentEvent, None], events: list[AgentEvent]) -> RunResult[Any]:
    async with contextlib.aclosing(stream):
        async for event in stream:
            events.append(event)
    assert events[-1].type == "agent_end"
    result: RunResult[Any] = events[-1].data["result"]
    return result


async def streamed(world: World) -> RunResult[Any]:
    return await resuming(world, lambda: consume(world.stream(run_id="order-42"), []))


def shown(events: Iterable[AgentEvent]) -> str:
    """The text on the screen of a consumer that starts a turn's text anew at its `turn_start`."""
    turns: dict[tuple[str, str], str] = {}
    for event in events:
        if event.type == "turn_start":
            turns[event.run_id, event.path] = ""
        elif event.type == "text_delta":
            turns[event.run_id, event.path] += event.data["text"]
    return "".join(turns.values())


class Streaming(Scenarios):
    """Streaming"""

    async def test_streamed_crash_at_every_step(self, worlds: Worlds) -> None:
        """A crash before any step of a streamed run repeats nothing"""
        await crash_at_every_step(worlds, streamed, ALL_FOUR)

    async def test_text_arrives_live(self, world: World) -> None:
        """Text reaches the consumer while the provider is still answering"""
        arrived, waits, events = threading.Event(), [], []
        world.script = lambda _: Reply(text=ANSWER, after_first_delta=lambda: waits.append(arrived.wait(30)))
        async for event in world.stream(run_id="order-42"):
            events.append(event)
            if event.type == "text_delta":
                arrived.set()
        assert waits == [True]
        assert shown(events) == events[-1].data["result"].output == ANSWER

    async def test_replayed_steps_are_marked(self, world: World) -> None:
        """Events say which attempt they belong to, and which steps are replayed"""
        events: list[AgentEvent] = []
        await world.crash(4, world.run(run_id="order-42"))
        result = await consume(world.stream(run_id="order-42", on_drift="raise"), events)
        assert [event.replayed for event in events if event.type == "turn_end"] == [True] * 2 + [False] * 3
        tools = [(event.data["tool"], event.replayed) for event in events if event.type == "tool_end"]
        assert [replayed for _, replayed in tools] == [True, True, False, False]
        assert all(name.endswith(short) for (name, _), short in zip(tools, ALL_FOUR, strict=True))
        assert (events[0].type, {event.attempt for event in events}) == ("agent_start", {2})

        again: list[AgentEvent] = []
        await consume(world.stream(run_id="order-42"), again)
        assert shown(again) == shown(events) == result.output
        assert all(event.replayed for event in again if event.type == "text_delta")

    async def test_cut_stream_is_not_recorded(self, world: World) -> None:
        """A stream that is cut half way is asked again, and the consumer ends up with the answer once"""
        replies = [Reply(text=ANSWER), Reply(text=ANSWER, cut=True)]
        world.script = lambda _: replies.pop()
        events: list[AgentEvent] = []
        with contextlib.suppress(Exception):  # Some SDKs try again by themselves.
            await consume(world.stream(run_id="order-42"), events)
        result = await consume(world.stream(run_id="order-42"), events)
        deltas = [event for event in events if event.type == "text_delta"]
        assert (deltas[0].attempt, deltas[-1].attempt, {event.data["turn"] for event in deltas}) == (1, 2, {1})
        assert shown(events) == result.output == ANSWER
        assert (world.recorded("turn"), replies) == (1, [])

    async def test_streamed_typed_output(self, world: World) -> None:
        """A streamed run ends with an instance of its output type"""
        world.script = lambda _: Reply(output={"approved": True, "reference": "r"})
        result = await consume(world.stream(output_type=Verdict, run_id="order-42"), [])
        assert result.output == Verdict(approved=True, reference="r")

    async def test_stream_raises_the_runs_error(self, world: World) -> None:
        """A stream raises what its run raises"""
        world.script = lambda _: Failure(400)
        with pytest.raises(Exception, match="scripted failure"):
            await consume(world.stream(run_id="order-42"), [])

    async def test_closing_a_stream_cancels_the_run(self, world: World) -> None:
        """Closing a stream cancels its run, which can then be resumed"""
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def wait() -> str:
            """Wait."""
            if started.is_set():
                return "over"
            started.set()
            try:
                return await asyncio.Future[str]()
            finally:
                cancelled.set()

        def script(conversation: Conversation) -> Reply:
            return Reply(text=ANSWER) if conversation.results else Reply(calls=[Call("wait")])

        world.script = script
        async with contextlib.aclosing(world.stream(tools=[wait], run_id="order-42")) as stream:
            async for event in stream:
                if event.type == "tool_start":
                    await started.wait()
                    break
        await asyncio.wait_for(cancelled.wait(), 30)
        await world.run(tools=[wait], run_id="order-42")
        assert (world.last.results[0].text, len(world.provider.answered)) == ("over", 2)
