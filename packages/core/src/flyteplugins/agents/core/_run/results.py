"""Entries as the results that adapters get, and as events. A live run and a reader of its log both use these."""

from typing import Any

from .._events import EventType
from .._records.entries import ApprovalDecided, ApprovalRequested, CallFinished, Drifted, Turn
from .._records.paths import StepPath
from .outcome import Outcome
from .steps import Answer, Call


def answer_from(turn: Turn, *, replayed: bool = False) -> Answer:
    calls = [Call(*call) for call in turn.calls or ()]
    return Answer(payload=turn.payload, text=turn.text, calls=calls, tokens=turn.tokens, replayed=replayed)


def outcome_from(call: CallFinished, *, replayed: bool = False, live: Outcome | None = None) -> Outcome:
    """The outcome that an entry records. `live` is the one that this attempt made the entry from."""
    return Outcome(
        value=call.result,
        extra=call.extra,
        _exact=call.exact,
        _original=live._original if live and call.exact is not None else (),
        failed=call.failed,
        media_type=call.media_type,
        tokens=call.tokens,
        replayed=replayed,
    )


def event_from(
    entry: Turn | CallFinished | ApprovalRequested | ApprovalDecided | Drifted, model: str = ""
) -> tuple[EventType, StepPath, dict[str, Any]]:
    """The type, path and data of the event that reports an entry. `model` is that of a turn."""
    match entry:
        case Turn():
            said = {"text": entry.text, "calls": [name for _, name, _ in entry.calls or ()]}
            cost = {"tokens": entry.tokens, "seconds": entry.ms / 1000}
            return "turn_end", entry.path, {"turn": entry.path.turn_number, "model": model, **said, **cost}
        case CallFinished():
            outcome, data = outcome_from(entry), {"tool": entry.tool, "seconds": entry.ms / 1000}
            if outcome.failed:
                return "tool_error", entry.path, {**data, "error": outcome.text}
            return "tool_end", entry.path, {**data, "result": outcome.text if outcome.media_type else outcome.value}
        case ApprovalRequested():
            return "approval_request", entry.path.parent, {"id": entry.id, "tool": entry.tool, "args": entry.args}
        case ApprovalDecided():
            facts = {"approved": entry.approved, "reason": entry.reason, "by": entry.by, "at": entry.at}
            return "approval_decision", entry.path.parent, {"id": entry.id, "tool": entry.tool, **facts}
        case Drifted():
            return "drift", entry.path, {"changes": entry.changes, "policy": entry.policy}
