"""Ending an attempt from outside its own code, because it is cancelled or suspended.

Like `asyncio.timeout`, this cancels the attempt's task, and raises the real reason once the task has unwound. So
neither an SDK nor an `except Exception` can catch it on the way.
"""

import asyncio
import contextlib
import functools
from collections.abc import Iterator

from .._codec import Json
from .._errors import JournalError, RunCancelledError
from .._journal import cancellations, signals
from .._records.entries import Cancelled
from .._records.waits import Wait
from .._text import printable
from .attempt import Attempt
from .supervisor import RunSuspended


async def check_not_cancelled(attempt: Attempt) -> None:
    """Raise `RunCancelledError` for a cancelled run. If its log does not say so yet, record that first."""
    state, journal = attempt.state, attempt.journal
    if journal and state.length and not (state.finished or state.cancelled):  # noqa: SIM102
        if request := await cancellations.requested(journal.records, attempt.run_id):
            await record_cancellation(attempt, Cancelled(**request))
    if state.cancelled:
        raise cancelled_error(attempt.run_id, state.cancelled)


async def record_cancellation(attempt: Attempt, entry: Cancelled) -> None:
    assert attempt.journal
    await attempt.write(entry)
    await cancellations.remove(attempt.journal.records, [attempt.run_id])


def cancelled_error(run_id: str, entry: Cancelled) -> RunCancelledError:
    reason = f" ({entry.reason})" if entry.reason else ""
    what = f"cancelled by {entry.by}{reason}"
    error = RunCancelledError(
        printable(f"Run {run_id!r} was {what}, and never runs again. ") + "To do the work after all, use a new run_id=."
    )
    error._reason = what
    return error


@contextlib.contextmanager
def interruptible(attempt: Attempt) -> Iterator[None]:
    """Let `Runs.cancel` end the block and, for an outermost run, a suspension. Enter it in the attempt's own task."""
    task, supervisor = asyncio.current_task(), attempt.activity.supervisor
    assert task
    cancelling, reasons = task.cancelling(), list[BaseException]()

    def interrupt(reason: BaseException) -> None:
        if not reasons:
            task.cancel()
            attempt.stop(asyncio.CancelledError())
            if attempt.is_outermost:
                supervisor.stop()
        reasons.append(reason)

    def suspend(waits: list[Wait]) -> None:
        interrupt(RunSuspended(attempt.run_id, waits))

    def on_request(request: Json | JournalError) -> None:
        if not isinstance(request, JournalError) and not (attempt.cancellation or attempt.state.finished):
            attempt.cancellation = Cancelled(**request)
            interrupt(cancelled_error(attempt.run_id, attempt.cancellation))

    def cancel_unless_unwinding() -> None:
        if cancel in supervisor.open_runs and task.cancelling() == cancelling:
            task.cancel()

    cancel = functools.partial(task.get_loop().call_soon_threadsafe, cancel_unless_unwinding)
    if attempt.is_outermost:
        supervisor.suspend = suspend
    else:
        supervisor.open_runs.add(cancel)
    journal = attempt.journal
    try:
        with cancellations.expecting(journal, attempt.run_id, on_request) if journal else contextlib.nullcontext():
            yield
    finally:
        supervisor.open_runs.discard(cancel)
        if attempt.is_outermost:
            supervisor.suspend = None
        if reasons and task.uncancel() <= cancelling:  # Otherwise our caller has cancelled it too.
            raise reasons[-1] from None


async def check_not_being_cancelled(attempt: Attempt) -> None:
    """After an answer, which may have raced with a cancellation, wait for the poll that ends the attempt."""
    for run in attempt.with_outer():
        is_open = not (run.state.finished or run.state.ending)
        if run.journal and is_open and await cancellations.requested(run.journal.records, run.run_id):
            with signals.listening(run.activity.supervisor) as bell:
                while True:
                    attempt.check_with_outer()
                    await bell.wait(signals.poll_seconds(run.journal))
