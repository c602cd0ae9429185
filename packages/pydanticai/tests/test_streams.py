"""The SDK's streams are live under `FlyteDurability`."""

import asyncio
import contextlib

import pytest
from pydantic_ai import Agent, DeferredToolRequests, PartDeltaEvent, PartStartEvent, ToolCallPart, ToolDefinition
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.toolsets import ExternalToolset
from typing_extensions import TypedDict

from flyteplugins.agents.core import Runs
from flyteplugins.agents.core.testing import Call, Reply, _ledger
from flyteplugins.agents.pydanticai import FlyteDurability

WORDS = ["One ", "two ", "three."]


class Lockstep:
    """A model that sends its next piece only once the reader has had the last one, so a buffered stream never ends."""

    def __init__(self, pieces):
        self.requests, self._pieces, self._read = 0, pieces, asyncio.Semaphore(0)

    def agent(self, **options):
        return Agent(FunctionModel(stream_function=self._stream), capabilities=[FlyteDurability(run_id="r")], **options)

    def read(self, piece):
        self._read.release()
        return piece

    async def _stream(self, messages, info):
        self.requests += 1
        for piece in self._pieces:
            if isinstance(piece, Exception):
                raise piece
            yield piece
            await asyncio.wait_for(self._read.acquire(), 30)


def text_of(event):
    if isinstance(event, PartStartEvent):
        return event.part.content
    return event.delta.content_delta if isinstance(event, PartDeltaEvent) else ""


async def run_stream(agent, read):
    async with agent.run_stream("Count.") as result:
        return [read(text) async for text in result.stream_text(delta=True, debounce_by=None)]


async def run_stream_events(agent, read):
    async with agent.run_stream_events("Count.") as events:
        return [read(text) async for event in events if (text := text_of(event))]


async def node_streams(agent, read):
    texts = []
    async with agent.iter("Count.") as run:
        async for node in run:
            if Agent.is_model_request_node(node):
                async with node.stream(run.ctx) as events:
                    texts += [read(text) async for event in events if (text := text_of(event))]
    return texts


async def event_stream_handler(agent, read):
    texts = []

    async def handle(ctx, events):
        texts.extend([read(text) async for event in events if (text := text_of(event))])

    await agent.run("Count.", event_stream_handler=handle)
    return texts


@pytest.mark.parametrize("stream", [run_stream, run_stream_events, node_streams, event_stream_handler])
async def test_text_is_live_and_a_replay_gives_it_whole(stream):
    model = Lockstep(WORDS)
    assert await stream(model.agent(), model.read) == WORDS
    assert (await stream(model.agent(), model.read), model.requests) == (["".join(WORDS)], 1)


class Whale(TypedDict, total=False):
    name: str
    ocean: str


async def test_partial_outputs_are_live():
    pieces = [DeltaToolCall("final_result", '{"name": "Blue"'), DeltaToolCall(json_args=', "ocean": "All"}')]
    model = Lockstep([{0: piece} for piece in pieces])

    async def outputs():
        async with model.agent(output_type=Whale).run_stream("Name one.") as result:
            return [model.read(whale) async for whale in result.stream_output(debounce_by=None)]

    first = await outputs()
    assert (first[0], first[-1]) == ({"name": "Blue"}, {"name": "Blue", "ocean": "All"})
    assert ((await outputs())[-1], model.requests) == (first[-1], 1)


async def test_reader_sees_a_tool_call_only_once_its_turn_is_recorded(world):
    world.script = lambda _: Reply(text="Let me see.", calls=[Call("paint", {"colour": "red"})])
    agent = Agent("openai:gpt-5", toolsets=[ExternalToolset([ToolDefinition(name="paint")])])
    options = {"output_type": [str, DeferredToolRequests], "capabilities": [FlyteDurability(run_id="r")]}
    async with agent.run_stream_events("Paint.", **options) as events:
        recorded = [
            world.recorded("turn")
            async for event in events
            if isinstance(event, PartStartEvent) and isinstance(event.part, ToolCallPart)
        ]
    assert recorded == [1]


