"""Warnings, and one error, that tell users what a run's identity means for them, where it could surprise them."""

import asyncio
import contextlib
import functools
import shlex
import time
from collections.abc import Sequence

from .._errors import JournalError, drift_error
from .._flyte.context import current_task
from .._journal.protocol import Store
from .._text import logger, printable
from .attempt import Attempt
from .identity import OTHER_BRANCH_SECONDS, USE_A_SECRET, Caller, RunNamespace, derived_ids
from .scope import current_call


async def explain_start(attempt: Attempt, caller: Caller) -> None:
    name, namespace, task = attempt.name, attempt.identity.namespace, current_task()
    if attempt.journal is None:
        if attempt.options.durable:
            warn_unstored()
        return
    if attempt.state.finished and not attempt.is_in_job:  # A job replays its runs at every wake.
        logger.warning("Run %r of %r has already finished: replaying its recorded steps.", attempt.run_id, name)
    if namespace is None:
        return
    if task and task.unnamed and not current_call.get():
        _explain_resume(task.run_name)
    # Once is enough, since the earlier runs that this attempt has not come to only get fewer.
    if not attempt.state.attempts and name not in namespace.started_afresh:
        earlier = await attempt.journal.with_origin(attempt.identity.origin)
        if attempt.is_in_job and not attempt.is_sub_agent:
            earlier = [*earlier, *await _renamed(attempt, namespace, caller)]
            is_strict = attempt.options.on_drift == "raise"
            if is_strict or not attempt.options._was_given("on_drift"):
                await _check_none_left(attempt.journal, namespace, name, earlier, finished_too=is_strict)
        if name not in namespace.started_afresh and (left := [one for one in earlier if one not in namespace.opened]):
            await _warn_afresh(attempt.journal, caller, left[0])
        namespace.started_afresh.add(name)


async def _renamed(attempt: Attempt, namespace: RunNamespace, caller: Caller) -> list[str]:
    """The job's runs with this input and another name that this attempt has not come to."""
    outer, journal = attempt.outer, attempt.journal
    if not (outer and journal and outer.state.attempts > 1 and (job := await journal.get(outer.run_id, summary=True))):
        return []
    found = [await journal.get(run_id, summary=True) for run_id in job.children if run_id not in namespace.opened]
    starts = {one.state.id: start for one in found if one and (start := one.state.first_attempt)}
    return [
        run_id
        for run_id, start in starts.items()
        if start.agent != caller.name
        and run_id == derived_ids(namespace.key, start.agent, caller.input_digests[0], start.occurrence)[1]
    ]


async def _check_none_left(
    journal: Store, namespace: RunNamespace, name: str, earlier: Sequence[str], *, finished_too: bool
) -> None:
    """A job runs again at every wake, so an input that changes would repeat work without any crash."""
    found = [await journal.get(run_id, summary=True) for run_id in earlier if run_id not in namespace.opened]
    left = {one.state.id for one in found if one and (finished_too or not one.state.has_ended)}
    deadline = time.monotonic() + OTHER_BRANCH_SECONDS
    while left := left - namespace.opened:
        if time.monotonic() > deadline:
            raise drift_error(
                printable(f"This job starts {name!r} afresh, but has not come back to its run {min(left)}. ")
                + "If this is the same work, its name or its input differs between attempts (a timestamp in it?).",
                'Keep them the same, the input with a durable_step. If it is other work, pass on_drift="continue".',
            )
        await asyncio.sleep(0.02)


async def _warn_afresh(journal: Store, caller: Caller, left: str) -> None:
    start = None
    with contextlib.suppress(JournalError):  # A damaged run must not stop another.
        async with journal.connected():
            start = found.state.first_attempt if (found := await journal.get(left, summary=True)) else None
    if start and start.agent != caller.name:
        cause = printable(f"That run has the same input, and the name {start.agent!r}.")
    elif start and (change := caller.tool_context_change(start)):
        cause = f"That run has {change}. {USE_A_SECRET}"
    else:
        cause = "If this is the same work, its input differs between attempts (a timestamp in it?)."
    logger.warning(
        "Starting %r afresh, although an earlier attempt left its run %s, which this one has not replayed. %s "
        "Keep the input the same, or pin the run with run_id=.",
        caller.name,
        left,
        cause,
    )


@functools.cache
def warn_unstored() -> None:
    logger.warning(
        "Steps are not being stored, because this code runs outside a Flyte task and has no run_id=. "
        "Pass run_id= to make the run resumable, or durable=False to silence this."
    )


@functools.lru_cache(maxsize=64)
def warn_step_unstored(name: str) -> None:
    logger.warning(
        "The step `%s` is not being stored, because it is outside any run, job or Flyte task, so it runs every time. "
        "Call it from a tool, a job or a task.",
        printable(name),
    )


@functools.lru_cache(maxsize=64)
def _explain_resume(run_name: str) -> None:
    logger.warning(
        "If this run is interrupted, resume it with the same task and inputs: flyte run --local --name %s ... "
        "(in Python: flyte.with_runcontext(name=...)).",
        printable(shlex.quote(run_name)),
    )
