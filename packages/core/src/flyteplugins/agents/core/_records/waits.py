"""What a run waits for, as its users see it."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from .entries import ApprovalRequested, Asked, Question
from .state import RunState


@dataclass(frozen=True, kw_only=True)
class Wait:
    """Something that a run cannot go on without.

    Attributes:
        id: The id to pass to `Runs.approve`, `deny`, `answer` or `resolve`.
        kind: "approval" for a call that needs approval, "question" for `ask_user`, "sleep" for `durable_sleep`, or
            "outcome" for an interrupted call that is not retry-safe.
        run_id: The outermost run.
        tool: The tool that was called, for an approval or an outcome.
        args: Its arguments, as JSON.
        prompt: What a question asks.
        schema: The JSON schema that its answer must fit.
        since: When the wait began, or when the interrupted call started.
        until: When a sleep ends, or when a request expires, if it does.
        asked_by: The run that waits. It differs from `run_id` for a sub-agent, and within a job.
        agent: That run's agent.
        path: The call's path in that run.
    """

    id: str
    kind: Literal["approval", "question", "sleep", "outcome"]
    run_id: str
    tool: str | None
    args: Any
    prompt: str | None = None
    schema: dict[str, Any] | None = None
    since: datetime
    until: datetime | None
    asked_by: str
    agent: str
    path: str


def as_wait(question: Question, state: RunState, outermost: str) -> Wait:
    particular: dict[str, Any]
    if isinstance(question, Asked):
        kind = "sleep" if question.prompt is None else "question"
        particular = {"kind": kind, "tool": None, "args": None, "prompt": question.prompt, "schema": question.schema}
    else:
        kind = "approval" if isinstance(question, ApprovalRequested) else "outcome"
        particular = {"kind": kind, "tool": question.tool, "args": question.args}
    return Wait(
        id=question.id,
        run_id=outermost,
        since=to_datetime(question.time),
        until=None if (expires := expiry_of(question)) is None else to_datetime(expires),
        asked_by=state.id,
        agent=state.agent,
        path=str(question.path.parent),
        **particular,
    )


def oldest_first(waits: Iterable[Wait]) -> list[Wait]:
    return sorted(waits, key=lambda wait: (wait.since, wait.id))


def expiry_of(question: Question) -> float | None:
    return question.expires if isinstance(question, ApprovalRequested | Asked) else None


def to_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
