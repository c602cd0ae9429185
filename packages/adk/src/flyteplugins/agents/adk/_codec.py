"""Convert ADK's requests, responses and values to and from core's records."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import pydantic
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from flyteplugins.agents.core import Tokens
from flyteplugins.agents.core.adapter import Answer, Call, Json, Prompt, pack, unpack

from . import _sdk

ModelT = TypeVar("ModelT", bound=pydantic.BaseModel)

# These fields are compared separately, or affect only how a request is sent and may hold credentials.
_NOT_SETTINGS = {"tools", "system_instruction", "http_options", "labels"}
_GENAI_TYPE = "$genai"
_PACKED = "$exact"


def to_prompt(model: str, request: LlmRequest) -> Prompt:
    config = request.config
    settings = {name: value for name, value in config if value is not None and name not in _NOT_SETTINGS}
    if isinstance(schema := config.response_schema, type) and issubclass(schema, pydantic.BaseModel):
        settings["response_schema"] = schema.model_json_schema()
    return Prompt(
        model=request.model or model,
        instructions=config.system_instruction,
        tools=dict(_definitions(config)),
        settings=settings,
        messages=tuple(request.contents),  # A model may add to the list as it sends it.
        normalise=dump,
    )


def _definitions(config: types.GenerateContentConfig) -> Iterator[tuple[str, object]]:
    for tool in config.tools or ():
        if isinstance(tool, types.Tool):
            for function in tool.function_declarations or ():
                yield function.name or "", function.model_dump(exclude_none=True)
            # The provider's own tools count by name only, since their options may hold tokens.
            yield from ((kind, None) for kind, options in tool if options and kind != "function_declarations")


def to_answer(responses: Sequence[LlmResponse], *, paid: bool = True) -> Answer:
    """Convert one model call's complete responses. A call without an id gets one, which later attempts reuse."""
    calls = [call for response in responses for call in response.get_function_calls()]
    for call in calls:
        call.id = call.id or _sdk.new_call_id()
    return Answer(
        payload=[dump(response) for response in responses],
        text="".join(text(response.content) for response in responses),
        calls=[Call(call.id or "", call.name or "", dump(call).get("args", {})) for call in calls],
        tokens=_tokens(responses) if paid else Tokens(),
    )


def from_answer(answer: Answer) -> list[LlmResponse]:
    responses = [load(LlmResponse, response) for response in answer.payload]
    for response in responses:
        if response.usage_metadata and (written := response.cache_creation_token_count) is not None:
            # ADK's models add this undeclared attribute for its telemetry, and JSON drops it.
            object.__setattr__(response.usage_metadata, "cache_creation_input_tokens", written)
    return responses


def joined(responses: Sequence[LlmResponse]) -> LlmResponse:
    """Make one response of the complete ones of a stream, which may give the text and the calls separately."""
    parts: list[types.Part] = []
    for part in (part for one in responses for part in (one.content and one.content.parts) or ()):
        # A stream ends its text with an empty part for the signature, which a plain answer has on the text itself.
        is_signature = not part.text and dump(part).keys() <= {"text", "thought_signature"}
        if is_signature and parts and parts[-1].text and not parts[-1].thought_signature:
            parts[-1] = parts[-1].model_copy(update={"thought_signature": part.thought_signature})
        else:
            parts.append(part)
    fields = {name: value for one in responses for name, value in one if value is not None}
    if parts:
        fields["content"] = fields["content"].model_copy(update={"parts": parts})
    return responses[-1].model_copy(update=fields)


def _tokens(responses: Sequence[LlmResponse]) -> Tokens:
    usage = next((r.usage_metadata for r in reversed(responses) if r.usage_metadata), None)
    if usage is None:
        return Tokens(requests=1)
    sent = (usage.prompt_token_count or 0) + (usage.tool_use_prompt_token_count or 0)
    # Gemini counts thinking tokens separately and LiteLLM as part of the answer, so only the total is comparable.
    received = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
    return Tokens(
        requests=1,
        input_tokens=sent,
        output_tokens=usage.total_token_count - sent if usage.total_token_count else received,
        cached_tokens=usage.cached_content_token_count or 0,
        cache_write_tokens=max(response.cache_creation_token_count or 0 for response in responses),
        reasoning_tokens=usage.thoughts_token_count or 0,
    )


def text(content: types.Content | None) -> str:
    return "".join(part.text or "" for part in (content and content.parts) or () if not part.thought)


def dump(model: pydantic.BaseModel) -> Json:
    return model.model_dump(mode="json", exclude_none=True)


def load(kind: type[ModelT], value: Json) -> ModelT:
    # Validating JSON text turns base64 back into bytes and shares nothing with the record.
    return kind.model_validate_json(json.dumps(value))


def tagged(value: Any, owner: str = "the session's state") -> object:
    """Return JSON from which `untagged` rebuilds `value`. `owner` names the value in warnings.

    A `google.genai` object has a short form of its own. ADK needs its type, since it sends a `Part` as media.

    Raises:
        TypeError: The value holds an object that cannot be stored. The message is the name of its type.
    """
    if isinstance(value, pydantic.BaseModel) and getattr(types, type(value).__name__, None) is type(value):
        return {_GENAI_TYPE: type(value).__name__, "value": dump(value)}
    if type(value) is dict and all(type(key) is str for key in value):
        items = {key: tagged(item, owner) for key, item in value.items()}
        return {_GENAI_TYPE: None, "value": items} if _GENAI_TYPE in items or _PACKED in items else items
    if type(value) is list:
        return [tagged(item, owner) for item in value]
    is_simple = value is None or type(value) in (str, bool, float) or (type(value) is int and abs(value) < 2**63)
    return value if is_simple else pack(value, owner)


def untagged(value: Json) -> Any:
    if isinstance(value, list):
        return [untagged(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _PACKED in value:
        return unpack(value, keep_order=True)  # An instruction may show the model a set from the state.
    if (kind := value.get(_GENAI_TYPE)) in ("UserContent", "ModelContent"):  # Their constructors take no role.
        return getattr(types, kind).model_construct(**dict(load(types.Content, value["value"])))
    if kind:
        return load(getattr(types, kind), value["value"])
    return {key: untagged(item) for key, item in (value["value"] if _GENAI_TYPE in value else value).items()}


def has_media(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_media, value.values() if isinstance(value, dict) else value))
    return isinstance(value, types.Part) and bool(value.inline_data)
