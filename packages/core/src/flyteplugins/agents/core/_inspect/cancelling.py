"""Cancels a run and its descendants, whether or not an attempt is live."""

import asyncio
import contextlib
import time

import flyte

from .._codec import Json
from .._errors import RunConflictError
from .._flyte.backend import BackendError
from .._journal import cancellations, questions, queue, signals
from .._journal.choice import store_or
from .._journal.protocol import Store
from .._records.entries import Cancelled
from .._records.state import RunState
from .._text import logger
from . import launching
from .tree import RunTree, load_tree

_SECONDS_TO_STOP = 15
_CHECK_SECONDS = 0.05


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
