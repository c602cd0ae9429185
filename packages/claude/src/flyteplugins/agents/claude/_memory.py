"""Prepare a run's messages for memory, so that they are valid as the history of any later run."""

import json

from flyteplugins.agents.core.adapter import Json

from . import _cli
from ._codec import blocks


def messages_to_keep(sent: list[Json], answer: Json) -> list[Json]:
    """Return the messages that were `sent` for the last turn, followed by its `answer`.

    Thinking blocks are dropped, because their signatures are valid only after exactly the same history. So are the
    CLI's reminders about the date and the folder, which it adds again in each run.
    """
    # A call that ends the run, such as the one that hands over structured output, never gets a result.
    last = [_text(json.dumps(block["input"])) if block["type"] == "tool_use" else block for block in blocks(answer)]
    messages = [*sent, {"role": "assistant", "content": last}]
    kept = (
        {"role": m["role"], "content": list(filter(_should_keep, blocks(m)))} for m in messages if m["role"] != "system"
    )
    return [message for message in kept if message["content"]]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _should_keep(block: Json) -> bool:
    if block["type"] == "text":
        return bool(block["text"].strip()) and not _cli.is_reminder(block["text"])
    return "thinking" not in block["type"]
