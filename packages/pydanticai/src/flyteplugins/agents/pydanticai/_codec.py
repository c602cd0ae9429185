"""Convert the SDK's requests and responses to and from core's records."""

import dataclasses
import json
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import pydantic
from pydantic_ai import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    RequestUsage,
    RunUsage,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserContent,
)
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from flyteplugins.agents.core import Tokens, jsonable
from flyteplugins.agents.core.adapter import Answer, Call, Json, Memory, Prompt

# These settings affect only how a request is sent, and may hold credentials, so drift checks ignore them.
_TRANSPORT = {"extra_headers", "timeout", "authorization_token", "headers", "url"}
# These fields differ between two equal runs, or never reach the model.
_VOLATILE_FIELDS = {"timestamp", "tool_call_id", "id", "metadata"}
_RESPONSE_DEFAULTS = {"kind": "response", "state": "complete"}
_USAGE = pydantic.TypeAdapter(RunUsage)


def to_input(prompt: str | Sequence[UserContent] | None, history: Sequence[ModelMessage] | None) -> object:
    """Return the prompt and the history in the form that identifies the run."""
    asked = jsonable(prompt)
    return {"history": [normalized(message) for message in history], "prompt": asked} if history else asked


def normalized(value: object) -> Json:
    """Convert a value to JSON, leaving timestamps, ids and metadata out of any message in it."""
    if isinstance(value, ModelRequest | ModelResponse):
        return [_without(jsonable(_steady(part)), _VOLATILE_FIELDS) for part in value.parts]
    return [normalized(item) for item in value] if isinstance(value, list | tuple) else jsonable(value)


def _steady(part: object) -> object:
    """Return a part as it is in every attempt. Converting a tool's metadata would consume any iterator in it."""
    if not isinstance(part, ToolReturnPart):
        return part
    content = _without_event_times(part.content)
    is_same = content is part.content and part.metadata is None
    return part if is_same else dataclasses.replace(part, content=content, metadata=None)


def _without_event_times(content: Any) -> Any:
    """The AG-UI adapter sets the time in each event that a tool has returned, as it sends that event."""
    if (ag_ui := sys.modules.get("ag_ui.core")) is None:
        return content
    if isinstance(content, ag_ui.BaseEvent):
        return content.model_copy(update={"timestamp": None})
    if isinstance(content, list | tuple) and any(isinstance(item, ag_ui.BaseEvent) for item in content):
        return [_without_event_times(item) for item in content]
    return content


def to_prompt(
    model: Model, messages: Sequence[ModelMessage], settings: ModelSettings | None, parameters: ModelRequestParameters
) -> Prompt:
    tools: dict[str, object] = {
        name: [tool.description, tool.parameters_json_schema] for name, tool in parameters.tool_defs.items()
    }
    tools |= {tool.unique_id: _without(vars(tool), _TRANSPORT) for tool in parameters.native_tools}
    return Prompt(
        model=model.model_name,
        instructions=[part.content for part in parameters.instruction_parts or ()],
        tools=tools,
        settings=[
            _without({**(model.settings or {}), **(settings or {})}, _TRANSPORT),
            parameters.output_object and parameters.output_object.json_schema,
        ],
        messages=messages,
        normalise=normalized,
    )


def _without(values: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names and value is not None}


