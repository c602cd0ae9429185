"""Give the SDK a model's events as they arrive. Its engine would hold them all back until the turn is recorded.

The turn runs in a task of its own, so it is recorded as soon as the provider has finished, however slow the reader is.
"""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from pydantic_ai import (
    AgentStreamEvent,
    ModelMessage,
    ModelResponse,
    ModelResponseStreamEvent,
    PartStartEvent,
    RequestUsage,
    RunContext,
    ToolCallPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from flyteplugins.agents.core.adapter import Relay

from . import _sdk
from ._steps import Steps


@dataclasses.dataclass
class _Feed:
    """Connects a turn to its reader. `source` is the provider's stream, once that is open."""

    steps: Steps
    emit: Callable[[Any], None] = lambda _: None
    source: StreamedResponse | None = None


_feed: ContextVar[_Feed | None] = ContextVar("flyteplugins.agents.pydanticai.feed", default=None)


class LiveModel(_sdk.AroundDurableModel):
    """Wraps the engine's model, outside the turn."""

    def __init__(self, wrapped: Model, steps: Steps) -> None:
        super().__init__(wrapped)
        self._steps = steps

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        feed = _Feed(self._steps)

        async def take_turn(emit: Callable[[ModelResponseStreamEvent], None]) -> StreamedResponse:
            feed.emit = emit
            _feed.set(feed)  # No reset is needed, because this runs in its own task.
            request = messages, model_settings, model_request_parameters, run_context
            async with self.wrapped.request_stream(*request) as recorded:
                return recorded

        async with Relay(take_turn) as turn:
            first = await anext(turn, None)
            if first is None or feed.source is None:  # It was replayed, failed at once, or a wrapper has answered it.
                yield await turn.result()
            else:
                yield _LiveResponse(feed.source, first, turn)


def is_read_live(steps: Steps) -> bool:
    """Whether the current turn has a reader. A run that starts within another's turn inherits that one's feed."""
    return (feed := _feed.get()) is not None and feed.steps is steps


class SourceModel(WrapperModel):
    """Wraps the provider's model, inside the turn, to show the reader the name, time and usage of its stream."""

    @contextlib.asynccontextmanager
    async def request_stream(self, *args: Any, **keywords: Any) -> AsyncGenerator[StreamedResponse]:
        feed = _feed.get()
        assert feed is not None
        async with self.wrapped.request_stream(*args, **keywords) as feed.source:
            yield feed.source


async def pass_to_reader(steps: Steps, events: AsyncIterable[AgentStreamEvent]) -> AsyncIterator[AgentStreamEvent]:
    feed = _feed.get() if is_read_live(steps) else None
    async for event in events:
        if feed:
            feed.emit(event)
        yield event


class _LiveResponse(_sdk.ForwardedStream):
    """A turn in progress. A tool call and whatever follows it wait for the record, since a reader may act on a call."""

    def __init__(
        self,
        source: StreamedResponse,
        first: ModelResponseStreamEvent,
        turn: Relay[ModelResponseStreamEvent, StreamedResponse],
    ) -> None:
        super().__init__(source.model_request_parameters)
        self._source = source
        self._first = first
        self._turn = turn
        self._recorded: ModelResponse | None = None
        self._is_closed = False

    async def events(self) -> AsyncIterator[ModelResponseStreamEvent]:
        held: list[ModelResponseStreamEvent] = []
        event: ModelResponseStreamEvent | None = self._first
        while event is not None and not self._is_closed:
            if held or self._starts_a_call(event):
                held.append(event)
            else:
                yield event
            event = await anext(self._turn, None)
        if self._is_closed:
            return
        recorded = await self._turn.result()
        async for _ in recorded:  # If the provider's stream broke off, this raises its error.
            pass
        for event in held:
            if self._is_closed:
                return
            yield event
        self._recorded = recorded.get()

    def _starts_a_call(self, event: ModelResponseStreamEvent) -> bool:
        if not (isinstance(event, PartStartEvent) and isinstance(event.part, ToolCallPart)):
            return False
        tool = self.model_request_parameters.tool_defs.get(event.part.tool_name)
        return tool is None or tool.kind != "output"  # The arguments of an output tool are the partial output.

    async def close_stream(self) -> None:
        if self._recorded is None:
            self._is_closed = True
            await self._turn.__aexit__()

    def get(self) -> ModelResponse:
        # The provider's stream may be ahead of the reader, who must see only the parts that it has had events for.
        return self._recorded or dataclasses.replace(self._source.get(), parts=self.parts_so_far(), state="incomplete")

    @property
    def usage(self) -> RequestUsage:
        return self._recorded.usage if self._recorded else self._source.usage

    @property
    def model_name(self) -> str:
        return self._source.model_name

    @property
    def provider_name(self) -> str | None:
        return self._source.provider_name

    @property
    def provider_url(self) -> str | None:
        return self._source.provider_url

    @property
    def timestamp(self) -> datetime:
        return self._source.timestamp