async def test_events_are_those_of_the_bare_sdk(world):
    def script(conversation):
        calls = [] if conversation.results else [Call("lookup", {"order": "1"})]
        return Reply(text="Here is what I found.", calls=calls)

    async def kinds(*capabilities):
        agent = Agent("openai:gpt-5", tools=[_ledger.lookup], capabilities=capabilities)
        async with agent.run_stream_events("Look.") as events:
            return [(event.event_kind, getattr(event, "index", None)) async for event in events]

    world.script = script
    assert await kinds(FlyteDurability(run_id="r")) == await kinds()


async def test_stream_that_breaks_off_gives_no_call_and_is_asked_for_again():
    async def stream(messages, info):
        yield "One "
        yield {1: DeltaToolCall("lookup", '{"order": "1"}')}
        raise ModelAPIError("model", "The connection was lost.")

    agent = Agent(FunctionModel(stream_function=stream), tools=[_ledger.lookup])
    parts = []

    async def handle(ctx, events):
        async for event in events:
            parts.extend([event.part.part_kind] if isinstance(event, PartStartEvent) else [])

    with pytest.raises(ModelAPIError):
        await agent.run("Count.", event_stream_handler=handle, capabilities=[FlyteDurability(run_id="r")])
    model = Lockstep(WORDS)
    assert (parts, await run_stream(model.agent(), model.read)) == (["text"], WORDS)


async def leave(result):
    async with contextlib.aclosing(result.stream_text(delta=True, debounce_by=None)) as texts:
        await anext(texts)


async def cancel(result):
    async for _ in result.stream_text(delta=True, debounce_by=None):
        await result.cancel()
    assert (result.response.state, result.response.text) == ("interrupted", WORDS[0])


@pytest.mark.parametrize("stop", [leave, cancel])
async def test_stream_that_its_reader_stops_leaves_the_run_unfinished(stop):
    async with Lockstep(WORDS).agent().run_stream("Count.") as result:
        await stop(result)
    assert (await Runs().get("r")).status == "unfinished"
    model = Lockstep(WORDS)
    assert await run_stream(model.agent(), model.read) == WORDS


async def test_answer_that_was_cancelled_in_a_nodes_stream_does_not_finish_the_run():
    async with Lockstep(WORDS).agent().iter("Count.") as run:
        async for node in run:
            if Agent.is_model_request_node(node):
                async with node.stream(run.ctx) as events:
                    async for _ in events:
                        await events.cancel()
    assert (run.result.output, (await Runs().get("r")).status) == (WORDS[0], "unfinished")


async def test_slow_reader_does_not_delay_the_record(world):
    world.script = lambda _: Reply(text="Refunded in full.")
    async with Agent("openai:gpt-5").run_stream("Refund.", capabilities=[FlyteDurability(run_id="r")]) as result:
        await asyncio.to_thread(world.wait_until, lambda: world.recorded("turn"))
        texts = [text async for text in result.stream_text(delta=True, debounce_by=None)]
    assert ("".join(texts), result.usage.output_tokens) == ("Refunded in full.", 10)


async def test_capabilitys_model_wrapper_may_answer_a_stream_itself():
    class Cached(WrapperModel):
        def request_stream(self, *request):
            return TestModel(custom_output_text="Cached.").request_stream(*request)

    class Caching(AbstractCapability):
        def get_wrapper_model(self, model):
            return Cached(model)

    model = Lockstep(WORDS)
    async with model.agent().run_stream("Count.", capabilities=[Caching()]) as result:
        assert (await result.get_output(), model.requests) == ("Cached.", 0)


def test_sync_stream_is_live_too():
    model = Lockstep(WORDS[:1])
    with model.agent().run_stream_sync("Count.") as result:
        assert next(iter(result.stream_text(debounce_by=None))) == WORDS[0]
