"""Keep a resumed conversation identical to what the provider has already been sent.

A new CLI process writes the same history differently: it has another date and folder, and we denied it the calls that
had already finished. Thinking signatures and the prompt cache are valid only if a live request continues the exact
messages of the earlier attempt.
"""

import hashlib
import itertools
import json
import operator
from collections.abc import Mapping
from dataclasses import dataclass

from flyteplugins.agents.core.adapter import Json, Prompt

from . import _cli
from ._codec import blocks


@dataclass(frozen=True)
class _Part:
    """The system prompt or the tools: as this CLI wrote them, as they were sent, and a digest of their source."""

    written: Json = None
    sent: Json = None
    source: str = ""


class _Normaliser:
    """Takes the cache breakpoints out of one request after another, with work only for the messages that are new."""

    def __init__(self) -> None:
        self._given: list[Json] = []
        self._normal: list[Json] = []

    def __call__(self, messages: list[Json]) -> list[Json]:
        kept = _common_prefix_length(messages, self._given)
        self._given, self._normal = messages, [*self._normal[:kept], *map(_without_cache_control, messages[kept:])]
        return self._normal


class History:
    def __init__(self) -> None:
        self._written: list[Json] = []
        self._sent: list[Json] = []
        # Pairs of lengths up to which the two lists correspond. Only one of them may have been compacted.
        self._marks = [(0, 0)]
        self._counterparts: dict[str, Json] = {}
        self._parts = {"system": _Part(), "tools": _Part()}
        self._normalise_written, self._normalise_sent = _Normaliser(), _Normaliser()

    @property
    def sent(self) -> list[Json]:
        """The messages of the latest turn's request."""
        return self._sent

    def inherit(self, messages: list[Json]) -> None:
        """Leave out of the record what a first request has from a resumed session, which every attempt finds there."""
        length = max((place for place, message in enumerate(messages, 1) if message["role"] == "assistant"), default=0)
        self._written = self._sent = self._normalise_written(messages)[:length]
        self._marks = [(place, place) for place in range(length + 1)]

    def pin(self, body: Json, prompt: Prompt, results: Mapping[str, Json], notices: Mapping[str, list[str]]) -> Json:
        """Return the request to send for the CLI's `body`.

        `results` replace the tool results with their ids. `notices` are what hooks said after each of the latest calls.
        """
        written = self._normalise_written(body["messages"])
        kept = _common_prefix_length(written, self._written)
        start, end = max(mark for mark in self._marks if mark[0] <= kept)
        known = self._counterparts if kept < len(self._written) else {}
        sent = self._sent[:end] + [
            known.get(digest(m)) or _with_results(_with_notices(m, notices), results) for m in written[start:]
        ]
        same = _common_prefix_length(sent, written) if len(sent) == len(written) else 0
        sent[:same] = body["messages"][:same]
        for place in range(same - min(len(sent), len(written)), 0):
            original = body["messages"][place]
            sent[place] = original if sent[place] == written[place] else _formatted_like(sent[place], original)
        parts = {
            name: part.sent
            for name, part in self._parts.items()
            if name in body and (body[name], _source(name, prompt)) == (part.written, part.source)
        }
        return {**body, **parts, "messages": sent}

    def change(self, request: Json, prompt: Prompt) -> Json:
        """Return what a request adds to the previous one. A number among the messages is an index into that one's."""
        sent = self._normalise_sent(request["messages"])
        kept = _common_prefix_length(sent, self._sent)
        places = {digest(message): place for place, message in enumerate(self._sent[kept:], kept)}
        change = {"kept": kept, "messages": [places.get(digest(message), message) for message in sent[kept:]]}
        for name, part in self._parts.items():
            if (current := [request.get(name), _source(name, prompt)]) != [part.sent, part.source]:
                change[name] = current
        return change

    def advance(self, body: Json, change: Json) -> None:
        """Move past a turn, live or replayed, for which the CLI wrote `body` and the record has `change`."""
        written = self._normalise_written(body["messages"])
        added = [self._sent[item] if isinstance(item, int) else item for item in change["messages"]]
        sent, kept = self._sent[: change["kept"]] + added, _common_prefix_length(written, self._written)
        marks = [mark for mark in self._marks if mark[0] <= kept and mark[1] <= change["kept"]]
        start, end = marks[-1]
        if len(written) - start == len(sent) - end:
            pairs = zip(written[start:], sent[end:], strict=True)
            self._counterparts |= {
                digest(as_written): as_sent for as_written, as_sent in pairs if as_written != as_sent
            }
        same = _common_prefix_length(sent, written)
        sent[:same] = written[:same]  # Later comparisons then find the same objects.
        self._written, self._sent, self._marks = written, sent, [*marks, (len(written), len(sent))]
        for name, part in self._parts.items():
            self._parts[name] = _Part(body.get(name), *change.get(name, (part.sent, part.source)))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _source(name: str, prompt: Prompt) -> str:
    return digest(prompt.instructions if name == "system" else prompt.tools)


