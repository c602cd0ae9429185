"""What a worker does with a job that the queue says to look at."""

import asyncio
import math
import shlex
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from .._errors import RunCancelledError
from .._inspect.tree import RunTree, load_own_tree
from .._job import Job
from .._journal import queue
from .._journal.choice import Stores
from .._journal.protocol import Store
from .._records.entries import AttemptEnded
from .._records.job import JobState
from .._records.state import JOB, RunState
from .._records.waits import Wait
from .._run import lifecycle
from .._run.attempt import Attempt
from .._run.budget import Budget
from .._run.identity import Identity
from .._run.interruption import record_cancellation
from .._run.options import RunOptions
from .._run.streams import StreamlessModels
from .._run.supervisor import Activity, RunSuspended, Supervisor
from .._text import logger, printable
from . import endings, leftovers
from .attempt import run_function
from .settings import Settings
from .suspicion import Suspicion

# An answer normally brings a ticket of its own. This finds one that came another way, as from an import.
_SECONDS_BETWEEN_LOOKS = 6 * 3600


class Visit:
    """One look at one job, which runs an attempt if the job is due.

    Args:
        may_run: Is asked before an attempt, since the job may be one that kills its process.
        streamless_models: As in `Attempt`. A worker's jobs share them.

    Attributes:
        has_attempted: Whether an attempt has begun.
        suspicion: That of the job, once its attempt has begun.
    """

    def __init__(
        self,
        stores: Stores,
        settings: Settings,
        may_run: Callable[[Suspicion], bool],
        streamless_models: StreamlessModels,
    ) -> None:
        self.supervisor = Supervisor(settings.suspend_after)
        self.has_attempted = False
        self.suspicion = Suspicion.NONE
        self._stores = stores
        self._settings = settings
        self._may_run = may_run
        self._streamless_models = streamless_models

    async def run(self, jobs: Mapping[str, Job], run_id: str) -> bool:
        """Return whether the job's tickets are used up. Raises `RunConflictError` if another process has the job."""
        identity, activity = Identity(run_id=run_id, stored=True), Activity(self.supervisor)
        try:
            async with lifecycle.opening(identity, JOB, RunOptions(), self._stores, activity) as attempt:
                state = attempt.state.job
                if state is None or attempt.state.finished or state.name not in jobs:
                    return True
                if attempt.state.ending is None:
                    await self._end(attempt, endings.after_death(await _tree(attempt), self._settings.max_attempts))
                elif await _is_due(attempt, state):
                    suspicion = Suspicion.of(state, self._settings.max_attempts)
                    if self.supervisor.is_draining or not self._may_run(suspicion):
                        return False
                    self.has_attempted, self.suspicion = True, suspicion
                    await self._attempt(jobs[state.name], attempt, state)
                await plan_next_look(self._stores.shared, attempt.state)
        except RunCancelledError:
            pass
        return True

    async def _attempt(self, job: Job, attempt: Attempt, state: JobState) -> None:
        budget = Budget(**state.budget) if state.budget else None
        attempt.name, attempt.streamless_models = state.function, self._streamless_models
        attempt.options = replace(attempt.options, labels=attempt.state.labels, budget=budget)
        try:
            output = await run_function(job, attempt, self._settings.drain)
        except BaseException as error:
            if attempt.cancellation:
                await record_cancellation(attempt, attempt.cancellation)
            elif isinstance(error, RunSuspended) and error.run_id == attempt.run_id:
                await self._suspend(attempt, error.waits)
            else:
                ended = endings.after_error(await _tree(attempt), error, self._settings.max_attempts)
                await self._end(attempt, ended, error)
                if isinstance(error, asyncio.CancelledError | KeyboardInterrupt):
                    raise
        else:
            await lifecycle.record_success(attempt, output, None)

    async def _suspend(self, attempt: Attempt, waits: list[Wait]) -> None:
        has_more_to_do = self.supervisor.held_a_step or not waits
        if not has_more_to_do and attempt.state.attempts > 1:
            waits = await leftovers.settle(self._stores.shared, await _tree(attempt), waits)
        await self._end(attempt, endings.after_suspension(waits, has_more_to_do=has_more_to_do))

    async def _end(self, attempt: Attempt, ended: AttemptEnded, error: BaseException | None = None) -> None:
        announce_end(attempt.run_id, await attempt.write(ended), error)


def announce_end(run_id: str, ended: AttemptEnded, error: BaseException | None = None) -> None:
    what = printable(f"{run_id!r} ({ended.error}{f': {ended.message}' if ended.message else ''})")
    if not ended.interrupted and ended.due is None:
        command = printable(f"flyte agents retry {shlex.quote(run_id)}")
        logger.error("The job %s has failed. To queue it again: %s", what, command, exc_info=error)
    elif not ended.interrupted and ended.due:
        seconds = ended.due - ended.time
        logger.warning("The job %s is retried in %.0f s. %s", what, seconds, printable(str(error or "")))


async def plan_next_look(store: Store, state: RunState) -> None:
    """Add the ticket for a job that has no attempt now."""
    job, now = state.job, time.time()
    if job is None or state.has_ended or (job.due is None and not job.waits):
        return
    if job.due is not None and job.due <= now:
        await queue.add(store.records, state.id, job.name)
        return
    # Counted from the attempt's end, so that two visits make the same ticket.
    looks = (now - state.updated) // _SECONDS_BETWEEN_LOOKS + 1
    due = min(job.due or math.inf, state.updated + looks * _SECONDS_BETWEEN_LOOKS)
    await queue.add(store.records, state.id, job.name, due=due)


async def _is_due(attempt: Attempt, state: JobState) -> bool:
    """As `RunTree.is_due`, but the nested runs are read only if an answer may have woken the job."""
    return state.time_has_come or (bool(state.waits) and (await _tree(attempt)).is_due)


async def _tree(attempt: Attempt) -> RunTree:
    assert attempt.journal is not None
    return await load_own_tree(attempt.journal, attempt.state)
