"""What becomes of a job whose attempt did not finish it: it waits, is retried, or has failed."""

import asyncio
import random
import time
from dataclasses import replace

import flyte.errors

from .._errors import JournalError, LaunchError, OutcomeUnknownError, RunConflictError, ToolTaskError
from .._inspect.tree import RunTree
from .._records.entries import AttemptEnded
from .._records.job import PROCESS_DIED, JobState
from .._records.waits import Wait
from .._run.failure import causes, is_providers
from .._run.supervisor import RunSuspended
from .._text import shorten
from .suspicion import Suspicion

_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 300
_LONGEST_MESSAGE = 2000
_PASSING_FAULTS = (JournalError, LaunchError, RunConflictError, ToolTaskError, flyte.errors.RuntimeSystemError)


def after_suspension(waits: list[Wait], *, has_more_to_do: bool) -> AttemptEnded:
    ended = _waiting_for(waits, RunSuspended.__name__)
    return replace(ended, due=ended.time) if has_more_to_do else ended


def after_death(tree: RunTree, max_attempts: int) -> AttemptEnded:
    """The end that the latest attempt could not record, because its process died."""
    job = _job(tree)
    if tree.needs_only_answers:
        # It gets one more attempt, in case its own code had something left to do beside the waits.
        if job.died:
            return _waiting_for(tree.waits, RunSuspended.__name__)
        return AttemptEnded(error=PROCESS_DIED, interrupted=True, due=time.time())
    ended = _with_strike(tree, PROCESS_DIED, "Its process died.")
    if ended.strikes >= max_attempts and Suspicion.of(job, max_attempts) is Suspicion.LAST_CHANCE:
        return replace(ended, message=f"Its process died, and {ended.strikes} attempts in a row recorded no step.")
    return replace(ended, due=ended.time + (_pause(ended.strikes - 1) if ended.strikes > 1 else 0))


def after_error(tree: RunTree, error: BaseException, max_attempts: int) -> AttemptEnded:
    whole = error
    while isinstance(error, BaseExceptionGroup):  # As from a `TaskGroup`, whose own message says nothing.
        error = error.exceptions[0]
    name = type(error).__name__
    if isinstance(error, asyncio.CancelledError | KeyboardInterrupt):
        return AttemptEnded(error=name, interrupted=True, due=time.time())
    if isinstance(error, flyte.errors.BaseRuntimeError):  # Of a child task's exception, Flyte keeps the name.
        name = error.code
    is_unknown = isinstance(error, OutcomeUnknownError) or name == OutcomeUnknownError.__name__
    if is_unknown and tree.waits:  # From a task, which cannot suspend its parent.
        return _waiting_for(tree.waits, name)
    # A provider's message may quote a key.
    ended = _with_strike(tree, name, None if is_providers(error) else shorten(str(error), _LONGEST_MESSAGE))
    may_pass = is_providers(whole) or any(isinstance(cause, _PASSING_FAULTS) for cause in causes(whole))
    return _retried(ended, max_attempts) if may_pass else ended


def after_dead_run(tree: RunTree, message: str, max_attempts: int) -> AttemptEnded:
    """The end for a Flyte run that has ended by itself, as when its image cannot be pulled or it runs out of memory."""
    return _retried(_with_strike(tree, "FlyteRunEnded", shorten(message, _LONGEST_MESSAGE)), max_attempts)


def _retried(ended: AttemptEnded, max_attempts: int) -> AttemptEnded:
    return replace(ended, due=ended.time + _pause(ended.strikes)) if ended.strikes < max_attempts else ended


def _waiting_for(waits: list[Wait], error: str) -> AttemptEnded:
    due = min((wait.until.timestamp() for wait in waits if wait.until), default=None)
    return AttemptEnded(error=error, interrupted=True, due=due, waits=[wait.id for wait in waits])


def _with_strike(tree: RunTree, error: str, message: str | None) -> AttemptEnded:
    job, steps = _job(tree), sum(member.state.steps for member in tree.members())
    return AttemptEnded(error=error, message=message, steps=steps, strikes=0 if steps > job.steps else job.strikes + 1)


def _pause(strikes: int) -> float:
    """It doubles with each strike, and varies so that the jobs of one outage do not all come back at once."""
    seconds = min(_FIRST_PAUSE_SECONDS * 2.0 ** min(max(strikes - 1, 0), 30), _LONGEST_PAUSE_SECONDS)
    return seconds * random.uniform(0.75, 1)


def _job(tree: RunTree) -> JobState:
    assert tree.state.job is not None
    return tree.state.job
