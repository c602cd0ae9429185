"""Stream a job's model requests for those who watch it, while the SDK itself makes plain requests."""

from collections.abc import AsyncIterable

from pydantic_ai import (
    AgentStreamEvent,
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.exceptions import ModelEmptyResponseError
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from flyteplugins.agents.core.adapter import Run, can_stream

_END_WITH_A_REASON = {
    f"{provider}StreamedResponse"
    for provider in ("Anthropic", "Bedrock", "Cohere", "Gemini", "Groq", "HuggingFace", "OpenAI", "Xai")
}


def in_job(run: Run) -> bool:
    return run._attempt.is_in_job


def with_live_text(model: Model, run: Run) -> Model:
    return _LiveText(model, run) if run.streaming and in_job(run) and _can_stream(model) else model


def _can_stream(model: Model) -> bool:
    if isinstance(model, FallbackModel):  # In a stream, it cannot judge an answer before it has passed it on.
        return False
    if not can_stream(model, plain="request", streamed="request_stream"):
        return False
    return not isinstance(model, WrapperModel) or _can_stream(model.wrapped)


class _LiveText(WrapperModel):
    def __init__(self, wrapped: Model, run: Run) -> None:
        super().__init__(wrapped)
        self._run = run

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        request = messages, model_settings, model_request_parameters

        async def streamed() -> ModelResponse:
            try:
                async with self.wrapped.request_stream(*request) as stream:
                    async for _ in emit_text_deltas(self._run, stream):
                        pass
            except ModelEmptyResponseError as error:  # What the SDK makes of a reply that was no stream.
                raise NotImplementedError("The stream was empty.") from error
            return _whole_response(stream)

        return await self._run.branch().stream_or(streamed, lambda: self.wrapped.request(*request))


def _whole_response(stream: StreamedResponse) -> ModelResponse:
    """The response of a stream that has ended. The SDK itself takes half of one for the whole."""
    response = stream.get()
    kinds = {kind.__name__ for kind in type(stream).__mro__}  # By name, since each needs an optional package.
    is_chat = "OpenAIStreamedResponse" in kinds
    if not _has_ended(response, is_chat=is_chat) and (kinds & _END_WITH_A_REASON or response.state == "incomplete"):
        raise NotImplementedError("The stream ended without its finish reason.")
    if is_chat and not response.usage.input_tokens:
        raise NotImplementedError("The stream ended without its usage.")
    return response


def _has_ended(response: ModelResponse, *, is_chat: bool) -> bool:
    if {"finish_reason", "refusal"} & (response.provider_details or {}).keys():
        return True
    return bool(response.finish_reason) and not is_chat  # For a chat stream with no reason, the SDK makes one up.


async def emit_text_deltas(run: Run, events: AsyncIterable[AgentStreamEvent]) -> AsyncIterable[AgentStreamEvent]:
    async for event in events:
        if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart) and event.part.content:
            run.branch().text(event.part.content)
        elif isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
            run.branch().text(event.delta.content_delta)
        yield event
