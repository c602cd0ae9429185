"""Starts jobs, and queues failed ones again."""

import asyncio
import uuid
from collections.abc import Mapping
from typing import Any

import flyte

from .._codec import digest
from .._errors import ConfigError, RunConflictError
from .._job import Job
from .._journal import launches, questions, queue
from .._journal.protocol import Store
from .._records.entries import Queued, Value
from .._records.paths import VALUE
from .._records.state import RunState
from .._run.budget import Budget
from .._run.identity import Caller
from .._run.interruption import cancelled_error
from .._run.scope import current_namespace, step_around
from .._run.single import single_step
from .._run.step import Step, run_step
from .._text import logger
from . import launching
from .info import RunInfo, RunStatus
from .tree import RunTree, load_tree

_RETRY_SECONDS = 0.02


async def start(
    store: Store, job: Job, inputs: Mapping[str, Any], run_id: str | None, labels: dict[str, str], budget: Budget | None
) -> RunInfo:
    """Queue a job, unless the same job has this id already. If Flyte is to run it, launch it too."""
    task = launching.task_to_launch(job, store)
    run = await _add(store, job, inputs, run_id, labels, budget)
    if task:
        await launching.launch_if_due(store, run.id, task)
    return run


async def _add(
    store: Store, job: Job, inputs: Mapping[str, Any], run_id: str | None, labels: dict[str, str], budget: Budget | None
) -> RunInfo:
    stored, inputs_digest = job.to_stored(inputs)
    is_named = bool(run_id)
    run_id = run_id or await _new_id(digest([job.name, inputs_digest, *step_around()], 20), labels)
    entry = Queued(
        job=job.name, inputs=stored, inputs_digest=inputs_digest, labels=labels or None, budget=_as_json(budget)
    )
    while (found := await store.get(run_id, summary=True)) is None:
        if state := await _queue(store, run_id, entry, length=0):
            return RunTree(state, live=False, outermost=run_id).info()
    known = found.state.job
    if known is None or known.name not in job.aliases:
        other = "a run that is not a job" if known is None else f"the job `{known.name}`"
    elif known.inputs_digest != inputs_digest:
        other = "this job with other inputs"
    elif found.state.labels != labels and is_named:
        other = "this job with other labels"
    else:
        if found.state.labels != labels:
            logger.warning("An earlier attempt has started the job %r with other labels, which it keeps.", run_id)
        return (await load_tree(store, run_id, summary=True)).info()
    raise RunConflictError(f"The id {run_id!r} belongs to {other}. Use another run_id= for a new request.")


async def _new_id(request: str, labels: dict[str, str]) -> str:
    """A random id. A job, a tool or a task records it, so that its next attempt does not start the job again."""
    if current_namespace() is None:
        return uuid.uuid4().hex[:20]

    async def execute(_: int) -> Value:
        async with step.attempting():
            return await step.finish(uuid.uuid4().hex[:20])

    # Labels only choose among like requests, since one may hold a release or a time.
    async with single_step(Caller(name="start_job", input_digests=[request], hint=digest(labels, 20))) as step:
        entry, _ = await run_step(step.attempt, Step(path=VALUE, action="starting a job", execute=execute))
    return str(entry.value)


async def retry(store: Store, run_id: str, budget: Budget | None, by: str | None) -> None:
    while True:
        state = await _failed_job(store, run_id)
        assert state.job is not None
        failed = await launches.latest(store.records, run_id) if flyte.is_control_plane_available() else None
        entry = Queued(job=state.job.name, budget=_as_json(budget), by=by or questions.operator())
        if await _queue(store, run_id, entry, length=state.length):
            break
    if failed:
        await launching.launch_after_retry(store, run_id, failed)


async def _failed_job(store: Store, run_id: str) -> RunState:
    tree = await load_tree(store, run_id, summary=True)
    if tree.state.cancelled:
        raise cancelled_error(run_id, tree.state.cancelled)
    if tree.state.job is None:
        raise ConfigError(f"Run {run_id!r} is not a job. To resume it, call it again, or retry the job around it.")
    if tree.status is not RunStatus.FAILED:
        raise ConfigError(f"The job {run_id!r} is {tree.status}. Only a failed job can be retried.")
    return tree.state


async def _queue(store: Store, run_id: str, entry: Queued, *, length: int) -> RunState | None:
    """Add the entry and its ticket. Return `None` if somebody else holds the log, or has added to it."""
    try:
        async with store.open(run_id, "") as log:
            if log.state.length != length:
                return None
            await queue.add(store.records, run_id, entry.job)  # A worker leaves it alone while we hold the log.
            await log.append(entry)
    except RunConflictError:
        await asyncio.sleep(_RETRY_SECONDS)
        return None
    queue.announce()
    return log.state


def _as_json(budget: Budget | None) -> dict[str, Any] | None:
    return vars(budget) if budget else None
