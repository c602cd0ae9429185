"""The stream of a replayed turn. Only whole turns are recorded, so each text comes as one delta."""

import itertools
from collections.abc import Iterator
from typing import Any

from agents import ModelResponse
from agents.items import TResponseStreamEvent
from openai.types import responses
from openai.types.responses import Response, ResponseUsage

_Events = Iterator[tuple[Any, str, dict[str, Any]]]


def replayed_events(response: ModelResponse, envelope: dict[str, Any]) -> Iterator[TResponseStreamEvent]:
    for number, (cls, kind, fields) in zip(itertools.count(), _response_events(response, envelope)):
        event = cls.construct(type=f"response.{kind}", sequence_number=number)
        for name, value in fields.items():
            setattr(event, name, value)
        yield event


def _response_events(response: ModelResponse, envelope: dict[str, Any]) -> _Events:
    envelope = {**envelope, "id": response.response_id, "object": "response"}
    started = Response.construct(**envelope, status="in_progress", output=[])
    started.completed_at = None
    yield responses.ResponseCreatedEvent, "created", {"response": started}
    yield responses.ResponseInProgressEvent, "in_progress", {"response": started}
    for index, item in enumerate(response.output):
        yield responses.ResponseOutputItemAddedEvent, "output_item.added", {"output_index": index, "item": _empty(item)}
        for cls, kind, fields in _item_events(item):
            yield cls, kind, {"output_index": index, "item_id": item.id, **fields}
        yield responses.ResponseOutputItemDoneEvent, "output_item.done", {"output_index": index, "item": item}
    usage = response.usage
    whole = Response.construct(**envelope, status="completed")
    whole.output = response.output
    whole.usage = ResponseUsage(
        input_tokens=usage.input_tokens,
        input_tokens_details=usage.input_tokens_details,
        output_tokens=usage.output_tokens,
        output_tokens_details=usage.output_tokens_details,
        total_tokens=usage.total_tokens,
    )
    yield responses.ResponseCompletedEvent, "completed", {"response": whole}


def _empty(item: Any) -> Any:
    """An item as it is before its deltas."""
    update = {
        "message": {"content": [], "status": "in_progress"},
        "function_call": {"arguments": "", "status": "in_progress"},
        "reasoning": {"summary": [], "encrypted_content": None},
    }
    return item.model_copy(update=update.get(item.type))


def _item_events(item: Any) -> _Events:
    if item.type == "function_call":
        yield (
            responses.ResponseFunctionCallArgumentsDeltaEvent,
            "function_call_arguments.delta",
            {"delta": item.arguments},
        )
        fields = {"name": item.name, "arguments": item.arguments}
        yield responses.ResponseFunctionCallArgumentsDoneEvent, "function_call_arguments.done", fields
    elif item.type == "reasoning":
        for index, part in enumerate(item.summary or ()):
            for cls, kind, fields in _summary_events(part):
                yield cls, f"reasoning_summary_{kind}", {"summary_index": index, **fields}
        for index, part in enumerate(item.content or ()):
            fields = {"content_index": index, "delta": part.text}
            yield responses.ResponseReasoningTextDeltaEvent, "reasoning_text.delta", fields
            yield (
                responses.ResponseReasoningTextDoneEvent,
                "reasoning_text.done",
                {"content_index": index, "text": part.text},
            )
    elif item.type == "message":
        for index, part in enumerate(item.content):
            for cls, kind, fields in _part_events(part):
                yield cls, kind, {"content_index": index, **fields}


def _summary_events(part: Any) -> _Events:
    added, done = responses.ResponseReasoningSummaryPartAddedEvent, responses.ResponseReasoningSummaryPartDoneEvent
    yield added, "part.added", {"part": added.construct(part={"type": part.type, "text": ""}).part}
    yield responses.ResponseReasoningSummaryTextDeltaEvent, "text.delta", {"delta": part.text}
    yield responses.ResponseReasoningSummaryTextDoneEvent, "text.done", {"text": part.text}
    yield done, "part.done", {"part": done.construct(part=part.to_dict()).part}


def _part_events(part: Any) -> _Events:
    if part.type == "output_text":
        yield (
            responses.ResponseContentPartAddedEvent,
            "content_part.added",
            {"part": part.model_copy(update={"text": ""})},
        )
        yield responses.ResponseTextDeltaEvent, "output_text.delta", {"delta": part.text, "logprobs": []}
        yield responses.ResponseTextDoneEvent, "output_text.done", {"text": part.text, "logprobs": []}
        yield responses.ResponseContentPartDoneEvent, "content_part.done", {"part": part}
    elif part.type == "refusal":
        yield responses.ResponseRefusalDeltaEvent, "refusal.delta", {"delta": part.refusal}
