"""Read and write the CLI's transcripts, and recognise their entries in another attempt."""

import collections
import json
from collections.abc import Sequence
from pathlib import Path

from flyteplugins.agents.core.adapter import Json

from ._codec import blocks
from ._history import digest

PROMPT = "prompt"


def read(file: Path | None) -> list[Json]:
    """Return a transcript's entries, without a line that a killed CLI left unfinished."""
    entries = []
    for line in file.read_bytes().split(b"\n") if file and file.exists() else ():
        try:
            entries.append(json.loads(line))
        except ValueError:
            continue
    return entries


def write(file: Path, entries: Sequence[Json], *, append: bool = False) -> None:
    """Add to a transcript, or replace it in one step."""
    target = file if append else file.with_suffix(".new")
    file.parent.mkdir(parents=True, exist_ok=True)
    target.touch(mode=0o600)
    with target.open("a" if append else "w", encoding="utf-8") as lines:
        lines.writelines(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries)
    target.replace(file)


def leaf(entries: Sequence[Json]) -> str | None:
    """Return the id of the last entry that is part of the conversation. The others only describe the session."""
    return next((entry["uuid"] for entry in reversed(entries) if "parentUuid" in entry), None)


def up_to(entries: list[Json], last: str | None) -> list[Json]:
    """Return the entries as they were when `last` was the `leaf`, or none if it is not among them."""
    places = [place for place, entry in enumerate(entries) if "parentUuid" in entry]
    ends = dict(zip((entries[place]["uuid"] for place in places), [*places[1:], len(entries)], strict=False))
    return entries[: ends.get(last, 0)]


def last_answer(entries: Sequence[Json]) -> str | None:
    """Return the `key` of the last block that the model wrote. Unlike an id, it is the same in a replayed session."""
    return next(filter(None, (key(entry) for entry in reversed(entries) if entry["type"] == "assistant")), None)


def up_to_prompt_after(entries: list[Json], answer: str | None) -> list[Json]:
    """Return the entries as they were when `answer` was the `last_answer`, or none if it is not among them."""
    names = keys(entries)
    if answer not in names:
        return []
    later = range(max(place for place, name in enumerate(names) if name == answer) + 1, len(names))
    end = next((place for place in later if names[place].startswith((PROMPT, "answer"))), len(names))
    return up_to(entries, leaf(entries[:end]))


def key(entry: Json) -> str | None:
    """Name an answer's block, a call's result or a prompt in a way that is the same in every attempt."""
    message = entry.get("message") if entry["type"] in ("assistant", "user") else None
    if not (message and message["content"]) or entry.get("isMeta") or entry.get("isCompactSummary"):
        return None
    block = blocks(message)[0]
    if entry["type"] == "assistant":
        part = block.get("id") or block.get("text") or block.get("thinking")
        return None if message.get("model") == "<synthetic>" else f"answer {message.get('id')} {digest(part)}"
    if block["type"] == "tool_result":
        return f"result {block['tool_use_id']} {bool(block.get('is_error'))}"
    return None if block.get("text", "").startswith("[Request interrupted") else f"{PROMPT} {digest(blocks(message))}"


def keys(entries: Sequence[Json]) -> list[str]:
    """Return each entry's `key`, or empty text. A prompt that was sent again gets a number."""
    seen, found = collections.Counter[str](), list[str]()
    for name in (key(entry) or "" for entry in entries):
        seen[name] += 1
        found.append(f"{name} {seen[name]}" if name.startswith(PROMPT) else name)
    return found


def names(entries: Sequence[Json]) -> list[str]:
    """As `keys`, but name the rest of the conversation too, such as reminders, by its content and its parent."""
    found, by_id = keys(entries), dict[str | None, str]()
    for place, entry in enumerate(entries):
        if "parentUuid" in entry:
            parent = by_id.get(entry["parentUuid"], entry["parentUuid"])
            content = entry.get("attachment") or entry.get("subtype") or entry.get("message", {}).get("content")
            by_id[entry["uuid"]] = found[place] = found[place] or digest([parent, content])
    return found
