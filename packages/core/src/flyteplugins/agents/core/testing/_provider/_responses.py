"""OpenAI Responses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from ._openai import OpenAIWire
from ._responses_calls import CALL_TYPES, call_item, read_item
from ._signatures import sign, verify
from ._transcript import media_type, parse_object
from ._types import Json
from ._wire import INPUT_TOKENS, OUTPUT_TOKENS, Answer, Event, pieces

# The id of a message or a call names its reasoning item and its place after it, so the order is checked with no state.
_OWN_ID = re.compile(r"(?:msg|fc|call)_(?P<nonce>[0-9a-f]+)_(?P<place>\d+)")


@dataclass
class Store:
    """What the server keeps between requests: output items, and the history up to each response, by id."""

    items: dict[str, Json] = field(default_factory=dict)
    histories: dict[str, list[Json]] = field(default_factory=dict)


class Responses(OpenAIWire):
    name = "responses"

    def __init__(self, body: Json, store: Store) -> None:
        super().__init__(body)
        self._store = store
        self._stored_items = {} if body.get("store") is False else store.items
        self._history: list[Json] = []

    def read(self) -> None:
        self.transcript.system([self.body.get("instructions") or ""])
        for tool in self.body.get("tools") or ():
            if tool["type"] == "function":
                self.read_function(tool)
        self.read_format((self.body.get("text") or {}).get("format") or {})
        self._history = [*self._earlier_items(), *self._input_items()]
        self._check_reasoning()
        for item in self._history:
            self._read_item(item)

    def _earlier_items(self) -> list[Json]:
        if conversation := self.body.get("conversation"):
            self.transcript.refuse(f"Conversation {conversation!r} not found.", 404)
        previous = self.body.get("previous_response_id")
        if previous and previous not in self._store.histories:
            self.transcript.refuse(f"Previous response with id {previous!r} not found.", 404)
        return self._store.histories.get(previous or "", [])

    def _input_items(self) -> Iterator[Json]:
        given = self.body.get("input") or []
        for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
            if item.get("type") != "item_reference":
                yield item
            elif item["id"] in self._stored_items:
                yield self._stored_items[item["id"]]
            else:
                self.transcript.refuse(f"Item with id {item['id']!r} not found.", 404)

    def _check_reasoning(self) -> None:
        seen = set()
        for item, following in zip_longest(self._history, self._history[1:]):
            if item.get("type") == "reasoning":
                nonce = self._nonce_of_reasoning(item)
                seen.add(nonce)
                if following is None or not _comes_first(following, nonce):
                    self.transcript.refuse(f"Item 'rs_{nonce}' was provided without its required following item.")
            elif (own := _OWN_ID.fullmatch(item.get("id") or "")) and own["nonce"] not in seen:
                self.transcript.refuse(f"Item {item['id']!r} was provided without its required 'reasoning' item.")

    def _nonce_of_reasoning(self, item: Json) -> str:
        item_id: str = item.get("id") or ""
        if encrypted := item.get("encrypted_content"):
            signed_id = verify(encrypted)
            if signed_id is None or item_id not in ("", signed_id):
                self.transcript.refuse(f"The encrypted content of item {item_id!r} could not be verified.")
            item_id = signed_id or item_id
        elif item_id not in self._stored_items:
            self.transcript.refuse(f"Item with id {item_id!r} not found.", 404)
        return item_id.removeprefix("rs_")

    def _read_item(self, item: Json) -> None:
        match item.get("type") or "message", item.get("role"):
            case "message", "system" | "developer":
                self.transcript.system(_content(item["content"])[0])
            case "message", "user":
                self.transcript.user(*_content(item["content"]))
            case "message", "assistant":
                self.transcript.assistant(_content(item["content"])[0])
            case "function_call", _:
                self.transcript.call(item["call_id"], item["name"], parse_object(item["arguments"]))
            case "function_call_output", _:
                self.transcript.result(item["call_id"], *_content(item["output"]))
            case "compaction", _:
                self.transcript.system([item["encrypted_content"]])
            case _ if "type" in item:
                read_item(item, self.transcript)

    def remember(self, answer: Answer) -> None:
        if self.body.get("store") is not False:
            output = _output(answer, self.body)
            self._store.items.update({item["id"]: item for item in output})
            self._store.histories[f"resp_{answer.nonce}"] = [*self._history, *output]

    def whole(self, answer: Answer) -> Json:
        return {
            "id": f"resp_{answer.nonce}",
            "object": "response",
            "created_at": answer.created,
            "status": "completed",
            "model": self.model,
            "output": _output(answer, self.body),
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": True,
            "previous_response_id": self.body.get("previous_response_id"),
            "tool_choice": self.body.get("tool_choice") or "auto",
            "tools": self.body.get("tools") or [],
            "usage": {
                "input_tokens": INPUT_TOKENS,
                "input_tokens_details": {
                    "cached_tokens": answer.reply.cached_tokens,
                    "cache_write_tokens": answer.reply.cache_write_tokens,
                },
                "output_tokens": OUTPUT_TOKENS,
                "output_tokens_details": {"reasoning_tokens": answer.reply.reasoning_tokens},
                "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
            },
        }

    def events(self, answer: Answer) -> Iterator[Event]:
        for number, (kind, fields) in enumerate(_response_events(self.whole(answer))):
            name = f"response.{kind}"
            yield Event({"type": name, "sequence_number": number, **fields}, name, kind == "output_text.delta")


class Compaction(Responses):
    """`/responses/compact`. The script's text is the summary, which later requests show as part of the instructions."""

    def remember(self, answer: Answer) -> None:
        """A compaction is not stored."""

    def whole(self, answer: Answer) -> Json:
        prompts = [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
            for item in self._history
            if item.get("role") == "user"
            for text in _content(item["content"])[0]
        ]
        summary = {"type": "compaction", "id": f"cmp_{answer.nonce}", "encrypted_content": answer.text}
        return super().whole(answer) | {"object": "response.compaction", "output": [*prompts, summary]}