def to_answer(encoded: Json, details: Mapping[str, Any]) -> Answer:
    """Convert the SDK's JSON for a response. The text and the calls are moved out of it, to be stored only once.

    `details` are the response's own `provider_details`, whose times the JSON has only as text.
    """
    payload = _without(encoded.get("response", encoded), set())
    summary = summarise(JSON_CODEC.load(ModelResponse, payload))
    payload = {name: value for name, value in payload.items() if _RESPONSE_DEFAULTS.get(name) != value}
    payload["usage"] = {name: count for name, count in payload["usage"].items() if count}
    payload["parts"] = parts = [_without(part, set()) for part in payload["parts"]]
    calls = iter(summary.calls)
    for part in parts:
        if part["part_kind"] == "text" and part["content"] == summary.text:
            del part["content"]
        elif part["part_kind"] == "tool-call":
            _remove_call_fields(part, next(calls))
    if times := [name for name, value in details.items() if isinstance(value, datetime)]:
        payload["times"] = times
    if "provider_url" in payload:
        payload["provider_url"] = re.sub(r"//[^/]*@", "//", payload["provider_url"])
    for attempt in payload.get("failed_attempts", ()):  # A provider's message may quote a key.
        attempt["error"] = attempt["error"] and attempt["error"].partition(":")[0]
    if "response" in encoded:
        payload["output_mode"] = encoded["output_mode"]
    return Answer(payload=payload, text=summary.text, calls=summary.calls, tokens=summary.tokens)


def _remove_call_fields(part: dict[str, Json], call: Call) -> None:
    del part["tool_name"], part["tool_call_id"]
    # The SDK's messages hold the provider's own text, so any other spelling of the arguments has to be kept.
    args = part.pop("args", None)
    if args == _compact(call.args):
        part["as_text"] = True
    elif args != call.args:
        part["args"] = args


def _compact(args: Json) -> str:
    return json.dumps(args, ensure_ascii=False, separators=(",", ":"))


def from_answer(answer: Answer, *, streamed: bool) -> Json:
    """Rebuild the SDK's JSON. A turn replays whether or not it was streamed when it was recorded."""
    payload, calls = dict(answer.payload), iter(answer.calls)
    payload["parts"] = parts = [dict(part) for part in payload["parts"]]
    for part in parts:
        if part["part_kind"] == "text":
            part.setdefault("content", answer.text)
        elif part["part_kind"] == "tool-call":
            call = next(calls)
            part.setdefault("args", _compact(call.args) if part.pop("as_text", False) else call.args)
            part.update(tool_name=call.name, tool_call_id=call.id)
    if times := payload.pop("times", ()):
        details = payload["provider_details"]
        payload["provider_details"] = details | {name: datetime.fromisoformat(details[name]) for name in times}
    mode = payload.pop("output_mode", None)
    return {"response": payload, "output_mode": mode} if streamed and mode else payload


def summarise(response: ModelResponse) -> Answer:
    """Return a response's text, calls and tokens, without the payload."""
    billed = [response.usage, *(attempt.usage for attempt in response.failed_attempts or () if attempt.usage)]
    return Answer(
        payload=None,
        text="".join(part.content for part in response.parts if isinstance(part, TextPart)),
        calls=list(map(to_call, response.tool_calls)),
        tokens=sum(map(to_tokens, billed), Tokens(requests=1)),
    )


def to_call(part: ToolCallPart) -> Call:
    return Call(part.tool_call_id, part.tool_name, part.args or {})


def to_memory(messages: Sequence[ModelMessage]) -> Memory:
    """Convert messages to a memory. The system prompt and instructions are left out, since each run has its own."""
    dumped = ModelMessagesTypeAdapter.dump_python(list(messages), mode="json")
    for message in dumped:
        message["parts"] = [part for part in message["parts"] if part["part_kind"] != "system-prompt"]
    return Memory([_without(message, {"instructions", "provider_url", "failed_attempts"}) for message in dumped])


def from_memory(memory: Memory) -> list[ModelMessage]:
    return ModelMessagesTypeAdapter.validate_json(json.dumps(memory.messages))


def to_tokens(usage: RunUsage | RequestUsage) -> Tokens:
    return Tokens(
        requests=usage.requests if isinstance(usage, RunUsage) else 0,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=usage.output_reasoning_tokens,
    )


def dump_usage(usage: RunUsage) -> dict[str, Json]:
    return {name: count for name, count in _USAGE.dump_python(usage, mode="json").items() if count}


def load_usage(counts: Json) -> RunUsage:
    return _USAGE.validate_python(counts)
