"""Waits for a run's end, or brings it about."""

import asyncio
import contextlib
import math
import shlex
import time

import flyte

from .._codec import Json
from .._errors import AgentError, BudgetExceededError, ConfigError, RunConflictError, RunFailedError
from .._flyte.backend import BackendError
from .._journal import cancellations, questions, queue, signals
from .._journal.choice import Stores, store_flag, store_or
from .._journal.protocol import Store
from .._records.entries import Cancelled
from .._records.state import Ending, RunState
from .._run.interruption import cancelled_error
from .._run.scope import current_call
from .._text import logger, printable
from . import launching
from .info import RunStatus
from .tree import RunTree, load_tree, not_found

_SECONDS_TO_STOP = 15
_CHECK_SECONDS = 0.05


async def result(store: Store, run_id: str, seconds: float | None) -> Json:
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    call = current_call.get()
    if call and call.address.outermost == run_id and store.location == Stores().shared.location:
        raise ConfigError(f"Run {run_id!r} waits for its own result, which would never come.")
    waiting = call.activity.new_run().awaiting_another_run() if call else contextlib.nullcontext()
    with waiting, signals.listening((store.location, run_id)) as bell:
        while True:
            if (found := await store.get(run_id, summary=True)) is None:
                raise not_found(store, run_id)
            if (state := found.state).finished:
                return _output(state)
            if state.cancelled:
                raise cancelled_error(run_id, state.cancelled)
            if state.ending is Ending.RAISED:
                tree = await load_tree(store, run_id, summary=True)
                if tree.status is RunStatus.FAILED:
                    raise failure(store, tree.state)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"Run {run_id!r} has not ended within {seconds} s. It goes on.")
            await bell.wait(min(left, signals.poll_seconds(store)))


def _output(state: RunState) -> Json:
    if state.output is None and state.last_attempt and state.last_attempt.format == 1:
        raise ConfigError(
            f"An earlier release recorded run {state.id!r} without its output. Call it again to get that."
        )
    return state.output


def failure(store: Store, state: RunState) -> AgentError:
    """An exceeded budget keeps its class, so that a caller can tell it from a bug."""
    way_on = retry_command(store, state) if state.job else "call it again"
    cls = BudgetExceededError if state.error == BudgetExceededError.__name__ else RunFailedError
    error = cls(printable(f"Run {state.id!r} failed with {what_failed(state)} To go on: {way_on}"))
    error._reason = what_failed(state)
    return error


def what_failed(state: RunState) -> str:
    """The last attempt's error, written as the end of a sentence."""
    text = f"{state.error}: {state.job.message}" if state.job and state.job.message else str(state.error)
    return text if text.endswith((".", "?", "!")) else f"{text}."


def retry_command(store: Store, state: RunState) -> str:
    """The command that queues a failed job again. Under the same budget, one that used it up would fail again."""
    budget = state.job.budget if state.job and state.error == BudgetExceededError.__name__ else None
    limits = [name for name in ("cost", "tokens", "turns") if budget and budget.get(name) is not None]
    flags = "".join(f" --{name} LIMIT" for name in limits)
    return f"flyte agents retry {shlex.quote(state.id)}{flags}{store_flag(store)}"


async def cancel(store: Store, run_id: str, reason: str | None, by: str | None) -> None:
    """End a run and its descendants. A live attempt records the end itself, and this waits for that."""
    tree, details = await load_tree(store, run_id, summary=True), {"by": by or questions.operator(), "reason": reason}
    if tree.state.finished:
        return
    deadline = time.monotonic() + _SECONDS_TO_STOP
    # The run itself goes first. Otherwise it would fail on the end of a nested run.
    if (await _cancel_one(store, tree, details, deadline)).finished:
        return
    if tree.state.job and flyte.is_control_plane_available():  # Otherwise the job's pod or a launcher does this.
        try:
            await launching.abort(store, run_id)
        except BackendError as error:
            logger.warning("The job %r is cancelled, but its Flyte run is not aborted yet, because %s", run_id, error)
    for member in list((await load_tree(store, run_id, summary=True)).members())[1:]:
        await _cancel_one(store, member, details, deadline)
    if tree.outermost != run_id and (outer := await store.get(tree.outermost, summary=True)) and outer.state.job:
        await queue.add(store.records, tree.outermost, outer.state.job.name)


async def _cancel_one(store: Store, tree: RunTree, details: dict[str, Json], deadline: float) -> RunState:
    state, run_id = tree.state, tree.state.id
    if state.has_ended:
        return state
    details = await cancellations.request(store.records, run_id, details)
    asked = list(state.questions.values())
    while not state.has_ended:
        with contextlib.suppress(RunConflictError):
            async with store.open(run_id, state.origin) as log:
                state, asked = log.state, list(log.state.questions.values())
                if state.length and not state.has_ended:
                    await log.append(Cancelled(**details))
                break
        if time.monotonic() > deadline:
            logger.warning("Run %r has not stopped yet. It stays cancelled, and stops as soon as it can.", run_id)
            return state
        await asyncio.sleep(_CHECK_SECONDS)
        state = found.state if (found := await store.get(run_id, summary=True)) else state
    await cancellations.remove(store.records, [run_id])
    for question in asked:
        await questions.withdraw(store_or(question.store, store).records, [question.id], keep_answers=True)
    signals.ring((store.location, run_id))
    return state