def _common_prefix_length(first: list[Json], second: list[Json]) -> int:
    """Most messages are the same object in both lists, and need no comparing. The loop over those runs in C."""
    length = min(len(first), len(second))
    distinct = itertools.compress(range(length), map(operator.is_not, first, second))
    return next((place for place in distinct if first[place] != second[place]), length)


def _without_cache_control(message: Json) -> Json:
    """Return a message without the cache breakpoint that the CLI moves along with each request."""
    if isinstance(message["content"], list) and not any("cache_control" in block for block in message["content"]):
        return message
    content = [{name: part for name, part in block.items() if name != "cache_control"} for block in blocks(message)]
    return {**message, "content": content}


def _formatted_like(message: Json, like: Json) -> Json:
    """Give `message` the content format and the cache breakpoint of the message that it replaces."""
    content = message["content"]
    if isinstance(like["content"], str) and [block["type"] for block in content] == ["text"]:
        return {**message, "content": content[0]["text"]}
    marked = [block["cache_control"] for block in blocks(like) if "cache_control" in block]
    if marked and content and "thinking" not in content[-1]["type"]:
        return {**message, "content": [*content[:-1], {**content[-1], "cache_control": marked[-1]}]}
    return message


def _with_notices(message: Json, notices: Mapping[str, list[str]]) -> Json:
    """Append what a hook said after a call to that call's result, as the CLI does.

    For a skipped call we say it from a `PreToolUse` hook. The CLI appends that to the result before or, if there is
    none, keeps all the turn's reminders apart.
    """
    results = [block for block in message["content"] if block["type"] == "tool_result"]
    texts = [block.get("text", "") for block in message["content"][len(results) :]]
    unplaced = [(place, text) for place, one in enumerate(results) for text in notices.get(one["tool_use_id"], ())]
    if not (unplaced and all(map(_cli.is_reminder, texts))):
        return message

    def owner(reminder: str, otherwise: int) -> int:
        found = next((notice for notice in unplaced if f"\n{notice[1]}\n" in reminder), None)
        return unplaced.pop(unplaced.index(found))[0] if found else otherwise

    parts = [_cli.split_reminders(result.get("content", "")) for result in results]
    appended, apart = [list[str]() for _ in results], _cli.one_by_one(texts)
    for place, (_, reminders) in enumerate(parts):
        for reminder in _cli.one_by_one(reminders):
            appended[owner(reminder, place)].append(reminder)
    while apart and not _cli.kept_apart(apart):
        reminder = apart.pop(0)
        appended[owner(reminder, -1)].append(reminder)
    results = [
        {**result, "content": _cli.with_reminders(own, reminders)}
        for result, (own, _), reminders in zip(results, parts, appended, strict=True)
    ]
    return {**message, "content": [*results, *({"type": "text", "text": text} for text in apart)]}


def _with_results(message: Json, results: Mapping[str, Json]) -> Json:
    content, takes_reminders = list[Json](), False
    for place, block in enumerate(message["content"]):
        if block["type"] == "tool_result" and (recorded := results.get(block["tool_use_id"])):
            result = dict(recorded)
            takes_reminders = not result.pop("refused", False)
            reminders = _cli.split_reminders(block.get("content", ""))[1]
            # Every result of a message must come before its texts.
            is_last = not any(later["type"] == "tool_result" for later in message["content"][place + 1 :])
            if is_last and (apart := _cli.kept_apart(reminders)):
                content += [result, *({"type": "text", "text": text} for text in apart)]
                takes_reminders = False
            else:
                content.append(_with_reminders(result, reminders))
        elif takes_reminders and _cli.is_reminder(text := block.get("text", "")) and not _cli.kept_apart([text]):
            # The CLI keeps its reminders apart from a denial, such as ours, and appends them to any other result.
            content[-1] = _with_reminders(content[-1], [text])
        else:
            content.append(block)
            takes_reminders = False
    return {**message, "content": content}


def _with_reminders(result: Json, reminders: list[str]) -> Json:
    own, earlier = _cli.split_reminders(result["content"])
    return {**result, "content": _cli.with_reminders(own, [*earlier, *reminders])} if reminders else result
