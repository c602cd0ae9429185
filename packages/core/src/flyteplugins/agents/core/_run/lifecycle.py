"""The start and the end of an attempt, as they are written to the log."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from .._codec import Json, TooBigError
from .._errors import AgentError, ConfigError, drift_error
from .._flyte import references
from .._flyte.context import current_task
from .._folder.hold import current_hold
from .._journal import signals
from .._journal.choice import Stores
from .._journal.log import Log
from .._records.entries import FORMAT, AttemptEnded, AttemptStarted
from .._records.paths import ROOT
from .._records.state import JOB, RunState
from .._text import logger
from . import posting
from .attempt import Attempt
from .failure import Kind, classify
from .identity import USE_A_SECRET, Caller, Identity, another_callers
from .interruption import check_not_cancelled, record_cancellation
from .lingering import RunningCalls, wait_for_earlier_attempt
from .meter import Meter
from .options import RunOptions
from .scope import current_call
from .step import Drift
from .supervisor import Activity


@contextlib.asynccontextmanager
async def opening(
    identity: Identity, name: str, options: RunOptions, stores: Stores, activity: Activity
) -> AsyncIterator[Attempt]:
    """Become the run's one writer, and read its log. Raises `RunCancelledError` if the run has been cancelled."""
    parent, journal = current_call.get(), None
    if parent and activity.supervisor.is_stopped:  # As in a `finally` block. Its start would leave an unfinished run.
        raise asyncio.CancelledError
    async with contextlib.AsyncExitStack() as stack:
        log, running = Log(RunState(id=identity.run_id)), RunningCalls()
        stack.callback(running.closed.set_result, None)
        if identity.stored:
            journal = stores.shared if identity.pinned else stores.of_flyte_run
            stack.callback(signals.ring, (journal.location, identity.run_id))
            await wait_for_earlier_attempt(journal.location, identity.run_id)
            log = await stack.enter_async_context(journal.open(identity.run_id, identity.origin))
        if identity.namespace:
            identity.namespace.check_not_a_workers(name, log.state)
        outer, hold = parent.attempt if parent else None, current_hold.get() if parent else None
        attempt = Attempt(
            name=name,
            options=options,
            identity=identity,
            log=log,
            stores=stores,
            journal=journal,
            activity=activity,
            outermost_id=(parent and parent.address.outermost) or identity.run_id,
            meters=parent.meters if parent else (),
            depth=parent.address.depth + 1 if parent else 0,
            outer=outer,
            resources=stack,
            running=running,
            folder=hold.folder if hold else outer.folder if outer else None,
            outer_hold=hold,
            forked=log.state.forked or bool(parent and parent.address.forked),
            posted=set(log.state.questions),
            previous_error=log.state.error,
            given=references.collect(options.tool_context) | (parent.known_references() if parent else {}),
        )
        if identity.claim:
            identity.claim.on_conflict = attempt.stop
        stack.push_async_callback(_tidy_up, attempt)
        await check_not_cancelled(attempt)
        try:
            yield attempt
        finally:
            if identity.claim:
                identity.claim.on_conflict = None  # The namespace keeps the claim, and need not keep the attempt.
            if journal and not attempt.state.finished:
                ends = attempt.running.close_later(journal.location, identity.run_id, stack)
                if outer and attempt.folder and attempt.folder is outer.folder:  # Their captures go to an outer log.
                    outer.running.nested += ends
            else:
                attempt.running.abandon()


async def _tidy_up(attempt: Attempt) -> None:
    try:
        await posting.withdraw_closed(attempt, ending=True)
    except AgentError:
        logger.warning("Could not withdraw the requests of run %r.", attempt.run_id, exc_info=True)


async def start_meter(attempt: Attempt) -> None:
    """Have the run's budget, if it has one, count its turns and those of the runs that it starts."""
    if (budget := attempt.options.budget) is None:
        return
    meter = Meter(
        budget=budget,
        run_id=attempt.run_id,
        stores=attempt.stores,
        activity=attempt.activity,
        is_stored=attempt.journal is not None,
        may_be_copied=bool((task := current_task()) and task.on_cluster),
        # A job that has been queued again has no previous error.
        expects_usage=attempt.state.attempts > 1 and attempt.previous_error in (None, ConfigError.__name__),
        record=attempt.write if attempt.journal else None,
        stop=None if attempt.state.job else attempt.stop,  # A job's own code may handle the error.
    )
    if attempt.state.attempts > 1 and budget.key is None:
        await meter.load()
    attempt.meters += (meter,)


