"""What the server needs from a wire, and what it gives one to send."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from ._transcript import Transcript
from ._types import Call, Failure, Json, Reply, WireName

INPUT_TOKENS = 100
OUTPUT_TOKENS = 10

_OUTPUT_TOOLS = ("final_result", "StructuredOutput", "set_model_response")


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A reply as it will be sent: `calls` holds the offered name and the raw arguments of each call."""

    nonce: str
    text: str
    calls: Sequence[tuple[str, str]]
    reply: Reply

    @classmethod
    def of(cls, reply: Reply, nonce: str, full_names: Mapping[str, str]) -> Self:
        text, calls = reply.text, list(reply.calls)
        if reply.output is not None:
            if tool := next((name for name in _OUTPUT_TOOLS if name in full_names), None):
                calls.append(Call(tool, reply.output))
            else:
                text = json.dumps(dict(reply.output))
        sent = [(full_names.get(call.name, call.name), _raw_args(call)) for call in calls]
        return cls(nonce=nonce, text=text, calls=sent, reply=reply)

    @property
    def reasoning(self) -> str:
        return f"Thinking it over ({self.nonce})."

    @property
    def created(self) -> int:
        return 1_700_000_000 + int(self.nonce[:6], 16)

    @property
    def has_message(self) -> bool:
        return bool(self.text) or not self.calls


def _raw_args(call: Call) -> str:
    return call.args if isinstance(call.args, str) else json.dumps(dict(call.args))


def pieces(text: str) -> list[str]:
    """`text` as up to four deltas."""
    size = max(1, -(-len(text) // 4))
    return [text[start : start + size] for start in range(0, len(text), size)]


@dataclass(frozen=True)
class Event:
    """A server-sent event. `is_text` marks a delta of the answer's text."""

    data: Json | str
    name: str | None = None
    is_text: bool = False
    is_trailer: bool = False  # It follows the answer, and does not say that the answer was whole.

    def encode(self) -> bytes:
        name = f"event: {self.name}\n" if self.name else ""
        data = self.data if isinstance(self.data, str) else json.dumps(self.data)
        return f"{name}data: {data}\n\n".encode()


class Wire(ABC):
    """One request in a provider's protocol."""

    name: ClassVar[WireName]

    def __init__(self, body: Json) -> None:
        self.body = body
        self.model = str(body.get("model", ""))
        self.streamed = bool(body.get("stream"))
        self.transcript = Transcript()

    @abstractmethod
    def read(self) -> None:
        """Report the request to `transcript`."""

    @abstractmethod
    def whole(self, answer: Answer) -> Json:
        """The body of an answer that is not streamed."""

    @abstractmethod
    def events(self, answer: Answer) -> Iterator[Event]:
        """The same answer as a stream."""

    @abstractmethod
    def error(self, failure: Failure) -> Json:
        """The body of an error."""

    def remember(self, answer: Answer) -> None:  # noqa: B027 - most wires are stateless
        """Keep whatever the provider stores of a request that it answered in full."""
