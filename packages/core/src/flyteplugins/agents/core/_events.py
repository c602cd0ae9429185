"""Events: the one source for the report, the log and streaming."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ._text import logger

EventType: TypeAlias = Literal[
    "agent_start",
    "agent_end",
    "turn_start",
    "text_delta",
    "turn_end",
    "tool_start",
    "tool_end",
    "tool_error",
    "approval_request",
    "approval_decision",
    "drift",
    "ui_update",
]


@dataclass(frozen=True, kw_only=True)
class AgentEvent:
    """Something that happened in a run.

    `path` names the step within `run_id`. `attempt` counts from 1. `replayed` says that the step came from the
    journal. `depth` is 0 in the outermost run, and one more in each run that a tool starts.
    """

    type: EventType
    data: dict[str, Any] = field(default_factory=dict)
    agent: str = ""
    run_id: str = ""
    path: str = ""
    attempt: int = 1
    replayed: bool = False
    depth: int = 0
    time: float = field(default_factory=time.time)


# Called on the thread that runs the step, so a listener must be quick and thread-safe.
Listener: TypeAlias = Callable[[AgentEvent], None]


def publish(event: AgentEvent, listeners: Iterable[Listener]) -> None:
    for listener in listeners:
        try:
            listener(event)
        except Exception:  # noqa: BLE001 - watching a run must not break it
            logger.exception("A listener failed on a %s event; the run goes on.", event.type)
