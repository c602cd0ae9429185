"""What goes into a step and what comes out, in terms that every SDK shares."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._codec import Json, is_too_deep
from .._usage import Tokens


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """A model request, for telling whether a retry asks the same. Only the model's name and digests are stored.

    Leave out whatever differs between two equal runs (timestamps, ids that the SDK makes up) and all credentials.
    `tools` maps each name that the model can call to its definition. `messages` is the whole history; only the
    messages that are new since the last turn pass through `normalise`.
    """

    model: str
    instructions: object = None
    tools: Mapping[str, object] = field(default_factory=dict)
    settings: object = None
    messages: Sequence[Any] = ()
    normalise: Callable[[Any], object] = lambda message: message


@dataclass(frozen=True)
class Call:
    """A tool call that the model asked for. `args` is an object, or the text that failed to parse as one."""

    id: str
    name: str
    args: Json

    def __post_init__(self) -> None:
        if isinstance(self.args, str):
            try:
                parsed = json.loads(self.args or "{}")
            except (ValueError, RecursionError):
                return
            if isinstance(parsed, dict) and not is_too_deep([[[parsed]]]):  # As deep as it lies in a turn's record.
                object.__setattr__(self, "args", parsed)


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A whole model turn. `payload` is the SDK's response as JSON, complete enough to rebuild it exactly."""

    payload: Json
    text: str = ""
    calls: Sequence[Call] = ()
    tokens: Tokens = field(default_factory=lambda: Tokens(requests=1))
    replayed: bool = False
