"""What a script reads and returns, whichever wire the request came on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
WireName = Literal["responses", "chat", "anthropic", "gemini"]


@dataclass(frozen=True)
class Call:
    """A tool call. `args` given as a string is sent raw where the wire allows, so it can be broken JSON."""

    name: str
    args: Mapping[str, Any] | str = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Reply:
    """One model turn.

    Attributes:
        output: Structured output: a call to the SDK's output tool if one is offered, else JSON in place of `text`.
        cut: Close the connection half way through the text of a stream, or the body of any other answer.
        after_first_delta: Called once the first text of a stream is sent. It may block, or raise `Hangup`.
        cached_tokens: How many of the 100 input tokens are reported as read from a cache.
        cache_write_tokens: How many are reported as written to one. Only Responses and Anthropic have that count.
        reasoning_tokens: How many of the 10 output tokens are reported as reasoning.
        ignores_stream: Answer a request for a stream as if it were a plain one, as some proxies do.
        ends_early: End a stream where `cut` would, but tidily, as a proxy may when it loses the provider. On
            Chat Completions, the usage and `[DONE]` still follow.
    """

    text: str = ""
    calls: Sequence[Call] = ()
    output: Mapping[str, Any] | None = None
    cut: bool = False
    after_first_delta: Callable[[], None] | None = None
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    ignores_stream: bool = False
    ends_early: bool = False


@dataclass(frozen=True)
class Failure:
    """An HTTP error in the provider's own shape, which tells the client not to retry."""

    status: int
    message: str = "scripted failure"


class Hangup(Exception):  # noqa: N818 - an instruction to the server, not an error
    """Raised by a script to close the connection with no answer."""


@dataclass(frozen=True)
class ToolResult:
    """A call in the history and what it returned. `media` holds the media types in the result."""

    name: str
    args: Mapping[str, Any]
    text: str
    media: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """One request, in neutral form.

    Attributes:
        instructions: All system text.
        tools: The schema of each offered function tool, by its name without any `mcp__server__` prefix.
        prompts: The texts of the user messages.
        answers: The texts of the earlier assistant messages.
        media: The media types of the images and files in the user messages.
        turn: One more than the assistant turns since the last prompt.
        results: Every tool result in the history, in call order.
        nonce: The same in any provider that is asked the same thing, and new each time that one has answered it.
    """

    wire: WireName
    model: str
    streamed: bool
    instructions: str
    tools: Mapping[str, Mapping[str, Any]]
    prompts: Sequence[str]
    answers: Sequence[str]
    media: Sequence[str]
    turn: int
    results: Sequence[ToolResult]
    nonce: str


Script = Callable[[Conversation], Reply | Failure]


@dataclass(kw_only=True)
class Exchange:
    """A request and what became of it.

    Attributes:
        headers: The request's headers, with names in lower case.
        reply: `None`, with no tokens counted, unless the request was answered in full.
        status: 0 until a status is sent.
    """

    conversation: Conversation
    body: Json
    headers: Mapping[str, str]
    reply: Reply | None = None
    status: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
