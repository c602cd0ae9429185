"""Record model calls as steps."""

import dataclasses
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any

from agents import Model, ModelBehaviorError, ModelProvider, ModelResponse, ModelSettings
from agents.items import TResponseStreamEvent
from agents.retry import ModelRetryAdvice, ModelRetryAdviceRequest

from flyteplugins.agents.core.adapter import Answer, Json, Relay, can_stream

from . import _codec, _envelope, _sdk
from ._events import replayed_events
from ._turns import Turns

_POSITIONAL = ("system_instructions", "input", "model_settings", "tools", "output_schema", "handoffs", "tracing")
_GENERATED_CACHE_KEY = "agents-sdk:run:"


class RecordedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, turns: Turns) -> None:
        self._provider = provider
        self._turns = turns

    def get_model(self, model_name: str | None) -> Model:
        return RecordedModel(_sdk.with_pool_for_this_loop(self._provider.get_model(model_name)), self._turns)


class RecordedModel(Model):
    def __init__(self, model: Model, turns: Turns) -> None:
        self._inner: Model = model._inner if isinstance(model, RecordedModel) else model
        self.run = turns.run
        self._turns = turns

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        request = dict(zip(_POSITIONAL, args, strict=False), **kwargs)
        return await self._turn(request, None)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[TResponseStreamEvent]:
        """Yield events as they arrive. The SDK starts tools on the last one, so it waits until the turn is recorded."""
        request = dict(zip(_POSITIONAL, args, strict=False), **kwargs)
        last = None
        async with Relay[TResponseStreamEvent, ModelResponse](lambda emit: self._turn(request, emit)) as events:
            async for event in events:
                if event.type == "response.completed":
                    last = event
                else:
                    yield event
            response = await events.result()
        if last:
            last.response.output = response.output
            yield last
        else:
            for event in replayed_events(response, _envelope.for_replay(self._turns.envelope, self._name, request)):
                yield event

    async def _turn(
        self, request: dict[str, Any], on_event: Callable[[TResponseStreamEvent], None] | None
    ) -> ModelResponse:
        request["model_settings"] = self._with_stable_cache_key(request["model_settings"])
        envelope: dict[str, Json] = {}

        def pass_on(event: TResponseStreamEvent) -> None:
            assert on_event
            if event.type == "response.completed":
                envelope.update(_envelope.changed_fields(event.response, self._turns.envelope))
            on_event(event)

        async def send(items: str | list[Any]) -> ModelResponse:
            sent = {**request, "input": items}
            return await (self._stream(self._inner, sent, pass_on) if on_event else self._whole(sent))

        async def ask() -> Answer:
            return _codec.to_answer(await self._turns.stale.send(request["input"], send), request["tools"], envelope)

        return _codec.from_answer(await self._turns.take(self._name, request, ask))

    @property
    def _name(self) -> str:
        name = getattr(self._inner, "model", None)
        return name if isinstance(name, str) else type(self._inner).__name__

    async def _whole(self, request: dict[str, Any]) -> ModelResponse:
        """Make a request of which the SDK wants only the whole answer. It is streamed if somebody wants its text."""
        if not (self.run.streaming and can_stream(self._inner, plain="get_response", streamed="stream_response")):
            return await self._inner.get_response(**request)
        settings = request["model_settings"]
        # Without its usage, which budgets need, a stream is not all that a plain answer is.
        checked = None if settings.include_usage is False else _sdk.with_checked_stream(self._inner)
        if settings.include_usage is None:  # Otherwise only OpenAI's own server is asked for a stream's usage.
            settings = dataclasses.replace(settings, include_usage=True)

        async def streamed() -> ModelResponse:
            whole = await self._stream(checked or self._inner, {**request, "model_settings": settings}, lambda _: None)
            if not (whole.output or whole.usage.input_tokens):  # What the SDK makes of a reply that was no stream.
                raise NotImplementedError("The stream was empty.")
            return whole

        return await self.run.branch().stream_or(
            streamed, lambda: self._inner.get_response(**request), checked=checked is not None
        )

    async def _stream(
        self, model: Model, request: dict[str, Any], on_event: Callable[[TResponseStreamEvent], None]
    ) -> ModelResponse:
        finished, response = [], None
        async for event in _events(model, request):
            if event.type == "response.completed":
                response = event.response
            elif event.type == "response.output_text.delta":
                self.run.branch().text(event.delta)
            elif event.type == "response.output_item.done":
                finished.append(event.item)
            on_event(event)
        if response is None:
            raise ModelBehaviorError("The model's stream ended before its answer was complete.")
        whole = _codec.from_stream(response, finished)
        if request["model_settings"].preserve_raw_usage:
            whole.raw_usage = _sdk.raw_stream_usage(response)
        return whole

    def _with_stable_cache_key(self, settings: ModelSettings) -> ModelSettings:
        """Replace the SDK's random prompt cache key, with which a retry would miss the provider's cache."""
        extra = settings.extra_args or {}
        if not str(extra.get("prompt_cache_key")).startswith(_GENERATED_CACHE_KEY):
            return settings
        key = _GENERATED_CACHE_KEY + _codec.cache_key(self.run.id)
        return dataclasses.replace(settings, extra_args={**extra, "prompt_cache_key": key})

    # These delegate to the wrapped model. `Model` has defaults for them, so `__getattr__` would never see them.

    def get_default_model_settings(self) -> ModelSettings | None:
        return self._inner.get_default_model_settings()

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        return self._inner.get_retry_advice(request)

    def _get_request_settings(self, *args: Any, **kwargs: Any) -> ModelSettings:
        return self._inner._get_request_settings(*args, **kwargs)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self._inner._cleanup_on_run_end(owner)

    async def close(self) -> None:
        await self._inner.close()

    def __getattr__(self, name: str) -> Any:
        if name == "_inner":  # `copy` looks up attributes before it has set any.
            raise AttributeError(name)
        return getattr(self._inner, name)


async def _events(model: Model, request: dict[str, Any]) -> AsyncIterator[TResponseStreamEvent]:
    """Yield a stream's events. `stream_response` is abstract, so a model that cannot stream has a stub for it."""
    stream: object = model.stream_response(**request)
    is_stub = True
    if inspect.iscoroutine(stream):
        stream.close()
    elif isinstance(stream, AsyncIterable):
        async for event in stream:
            is_stub = False
            yield event
    if is_stub:
        raise ModelBehaviorError(f"The stream of {type(model).__name__} had no events.") from NotImplementedError()
