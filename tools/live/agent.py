"""The program that gets killed: an agent of one kind that writes a story, a line per tool call."""

import asyncio
import importlib
import json
import secrets
import sys
from pathlib import Path
from typing import Any

from flyteplugins.agents.core.testing import loopback_only

KINDS = ("openai", "openai-chat", "pydanticai", "pydanticai-chat", "adk", "native", "claude")
LINES = 3
PROMPT = "Call note with one short line of a story."
NOTES, RESULT = Path("notes.jsonl"), Path("result.json")


def note(line: str) -> str:
    """Write down one line of the story."""
    with NOTES.open("a") as notes:
        print(json.dumps({"line": line}), file=notes)
    more = len(NOTES.read_text().splitlines()) < LINES
    # The number is random, so that a result which was made anew cannot pass for the recorded one.
    return f"Saved as {secrets.randbelow(10**6)}. {PROMPT if more else 'Now say goodbye in one short sentence.'}"


def configured(kind: str, model: str) -> tuple[str, dict[str, Any]]:
    """The adapter's module and its keywords. Each SDK finds the proxy and the key in its usual variables."""
    match kind:
        case "openai" | "openai-chat":
            import agents
            import openai

            wire = agents.OpenAIResponsesModel if kind == "openai" else agents.OpenAIChatCompletionsModel
            return "openai", {"model": wire(model, openai.AsyncOpenAI())}
        case "pydanticai":
            return "pydanticai", {"model": f"openai-responses:{model}"}
        case "pydanticai-chat":
            return "pydanticai", {"model": f"openai-chat:{model}"}
        case "adk":
            from google.adk.models.lite_llm import LiteLlm

            return "adk", {"model": LiteLlm(f"openai/{model}")}
        case "native":
            return "core.native", {"model": f"openai/{model}"}
        case _:  # Anthropic refuses a forced tool choice while thinking is on.
            return "claude", {"model": model, "thinking": {"type": "disabled"}}


async def main(kind: str, model: str, mode: str) -> None:
    module, keywords = configured(kind, model)
    adapter = importlib.import_module(f"flyteplugins.agents.{module}")
    keywords |= {"tools": [note], "instructions": "You write stories.", "run_id": "live", "max_turns": 12}
    turns: list[dict[str, Any]] = []
    if mode == "stream":
        async for event in adapter.stream_agent(PROMPT, **keywords):
            if event.type == "turn_end":
                turns.append({"text": event.data["text"], "calls": []})
            elif event.type == "tool_start":
                turns[-1]["calls"].append(event.data["args"])
        output = event.data["result"].output
    else:
        output = await adapter.run_agent(PROMPT, **keywords)
    await asyncio.to_thread(RESULT.write_text, json.dumps({"output": output, "turns": turns}))


if __name__ == "__main__":
    with loopback_only():
        asyncio.run(main(*sys.argv[1:]))
