"""Reads a request into neutral form, with the checks that all providers share."""

import json
import mimetypes
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ._types import Conversation, Failure, Json, ToolResult, WireName

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_MCP_PREFIX = re.compile(r"^mcp__.+?__")
_REMINDER = re.compile(r"\s*<system-reminder>.*?</system-reminder>\s*", re.DOTALL)


def parse_object(raw: str | bytes) -> Json:
    """The JSON object in `raw`, or an empty one if it holds anything else."""
    try:
        value = json.loads(raw)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def result_text(response: Json) -> str:
    """A result that has to be an object, without the wrapper that Google's SDKs put around any other value."""
    wrapped = len(response) == 1 and response.keys() <= {"result", "return_value", "output", "content"}
    value = next(iter(response.values())) if wrapped else response
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def media_type(*locations: str | None) -> str:
    """The first media type that one of these data URLs, URLs or file names reveals."""
    guesses = (mimetypes.guess_type(location)[0] for location in locations if location)
    return next(filter(None, guesses), "application/octet-stream")


def _without_reminders(texts: Iterable[str]) -> str:
    # Joined first, because Claude's CLI adds a line break to the block before a reminder.
    joined = "\n".join(filter(None, texts))
    return "\n".join(filter(None, _REMINDER.split(joined))) if "<system-reminder>" in joined else joined


@dataclass
class _PastCall:
    key: str
    name: str
    args: Json
    result: ToolResult | None = None


class Transcript:
    """A wire reports the parts of a request here, in order.

    A fault is noted rather than raised, so that a test can still inspect a request that was refused.
    """

    def __init__(self) -> None:
        self.refusal: Failure | None = None
        self.full_names: dict[str, str] = {}
        self._tools: dict[str, Json] = {}
        self._instructions: list[str] = []
        self._prompts: list[str] = []
        self._answers: list[str] = []
        self._media: list[str] = []
        self._calls: list[_PastCall] = []
        self._turn = 1
        self._in_assistant_turn = False
        self._calls_in_turn = 0
        self._unsigned: list[str] = []

    def refuse(self, message: str, status: int = 400) -> None:
        self.refusal = self.refusal or Failure(status, message)

    def tool(self, name: str, schema: Json) -> None:
        if not _TOOL_NAME.fullmatch(name):
            self.refuse(f"Invalid tool name {name!r}: it must match ^{_TOOL_NAME.pattern}$.")
        bare = _MCP_PREFIX.sub("", name)
        key = name if bare in self._tools else bare
        self._tools[key] = schema
        self.full_names[key] = name

    def system(self, texts: Iterable[str]) -> None:
        self._instructions.extend(filter(None, texts))

    def user(self, texts: Iterable[str], media: Sequence[str] = ()) -> None:
        text = _without_reminders(texts)
        if text or media:
            self._require_results()
        if text:
            self._prompts.append(text)
            self._turn = 1
            self._unsigned.clear()
        self._media.extend(media)
        self._in_assistant_turn = False

    def assistant(self, texts: Iterable[str] = ()) -> None:
        """Start an assistant turn, or go on with it: SDKs split one turn into several messages."""
        if not self._in_assistant_turn:
            self._require_results()
            self._in_assistant_turn = True
            self._calls_in_turn = 0
            self._turn += 1
        if text := "".join(texts):
            self._answers.append(text)

    def call(self, key: str, name: str, args: Json) -> bool:
        """Note a call that a result will refer to by `key`, and say whether it is the first of its turn."""
        self.assistant()
        self._calls.append(_PastCall(key, _MCP_PREFIX.sub("", name), args))
        self._calls_in_turn += 1
        return self._calls_in_turn == 1

    def unsigned(self, name: str) -> None:
        """Note a call that lacks its signature, which is a fault unless a later prompt follows."""
        self._unsigned.append(name)

    def result(self, key: str, texts: Iterable[str], media: Sequence[str] = ()) -> None:
        self._in_assistant_turn = False
        for call in self._calls:
            if call.key == key and call.result is None:
                call.result = ToolResult(call.name, call.args, _without_reminders(texts), list(media))
                return
        self.refuse(f"No tool call found for the tool result {key!r}.")

    def finish(self) -> None:
        """Make the checks that need the whole history."""
        self._require_results()
        for name in self._unsigned:
            self.refuse(f"Function call {name!r} is missing a thought_signature.")

    def identity(self) -> str:
        """What makes two requests the same question. Instructions and results may hold dates and paths."""
        calls = [(call.name, call.args) for call in self._calls]
        return json.dumps([self._prompts, calls, self._turn], sort_keys=True)

    def conversation(self, *, wire: WireName, model: str, streamed: bool, nonce: str) -> Conversation:
        return Conversation(
            wire=wire,
            model=model,
            streamed=streamed,
            instructions="\n".join(self._instructions),
            tools=self._tools,
            prompts=self._prompts,
            answers=self._answers,
            media=self._media,
            turn=self._turn,
            results=[call.result for call in self._calls if call.result],
            nonce=nonce,
        )

    def _require_results(self) -> None:
        for call in self._calls:
            if call.result is None:
                self.refuse(f"No tool result found after the tool call {call.key!r}.")
