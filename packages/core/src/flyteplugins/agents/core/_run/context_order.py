"""Calls that run side by side reach a context in the same order in every attempt.

Hooks run around each call in every attempt, and may change the context too. A call's record holds the values that
fields had as it ended, so it is right only if the same hooks have run by the time that it is restored.
"""

import asyncio
import time
from collections.abc import Callable, Collection

from .._records.entries import CallFinished, Value
from .._records.paths import StepPath
from .attempt import Attempt
from .lingering import uncancelled

_PATIENCE_SECONDS = 2
_POLL_SECONDS = 0.001
_HOOK_ROUNDS = 16  # A call with a timeout has a task of its own, and its hooks run just after that has ended.


async def wait_for_returns(attempt: Attempt, path: StepPath) -> None:
    """Wait until the hooks of the calls that have ended in the same turn as `path` have run.

    Hooks may wait for anything, our own records included, so this gives up after a while.
    """
    deadline, ended = time.monotonic() + _PATIENCE_SECONDS, attempt.context.ended

    def have_returned() -> bool:
        return not any(other.parent == path.parent for other in ended.returning())

    with uncancelled():  # The tool has acted, so a cancellation must not cost it its result.
        await _until(lambda: have_returned() or time.monotonic() > deadline)


def note_return(attempt: Attempt, path: StepPath) -> None:
    """Note that a call, live or replayed, is about to return to the SDK."""
    if attempt.context.trackers:
        attempt.context.ended.add(path, asyncio.current_task())


def note_reached(attempt: Attempt, path: StepPath) -> None:
    """Note that this task has come to the call at `path`, so the hooks of its earlier calls are over."""
    attempt.context.ended.move_on(asyncio.current_task(), path.parent)
    attempt.context.arrived.add(path)


async def note_arrival(attempt: Attempt, path: StepPath) -> None:
    """Note that a call begins. Hold one that was interrupted until those that finished beside it are restored."""
    if not attempt.context.trackers:
        return
    note_reached(attempt, path)
    attempt.context.answered.add(path)
    if attempt.state.step(path).started:
        records = [entry for entry in attempt.state.results(path.parent) if isinstance(entry, CallFinished)]
        earlier = [entry.path for entry in records if path in (entry.context or {}).get("beside", ())]
        attempt.context.follows[path] = earlier
        await wait_for_turn(attempt, after=earlier, beside=())


async def wait_for_turn(attempt: Attempt, *, after: Collection[str], beside: Collection[str]) -> None:
    """Wait until the calls `after` have been replayed, and those `beside` have begun, as they had the first time."""
    if not (attempt.context.trackers and (after or beside)):
        return
    deadline, arrived, ended = time.monotonic() + _PATIENCE_SECONDS, attempt.context.arrived, attempt.context.ended

    def is_ready() -> bool:
        pending = {path for path in after if _is_to_be_restored(attempt, StepPath(path))}
        if time.monotonic() > deadline:  # The SDK has not started the others this time.
            return not pending & arrived
        return not pending and set(ended.returning()).isdisjoint(after) and arrived.issuperset(beside)

    await _until(lambda: attempt.fault or is_ready())
    attempt.check()


def raised_note(path: StepPath) -> StepPath:
    """Where a call's changes are recorded if it raised, and a hook answered in its place."""
    return path.note("raised")


def _is_to_be_restored(attempt: Attempt, path: StepPath) -> bool:
    if isinstance(attempt.state.step(path).result, CallFinished):
        return True
    return path not in attempt.context.answered and isinstance(attempt.state.step(raised_note(path)).result, Value)


async def _until(condition: Callable[[], object]) -> None:
    """Wait until `condition` has held for a few rounds of the event loop."""
    rounds = 0
    while (rounds := rounds + 1 if condition() else 0) <= _HOOK_ROUNDS:  # noqa: ASYNC110 - there may be several loops
        await asyncio.sleep(0 if rounds else _POLL_SECONDS)
