"""What a worker does with a job that Flyte runs. It only launches, and it writes to the job's log only for a dead run.

While a job has a Flyte run, it has a ticket in the near future. That is how a launcher learns of a run that never
began, or that ended without a word.
"""

import time
from collections.abc import Callable

from .._errors import RunConflictError
from .._flyte.backend import BackendError, Phase
from .._inspect import launching
from .._inspect.info import RunStatus
from .._inspect.tree import load_own_tree, load_tree
from .._journal import launches, queue
from .._journal.launches import Launch
from .._journal.protocol import Store
from . import endings
from .settings import Settings
from .visit import announce_end, plan_next_look

_SECONDS_BETWEEN_LOOKS = 15
_SECONDS_TO_LAUNCH = 5  # How long the launcher that has made a record is left to ask for its run.
_SECONDS_TO_QUEUE = 60  # How long after its ticket a job may still be written.
# The open-source backend reports success even if it could not queue a run's first action. Asking again mends that.
_LONGEST_QUEUED_SECONDS = 600


async def look(
    store: Store, run_id: str, task: str, settings: Settings, *, ticket_age: float, on_launch: Callable[[], None]
) -> bool:
    """Launch a job if it is due. Return whether its tickets are used up, or else this should be called again soon.

    Raises:
        RunConflictError: Another process is writing to the job.
        LaunchError: The backend has refused, or cannot be reached.
    """
    latest = await launches.latest(store.records, run_id)  # Before the log, which then has all that this launch did.
    found = await store.get(run_id, summary=True)
    if found is None or found.state.job is None:
        if ticket_age < _SECONDS_TO_QUEUE:
            raise RunConflictError(f"The job {run_id!r} is still being queued.")
        return True
    if found.state.has_ended:
        if found.state.cancelled:
            await _abort(store, run_id)
        return True
    if latest and not latest.has_ended:
        if not await _is_under_way(store, run_id, latest, settings):
            return False
    elif found.live:
        raise RunConflictError(f"Another process has the job {run_id!r}.")
    elif (tree := await load_tree(store, run_id, summary=True)).is_due:
        await launching.launch(store, run_id, task, after=latest)
        on_launch()
    else:
        await plan_next_look(store, tree.state)
        return True
    # On a round time, so that two launchers make the same ticket.
    due = (time.time() // _SECONDS_BETWEEN_LOOKS + 2) * _SECONDS_BETWEEN_LOOKS
    await queue.add(store.records, run_id, found.state.job.name, due=due)
    return True


async def _abort(store: Store, run_id: str) -> None:
    try:
        await launching.abort(store, run_id)
    except BackendError as error:
        problem = f"The job {run_id!r} is cancelled, but its Flyte run is not aborted yet, because {error}"
        raise launching.launch_error(run_id, problem, "A Worker tries again.") from error


async def _is_under_way(store: Store, run_id: str, launch: Launch, settings: Settings) -> bool:
    (phase, words), age = await launching.status(run_id, launch), time.time() - launch.time
    if phase in (Phase.ENDED, Phase.ABORTED):
        await _record_dead_run(store, run_id, launch, words, 0 if phase is Phase.ABORTED else settings.max_attempts)
        return False
    if phase is None and age < _SECONDS_TO_LAUNCH:
        return False
    if phase is None or (phase is Phase.QUEUED and age > _LONGEST_QUEUED_SECONDS):
        await launching.launch_again(store, run_id, launch)
    return True


async def _record_dead_run(store: Store, run_id: str, launch: Launch, words: str, max_attempts: int) -> None:
    """Count a Flyte run that has ended without the job's say. For one that was aborted, `max_attempts` is 0."""
    if await launches.latest(store.records, run_id) != launch:  # It has only just ended, in good order.
        return
    async with store.open(run_id, "") as log:
        if await launches.latest(store.records, run_id) != launch:
            return
        tree = await load_own_tree(store, log.state)
        is_cut_off = tree.is_due or log.state.ending is None or (tree.status is RunStatus.WAITING and not max_attempts)
        if is_cut_off and not log.state.has_ended:
            ended = endings.after_dead_run(tree, f"Its Flyte run {launch.run.name} ended as {words}", max_attempts)
            announce_end(run_id, await log.append(ended))
        await launches.end(store.records, run_id, launch)
