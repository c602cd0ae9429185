"""A run's messages, in a form that is valid before any later run's."""

import json

from flyteplugins.agents.core.adapter import Json

from . import _cli
from ._codec import blocks


def lasting(sent: list[Json], answer: Json) -> list[Json]:
    """What was `sent` for the last turn, and its `answer`.

    Thinking goes, since its signature holds only after the very same history. So do the CLI's notes on the day and
    the folder, which each run has anew.
    """
    # A call that ends the run, such as the one that hands over structured output, never gets a result.
    last = [_text(json.dumps(block["input"])) if block["type"] == "tool_use" else block for block in blocks(answer)]
    messages = [*sent, {"role": "assistant", "content": last}]
    kept = ({"role": m["role"], "content": list(filter(_lasts, blocks(m)))} for m in messages if m["role"] != "system")
    return [message for message in kept if message["content"]]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _lasts(block: Json) -> bool:
    if block["type"] == "text":
        return bool(block["text"].strip()) and not _cli.is_reminder(block["text"])
    return "thinking" not in block["type"]