def _comes_first(item: Json, nonce: str) -> bool:
    """Whether `item` is the one that came straight after this reasoning, as far as its remaining ids tell."""
    if item.get("type") not in CALL_TYPES and item.get("role") != "assistant":
        return False
    item_id = item.get("id") or item.get("call_id")
    return not item_id or item_id.endswith(f"_{nonce}_0")


def _content(content: str | list[Json]) -> tuple[list[str], list[str]]:
    if isinstance(content, str):
        return [content], []
    media = [
        media_type(*(part.get(key) for key in ("image_url", "file_data", "file_url", "filename")))
        for part in content
        if part["type"] in ("input_image", "input_file")
    ]
    return [part["text"] for part in content if "text" in part], media


def _output(answer: Answer, body: Json) -> list[Json]:
    items: list[Json] = []
    if answer.has_message:
        items.append(
            {
                "type": "message",
                "id": f"msg_{answer.nonce}_0",
                "role": "assistant",
                "status": "completed",
                "phase": "commentary" if answer.calls else "final_answer",
                "content": [{"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}],
            }
        )
    for place, (name, args) in enumerate(answer.calls, start=len(items)):
        ids = {"id": f"fc_{answer.nonce}_{place}", "call_id": f"call_{answer.nonce}_{place}"}
        items.append(call_item(name, args, ids, body.get("tools") or ()))
    reasoning = {
        "type": "reasoning",
        "id": f"rs_{answer.nonce}",
        "summary": [{"type": "summary_text", "text": answer.reasoning}],
        "encrypted_content": sign(f"rs_{answer.nonce}"),
    }
    return [reasoning, *items]


_Events = Iterator[tuple[str, Json]]


def _response_events(response: Json) -> _Events:
    started: Json = {**response, "status": "in_progress", "output": [], "usage": None}
    yield "created", {"response": started}
    yield "in_progress", {"response": started}
    for index, item in enumerate(response["output"]):
        item_events = {"reasoning": _reasoning_events, "message": _message_events, "function_call": _call_events}
        for kind, fields in item_events.get(item["type"], _whole_item_events)(item):
            owner = {} if "item" in fields else {"item_id": item["id"]}
            yield kind, {"output_index": index, **owner, **fields}
        yield "output_item.done", {"output_index": index, "item": item}
    yield "completed", {"response": response}


def _whole_item_events(item: Json) -> _Events:
    yield "output_item.added", {"item": item}


def _reasoning_events(item: Json) -> _Events:
    (part,) = item["summary"]
    yield "output_item.added", {"item": {"type": "reasoning", "id": item["id"], "summary": []}}
    yield "reasoning_summary_part.added", {"summary_index": 0, "part": {**part, "text": ""}}
    yield "reasoning_summary_text.delta", {"summary_index": 0, "delta": part["text"]}
    yield "reasoning_summary_text.done", {"summary_index": 0, "text": part["text"]}
    yield "reasoning_summary_part.done", {"summary_index": 0, "part": part}


def _message_events(item: Json) -> _Events:
    (part,) = item["content"]
    yield "output_item.added", {"item": {**item, "status": "in_progress", "content": []}}
    yield "content_part.added", {"content_index": 0, "part": {**part, "text": ""}}
    for piece in pieces(part["text"]):
        yield "output_text.delta", {"content_index": 0, "delta": piece, "logprobs": []}
    yield "output_text.done", {"content_index": 0, "text": part["text"], "logprobs": []}
    yield "content_part.done", {"content_index": 0, "part": part}


def _call_events(item: Json) -> _Events:
    yield "output_item.added", {"item": {**item, "status": "in_progress", "arguments": ""}}
    for piece in pieces(item["arguments"]):
        yield "function_call_arguments.delta", {"delta": piece}
    yield "function_call_arguments.done", {"name": item["name"], "arguments": item["arguments"]}
