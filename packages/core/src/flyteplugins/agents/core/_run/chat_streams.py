"""Checking a Chat Completions stream. SDKs take half of one, or an empty one, for a whole answer."""

from collections.abc import AsyncIterator
from typing import Any

_CONTENT = ("content", "tool_calls", "reasoning_content", "refusal")


class CheckedChatStream:
    """Wraps a stream from OpenAI's client or LiteLLM, and ends it with `NotImplementedError` unless it was whole."""

    def __init__(self, stream: Any) -> None:
        if not hasattr(stream, "__aiter__"):
            raise NotImplementedError("The reply was no stream.")
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[Any]:
        has_content = has_reason = has_usage = False
        async for chunk in self._stream:
            for choice in chunk.choices or ():
                has_content = has_content or any(getattr(choice.delta, name, None) for name in _CONTENT)
                has_reason = has_reason or bool(choice.finish_reason)
            has_usage = has_usage or _has_usage(chunk)
            yield chunk
        if hasattr(self._stream, "uses_openai_chat_stream"):
            _check_litellm(self._stream, has_content=has_content)
        elif not (has_reason and has_usage):
            raise NotImplementedError(f"The stream ended without its {'usage' if has_reason else 'finish reason'}.")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _check_litellm(stream: Any, *, has_content: bool) -> None:
    """LiteLLM makes up a finish reason and a usage if none arrived, so this looks at what it received."""
    # From a chat server's reply that was no stream, it may keep the usage and the reason, and drop the content.
    if not has_content and (stream.uses_openai_chat_stream or not any(map(_has_usage, stream.chunks))):
        raise NotImplementedError("The stream was empty.")
    notes_reason = stream.uses_openai_chat_stream and not stream.is_mock and stream.custom_llm_provider != "ollama"
    if notes_reason and not stream.received_any_finish_reason:
        raise NotImplementedError("The stream ended without its finish reason.")


def _has_usage(chunk: Any) -> bool:
    return bool((usage := getattr(chunk, "usage", None)) and usage.prompt_tokens)
