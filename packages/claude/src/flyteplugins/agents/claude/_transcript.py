"""Merge what a retry's CLI wrote in its transcript with what earlier attempts have put in the session."""

import collections
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flyteplugins.agents.core.adapter import Json

from ._codec import blocks
from ._history import digest

_PROMPT = "prompt"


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
    end = next((place for place in later if names[place].startswith((_PROMPT, "answer"))), len(names))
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
    return None if block.get("text", "").startswith("[Request interrupted") else f"{_PROMPT} {digest(blocks(message))}"


def keys(entries: Sequence[Json]) -> list[str]:
    """Return each entry's `key`, or empty text. A prompt that was sent again gets a number."""
    seen, found = collections.Counter[str](), list[str]()
    for name in (key(entry) or "" for entry in entries):
        seen[name] += 1
        found.append(f"{name} {seen[name]}" if name.startswith(_PROMPT) else name)
    return found


@dataclass(frozen=True)
class Merge:
    """How to bring a session up to date: keep its first `kept` entries, and then add `added`."""

    kept: int
    added: list[Json]


def merge(stored: list[Json], start: int, written: list[Json], done: int, *, may_drop: bool) -> Merge | None:
    """Work out what a session lacks of a response. Returns `None` if it has the whole response.

    Args:
        stored: The session's entries. Those from `start` on were added since the run began.
        start: See `stored`.
        written: The entries that this attempt's CLI has written. Those from `done` on are the response.
        done: See `written`.
        may_drop: Whether the half of the response that a killed CLI left can be taken out. That is the cleaner way,
            since a CLI that is being killed invents results. Otherwise the response goes on from where the two differ.
    """
    have, ours = [""] * start + keys(stored[start:]), keys(written)
    new = [name for name in ours[done:] if name]
    if set([name for name in new if not name.startswith(_PROMPT)] or new[:1]) <= set(have):
        return None
    earlier = set(filter(None, ours[:done]))
    after = max((place + 1 for place, name in enumerate(have) if name in earlier), default=start)
    prompts = [place for place in range(after, len(have)) if have[place].startswith(_PROMPT)]
    kept, first = len(stored), done
    if may_drop and all(have[place] in new for place in prompts):
        kept = min(prompts, default=kept)
        while kept > after and stored[kept - 1]["type"] == "queue-operation":
            kept -= 1
    else:
        for place in (place for place in range(done, len(ours)) if ours[place]):
            if ours[place] not in have:
                break
            first = place + 1
    added, last = written[first:], leaf(stored[:kept])
    known = {None, *(entry.get("uuid") for entry in (*stored[:kept], *added))}
    return Merge(kept, [one if one.get("parentUuid") in known else one | {"parentUuid": last} for one in added])
