"""Putting a run's question where people can answer it."""

from .._codec import Json
from .._journal import questions
from .._records.entries import ApprovalRequested, Question
from .attempt import Attempt


async def publish(attempt: Attempt, question: Question) -> None:
    """Post a question in the shared store, where it can be found by its id."""
    outermost = attempt
    while outermost.outer:
        outermost = outermost.outer
    copy: dict[str, Json] = {
        "kind": questions.APPROVAL if isinstance(question, ApprovalRequested) else questions.OUTCOME,
        "id": question.id,
        "tool": question.tool,
        "args": question.args,
        "expires": question.expires if isinstance(question, ApprovalRequested) else None,
        "run": attempt.run_id,
        "outermost": outermost.run_id,
        "agent": attempt.name,
        "path": question.path.parent,
        "time": question.time,
    }
    attempt.posted.add(question.id)
    await questions.post(attempt.stores.shared.records, copy)


async def withdraw_closed(attempt: Attempt, *, ending: bool = False) -> None:
    """Take back the posted questions that have been decided, or that no attempt will come back for."""
    still_open = attempt.state.questions.keys() if attempt.journal or not ending else set()
    if closed := attempt.posted - still_open:
        await questions.withdraw(attempt.stores.shared.records, closed, keep_answers=attempt.journal is not None)
        attempt.posted -= closed
