"""The model call of the native agent, and its answer as a record."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._codec import Json, dumps, jsonable
from .._errors import require_extra
from .._run.chat_streams import CheckedChatStream
from .._run.steps import Answer, Call
from .._usage import Tokens

if TYPE_CHECKING:
    from flyte.ai.agents import LLMCallable, LLMMessage

# Besides text and calls, what a provider wants back in the next request.
_ECHOED_FIELDS = ("thinking_blocks", "reasoning_items", "provider_specific_fields")
# Claude refuses a thinking block with these words once the instructions, the tools or the messages before it change.
_STALE_THINKING = "bound to a different conversation"


async def call_litellm(model: str, system: str, messages: list[Json], tools: list[Json] | None) -> "LLMMessage":
    """The default `call_llm`."""
    response = await _complete(model, system, messages, tools, None)
    return to_llm_message(_from_response(response), raw=response)


def to_llm_message(answer: Answer, *, raw: object = None) -> "LLMMessage":
    """An answer in the form that a `call_llm` function returns."""
    from flyte.ai.agents import LLMMessage

    calls = [{"id": call.id, "name": call.name, "arguments": call.args} for call in answer.calls]
    return LLMMessage(content=answer.text, tool_calls=calls, raw=raw)


async def ask(
    call_llm: "LLMCallable",
    model: str,
    system: str,
    messages: list[Json],
    tools: list[Json] | None,
    on_text: Callable[[str], None] | None,
) -> Answer:
    """Call the model. The answer's `payload` holds what the assistant's message has beyond its text and its calls."""
    if call_llm is call_litellm:
        return _from_response(await _complete(model, system, messages, tools, on_text))
    reply = await call_llm(model, system, jsonable(messages), tools)
    calls = [
        Call(call.get("id") or f"call_{len(messages)}_{place}", call["name"], jsonable(call.get("arguments") or {}))
        for place, call in enumerate(reply.tool_calls)
    ]
    return Answer(payload={}, text=reply.content or "", calls=calls, tokens=_tokens(reply.raw))


def is_stale_thinking(error: Exception) -> bool:
    return _STALE_THINKING in str(error)


def without_thinking(message: Json) -> Json:
    kept = {name: part for name, part in message.items() if name != "thinking_blocks"}
    if fields := kept.get("provider_specific_fields"):
        kept["provider_specific_fields"] = without_thinking(fields)
    return kept


def to_message(answer: Answer) -> Json:
    extras = answer.payload.get("calls") or [{}] * len(answer.calls)
    calls = [
        # Text that is no JSON object has been refused already, and some providers take no history with it.
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _arguments(call)}, **extra}
        for call, extra in zip(answer.calls, extras, strict=True)
    ]
    message = {"role": "assistant", "content": answer.text, **answer.payload.get("message", {})}
    return message | {"tool_calls": calls} if calls else message


def _arguments(call: Call) -> str:
    return dumps(call.args if isinstance(call.args, dict) else {})


async def _complete(
    model: str, system: str, messages: list[Json], tools: list[Json] | None, on_text: Callable[[str], None] | None
) -> Any:
    require_extra("agent", "litellm")
    import litellm

    # A copy, since LiteLLM edits messages in place.
    request = {"model": model, "messages": jsonable([{"role": "system", "content": system}, *messages])}
    request |= {"tools": tools} if tools else {}
    if on_text is None:
        return await litellm.acompletion(**request)
    chunks = []
    stream = await litellm.acompletion(**request, stream=True, stream_options={"include_usage": True})
    async for chunk in CheckedChatStream(stream):
        chunks.append(chunk)
        if chunk.choices and (text := chunk.choices[0].delta.content):
            on_text(text)
    return litellm.stream_chunk_builder(chunks)


def _from_response(response: Any) -> Answer:
    message = jsonable(response.choices[0].message.model_dump(warnings=False))
    asked = message.get("tool_calls") or ()
    extras = [_non_empty(call, ("extra_content", "provider_specific_fields")) for call in asked]
    return Answer(
        payload=_non_empty(
            {"message": _non_empty(message, _ECHOED_FIELDS), "calls": any(extras) and extras}, ("message", "calls")
        ),
        text=message.get("content") or "",
        calls=[Call(call["id"], call["function"]["name"], call["function"]["arguments"]) for call in asked],
        tokens=_tokens(response),
    )


def _non_empty(fields: dict[str, Json], names: tuple[str, ...]) -> dict[str, Json]:
    kept = {name: fields.get(name) for name in names}
    return {name: part for name, part in kept.items() if (any(part.values()) if isinstance(part, dict) else part)}


def _tokens(response: object) -> Tokens:
    def count(*names: str) -> int:
        found: Any = response
        for name in ("usage", *names):
            found = getattr(found, name, None)
        return found or 0

    return Tokens(
        requests=1,
        input_tokens=count("prompt_tokens"),
        output_tokens=count("completion_tokens"),
        cached_tokens=count("prompt_tokens_details", "cached_tokens"),
        cache_write_tokens=count("prompt_tokens_details", "cache_write_tokens") or count("cache_creation_input_tokens"),
        reasoning_tokens=count("completion_tokens_details", "reasoning_tokens"),
    )
