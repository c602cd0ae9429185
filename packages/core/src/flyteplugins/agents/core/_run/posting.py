"""Putting a run's question where people can answer it."""

from .._codec import Json
from .._journal import questions
from .._records.entries import Question
from .._records.waits import as_wait, expiry_of
from .attempt import Attempt


async def publish(attempt: Attempt, question: Question) -> None:
    """Post a question in the shared store, where it can be found by its id."""
    wait = as_wait(question, attempt.state, attempt.outermost_id)
    copy: dict[str, Json] = {name: getattr(wait, name) for name in ("kind", "id", "tool", "args", "prompt", "schema")}
    copy |= {"run": attempt.run_id, "outermost": wait.run_id, "agent": attempt.name, "path": wait.path}
    copy |= {"time": question.time, "expires": expiry_of(question)}
    attempt.posted.add(question.id)
    await questions.post(attempt.stores.shared.records, copy)


async def withdraw_closed(attempt: Attempt, *, ending: bool = False) -> None:
    """Take back the posted questions that have been decided, or that no attempt will come back for."""
    still_open = attempt.state.questions.keys() if attempt.journal or not ending else set()
    if closed := attempt.posted - still_open:
        await questions.withdraw(attempt.stores.shared.records, closed, keep_answers=attempt.journal is not None)
        attempt.posted -= closed