async def record_start(attempt: Attempt, sdk: str, caller: Caller, input: Json = None) -> Drift | None:
    """Record that the attempt has begun, and return how its context differs from the record, if it does.

    Raises:
        DriftError: The run was recorded with another input, or may be another caller's.
    """
    if attempt.state.job and sdk != JOB:
        raise ConfigError(f"The id {attempt.run_id!r} is a job's, which only a Worker runs. Use another run_id=.")
    last, task, call = attempt.state.last_attempt, current_task(), current_call.get()
    input_digest, context, drift = caller.input_digests[0], caller.context, None
    if last and last.input_digest in caller.input_digests:
        attempt.generation, input_digest, input = last.generation, last.input_digest, None
        if changed := caller.differences(last):
            drift = _context_drift(attempt, caller, changed)
            if attempt.options.on_drift == "rerun":
                attempt.generation = attempt.state.newest_generation + 1
            else:
                context = last.context or {}
    elif last:
        _check_may_redo(attempt, sdk, caller, last)
        attempt.generation = attempt.state.newest_generation + 1
    started = AttemptStarted(
        generation=attempt.generation,
        format=FORMAT,
        sdk=sdk,
        agent=attempt.name,
        input_digest=input_digest,
        input=input,
        occurrence=attempt.identity.occurrence,
        task=[task.run_name, task.action_name] if task else None,
        parent=[call.address.run_id, call.address.path] if call else None,
        labels=dict(attempt.options.labels or {}) or None,
        context=context or None,
        tool_context=caller.tool_context or None,
        hint=caller.hint,
    )
    await attempt.write(started)
    if attempt.identity.claim:
        attempt.identity.claim.let_next_choose()
    return drift


def _context_drift(attempt: Attempt, caller: Caller, changed: list[str]) -> Drift:
    if (attempt.identity.namespace or caller.has_default_id) and not attempt.options._was_given("on_drift"):
        raise another_callers(caller.name, changed)
    return Drift(path=ROOT, changes=changed)


def _check_may_redo(attempt: Attempt, sdk: str, caller: Caller, last: AttemptStarted) -> None:
    hint = ""
    if last.sdk != sdk:
        changed = f"the {last.sdk} adapter"
    elif keys := caller.tool_context_change(last):
        changed, hint = keys, f"{USE_A_SECRET} "
    elif caller.history_keyword:
        changed = f"another input, {caller.history_keyword}=, tool_context= or memory_key="
        hint = f"If {caller.history_keyword}= has grown since the run began, a retry needs it as it was then. "
    else:
        changed = "another input, tool_context= or memory_key="
    if attempt.options.on_drift != "rerun":
        raise drift_error(
            f"Run {attempt.run_id!r} was recorded with {changed}.",
            f'{hint}Use a new run_id= for a new request, or pass on_drift="rerun" to redo this one from the start.',
        )
    logger.warning("Run %r was recorded with %s: redoing it, finished tools included.", attempt.run_id, changed)


async def record_success(attempt: Attempt, output: Json, after: str | None) -> None:
    """Record that the run has finished. An output that is too large for a record is left to a replay."""
    try:
        await attempt.log.append(AttemptEnded(after=after, output=output if attempt.state.output is None else None))
    except TooBigError:
        await attempt.write(AttemptEnded(after=after))


async def record_failure(attempt: Attempt, error: BaseException) -> None:
    attempt.stop(error)
    interrupted = classify(error).kind in (Kind.CANCELLED, Kind.SUSPENDED)
    try:
        if attempt.cancellation:
            await record_cancellation(attempt, attempt.cancellation)
        else:
            ended = AttemptEnded(error=type(error).__name__, interrupted=interrupted, withdraws=attempt.withdraws)
            await attempt.write(ended)
    except AgentError:
        logger.debug("Could not record the failure of run %s.", attempt.run_id, exc_info=True)
