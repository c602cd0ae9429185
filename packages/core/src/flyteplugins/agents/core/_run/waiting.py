"""Waiting for an answer or a deadline, at almost no cost."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

from .._folder.hold import current_hold, pausing
from .._journal import signals
from .._records.entries import Question
from .._records.waits import Wait, as_wait
from . import interruption
from .attempt import Attempt

T = TypeVar("T")

_LONGEST_SLEEP = 60  # The event loop's clock stands still while a laptop sleeps, and a deadline does not.


class ExpiredError(Exception):
    """The deadline came first."""


def wait_for(attempt: Attempt, question: Question) -> Wait:
    return as_wait(question, attempt.state, attempt.outermost_id)


@contextlib.asynccontextmanager
async def suspendable(attempt: Attempt, question: Question, *, at_once: bool = False) -> AsyncIterator[None]:
    """Mark a block that only waits for a recorded question, so that the run may be suspended within it."""
    after = attempt.activity.supervisor.suspend_after
    if attempt.journal is None:  # A later attempt would repeat all its work.
        patience = math.inf
    elif at_once or attempt.options.on_wait == "suspend":
        patience = 0
    else:
        patience = math.inf if after is None else after
    async with (
        pausing(attempt.holds.get(question.path.parent) or current_hold.get(), is_wait=True),
        attempt.activity.at(question.path).waiting(wait_for(attempt, question), patience),
    ):
        yield
    await interruption.check_not_being_cancelled(attempt)


async def first(
    attempt: Attempt,
    deadline: float | None,
    source: Coroutine[Any, Any, T | None],
    *,
    meanwhile: Coroutine[Any, Any, T | None] | None = None,
) -> T | None:
    """What `source` returns, unless `meanwhile` returns something other than `None` before that.

    Raises:
        ExpiredError: The deadline has come.
        BaseException: Whatever stops this attempt, or one around it, during the wait.
    """
    tasks = [asyncio.ensure_future(one) for one in (source, meanwhile) if one]
    try:
        with signals.listening(attempt.activity.supervisor) as bell:
            for task in tasks:
                task.add_done_callback(lambda _: bell.ring())
            while True:
                attempt.check_with_outer()
                found = next((task.result() for task in tasks if task.done() and task.result() is not None), None)
                if found is not None or tasks[0].done():
                    return found
                if (left := math.inf if deadline is None else deadline - time.time()) <= 0:
                    raise ExpiredError
                await bell.wait(min(left, _LONGEST_SLEEP))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
