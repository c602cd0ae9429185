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
_HOOK_ROUNDS = 16  # Of the event loop, in which the hooks that follow a call get to run.


def is_any_returning(attempt: Attempt, path: StepPath) -> bool:
    """Whether a call of the same turn has ended, but the hooks that follow it may not have run yet."""
    return any(other.parent == path.parent for other in attempt.context.returning)


async def wait_for_returns(attempt: Attempt, path: StepPath) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with uncancelled():  # The tool has acted, so a cancellation must not cost it its result.
        await _until(lambda: not is_any_returning(attempt, path) or time.monotonic() > deadline)


def note_return(attempt: Attempt, path: StepPath, rounds: int = _HOOK_ROUNDS) -> None:
    if rounds and attempt.context.running and path in attempt.context.returning:
        asyncio.get_running_loop().call_soon(note_return, attempt, path, rounds - 1)
    else:
        attempt.context.returning.discard(path)


async def note_arrival(attempt: Attempt, path: StepPath) -> None:
    """Note that a call begins. Hold one that was interrupted until those that finished beside it are restored."""
    if not attempt.context.trackers:
        return
    attempt.context.arrived.add(path)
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
    deadline, arrived = time.monotonic() + _PATIENCE_SECONDS, attempt.context.arrived

    def is_ready() -> bool:
        pending = {path for path in after if _is_to_be_restored(attempt, StepPath(path))}
        if time.monotonic() > deadline:  # The SDK has not started the others this time.
            return not pending & arrived
        return not pending and arrived.issuperset(beside)

    await _until(lambda: attempt.fault or is_ready())
    for _ in range(_HOOK_ROUNDS):
        await asyncio.sleep(0)
    attempt.check()


def raised_note(path: StepPath) -> StepPath:
    """Where a call's changes are recorded if it raised, and a hook answered in its place."""
    return path.note("raised")


def _is_to_be_restored(attempt: Attempt, path: StepPath) -> bool:
    if isinstance(attempt.state.step(path).result, CallFinished):
        return True
    return path not in attempt.context.answered and isinstance(attempt.state.step(raised_note(path)).result, Value)


async def _until(condition: Callable[[], object]) -> None:
    while not condition():  # noqa: ASYNC110 - the calls may be on several event loops
        await asyncio.sleep(_POLL_SECONDS)
