"""Model requests, model answers and tool calls, in a form that is the same for every SDK."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._codec import Json, is_too_deep
from .._usage import Tokens


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """A model request, described so that a retry can tell whether it is asking the same thing.

    Only the model's name and digests of the other fields are stored. Leave out all credentials, and whatever differs
    between two equal runs, such as timestamps and ids that the SDK generates.

    Attributes:
        model: The model's name.
        instructions: The system prompt.
        tools: The definition of each tool that the model can call, by name.
        settings: The model's settings, such as its temperature.
        messages: The whole conversation so far.
        normalise: Turns a message into the value to digest. It is called only for the messages that are new since the
            last turn.
    """

    model: str
    instructions: object = None
    tools: Mapping[str, object] = field(default_factory=dict)
    settings: object = None
    messages: Sequence[Any] = ()
    normalise: Callable[[Any], object] = lambda message: message


@dataclass(frozen=True)
class Call:
    """A tool call that the model asked for.

    Attributes:
        id: The id that the provider or the SDK gave the call.
        name: The tool's name.
        args: The arguments. Text is parsed if it is a JSON object, and otherwise kept as it is.
    """

    id: str
    name: str
    args: Json

    def __post_init__(self) -> None:
        if isinstance(self.args, str):
            try:
                parsed = json.loads(self.args or "{}")
            except (ValueError, RecursionError):
                return
            # A turn's record nests the arguments three levels deep, and those count towards the depth limit.
            if isinstance(parsed, dict) and not is_too_deep([[[parsed]]]):
                object.__setattr__(self, "args", parsed)


@dataclass(frozen=True, kw_only=True)
class Answer:
    """The model's complete answer to one request.

    Attributes:
        payload: The SDK's response as JSON, with everything that is needed to rebuild it exactly.
        text: The text of the answer.
        calls: The tool calls that it asks for.
        tokens: The tokens that the request used.
        replayed: Whether the answer was read from the journal.
    """

    payload: Json
    text: str = ""
    calls: Sequence[Call] = ()
    tokens: Tokens = field(default_factory=lambda: Tokens(requests=1))
    replayed: bool = False
