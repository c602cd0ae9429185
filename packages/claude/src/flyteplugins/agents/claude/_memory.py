"""Prepare a run's messages for memory, so that they are valid as the history of any later run."""

import json
from collections.abc import Sequence

from flyteplugins.agents.core.adapter import Json

from . import _cli
from ._codec import blocks


def messages_to_keep(sent: list[Json], answer: Json) -> list[Json]:
    """Return the messages that were `sent` for the last turn, followed by its `answer`.

    Thinking blocks are dropped, because their signatures are valid only after exactly the same history. So are the
    CLI's reminders about the date and the folder, which it adds again in each run. A reference to a tool that
    a search found becomes text, because the API refuses it in a request that does not define that tool.
    """
    # A call that ends the run, such as the one that hands over structured output, never gets a result.
    last = [_text(json.dumps(block["input"])) if block["type"] == "tool_use" else block for block in blocks(answer)]
    messages = [*without_references(sent, referenced_tools(sent)), {"role": "assistant", "content": last}]
    kept = (
        {"role": m["role"], "content": list(filter(_should_keep, blocks(m)))} for m in messages if m["role"] != "system"
    )
    return [message for message in kept if message["content"]]


def referenced_tools(messages: Sequence[Json]) -> set[str]:
    """Return the names of the tools that the results of tool searches refer to."""
    results = (block["content"] for message in messages for block in blocks(message) if _has_parts(block))
    return {part["tool_name"] for content in results for part in content if part["type"] == "tool_reference"}


def without_references(messages: Sequence[Json], tools: set[str]) -> list[Json]:
    """Return the messages with text in place of each reference to one of `tools`."""

    def as_text(part: Json) -> Json:
        if part["type"] == "tool_reference" and part["tool_name"] in tools:
            return _text(f"Found the tool {part['tool_name']}. Search for it again if it is not loaded.")
        return part

    def changed(block: Json) -> Json:
        return {**block, "content": list(map(as_text, block["content"]))} if _has_parts(block) else block

    return [{**message, "content": list(map(changed, blocks(message)))} for message in messages]


def _has_parts(block: Json) -> bool:
    return bool(block["type"] == "tool_result" and isinstance(block.get("content"), list))


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _should_keep(block: Json) -> bool:
    if block["type"] == "text":
        return bool(block["text"].strip()) and not _cli.is_reminder(block["text"])
    return "thinking" not in block["type"]
