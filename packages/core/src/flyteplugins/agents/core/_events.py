"""The events that a run emits. The report, the log and streams are all built from them."""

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
    "question",
    "answer",
    "files",
    "drift",
    "ui_update",
]


@dataclass(frozen=True, kw_only=True)
class AgentEvent:
    """Something that happened in a run.

    Attributes:
        type: What happened, such as "turn_end" or "tool_start".
        data: The details, whose keys depend on `type`.
        agent: The name of the agent.
        run_id: The run in which it happened. A sub-agent has a run of its own.
        path: The step within that run, such as "turn-2/call-1". It is empty for the run itself.
        attempt: The number of the run's attempt, counted from 1.
        replayed: Whether the step was read from the journal, and not executed again.
        depth: 0 in the outermost run, and one more for each level of nested runs.
        time: When it happened, as a Unix timestamp.
        cursor: What `Runs.watch` takes as `after=` to go on after this event. It is empty in an event from elsewhere.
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
    cursor: str = ""


# Called on the thread that runs the step, so a listener must be quick and thread-safe.
Listener: TypeAlias = Callable[[AgentEvent], None]


def publish(event: AgentEvent, listeners: Iterable[Listener]) -> None:
    """Call each listener with the event. An exception from a listener is logged, and not raised."""
    for listener in listeners:
        try:
            listener(event)
        except Exception:  # noqa: BLE001 - watching a run must not break it
            logger.exception("A listener failed on a %s event; the run goes on.", event.type)
