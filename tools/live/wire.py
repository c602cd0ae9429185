"""What a server said, read from its bytes by none of the code under test."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

CHAT, RESPONSES, MESSAGES = "chat/completions", "responses", "messages"


@dataclass(frozen=True)
class Words:
    """A turn's text and its calls' arguments. Ids are left out: they differ even when nothing is sampled."""

    text: str
    calls: list[Any]


def settings(protocol: str, *, call: bool, temperature: float, max_tokens: int) -> dict[str, Any]:
    """The fields that make a server sample, and call a tool or not."""
    limit = {CHAT: "max_completion_tokens", RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}[protocol]
    choice = {"type": "any" if call else "none"} if protocol == MESSAGES else "required" if call else "none"
    return {"temperature": temperature, limit: max_tokens, "tool_choice": choice}


def read(protocol: str, content: bytes) -> Words:
    """The words of an answer, streamed or not."""
    if content.lstrip().startswith(b"{"):
        events = [json.loads(content)]
    else:
        data = (line[5:].strip() for line in content.splitlines() if line.startswith(b"data:"))
        events = [json.loads(item) for item in data if item != b"[DONE]"]
    pieces = {CHAT: _chat, RESPONSES: _responses, MESSAGES: _messages}[protocol]
    parts: defaultdict[int | None, str] = defaultdict(str)
    for event in events:
        for call, piece in pieces(event):
            parts[call] += piece
    return Words(parts.pop(None, ""), [_arguments(text) for text in parts.values()])


def _arguments(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


# Each gives pieces of the text, under `None`, and pieces of a call's arguments, under the call's index.
def _chat(event: Any) -> Iterator[tuple[int | None, str]]:
    for choice in event.get("choices") or ():
        message = choice.get("message") or choice.get("delta") or {}
        yield None, message.get("content") or ""
        for place, call in enumerate(message.get("tool_calls") or ()):
            yield call.get("index", place), call.get("function", {}).get("arguments") or ""


def _responses(event: Any) -> Iterator[tuple[int | None, str]]:
    whole = event["response"] if event.get("type") in ("response.completed", "response.incomplete") else event
    for place, item in enumerate(whole.get("output") or ()):
        if item["type"] == "function_call":
            yield place, item["arguments"]
        elif item["type"] == "message":
            yield None, "".join(part.get("text", "") for part in item["content"])


def _messages(event: Any) -> Iterator[tuple[int | None, str]]:
    for place, block in enumerate(event.get("content") or ()):
        yield (place, json.dumps(block["input"])) if block["type"] == "tool_use" else (None, block.get("text", ""))
    delta = event.get("delta", {})
    yield (event["index"], delta["partial_json"]) if "partial_json" in delta else (None, delta.get("text", ""))
