"""A job in its Flyte run. That makes one attempt, and ends when the job has ended, has to wait, or is to be retried."""

import asyncio
import dataclasses
import inspect
import pkgutil
import time
from collections.abc import Sequence

import flyte.errors
from flyte.models import NativeInterface

from .._codec import dumps
from .._errors import RunCancelledError, RunFailedError
from .._flyte.context import current_task
from .._flyte.signals import deferring_sigterm
from .._inspect import ending, launching
from .._inspect.info import RunStatus
from .._inspect.tree import RunTree, load_tree
from .._job import Job
from .._journal import launches, queue
from .._journal.choice import Stores, store_flag
from .._journal.protocol import Store
from .._run.streams import StreamlessModels
from .._text import printable, shorten
from .._tools.child import FunctionTask
from .settings import Settings
from .visit import Visit

_LONGEST_OUTPUT = 65_536  # For the Flyte UI. The journal has the whole of it.


class JobResolver:
    """Loads a deployed task in its usual way, and gives Flyte's worker a task that runs it as a job."""

    def load_task(self, loader_args: Sequence[str]) -> FunctionTask:
        resolver, *rest = loader_args
        task: FunctionTask = pkgutil.resolve_name(resolver)().load_task(rest)

        async def attempt(**inputs: str) -> str:
            return await _run(Job(task), inputs[launching.INPUT])

        interface = NativeInterface({launching.INPUT: (str, inspect.Parameter.empty)}, {"o0": str})
        return dataclasses.replace(task, func=attempt, interface=interface, triggers=(), _call_as_synchronous=False)


async def _run(job: Job, run_id: str) -> str:
    stores, task = Stores(), current_task()
    store = stores.shared
    async with store.connected():
        launch = await launches.latest(store.records, run_id)
        if not (launch and task and launch.run.name == task.run_name):
            raise flyte.errors.NonRecoverableError(
                printable(f"In {store.location}, this is not the Flyte run of the job {run_id!r}. ")
                + "If the job has failed, use `flyte agents retry` in place of `flyte rerun`. Otherwise, check that "
                "pods see the same store as whatever starts the job."
            )
        if not launch.has_ended:
            tree = await _work(job, stores, run_id, await Settings.kept(store, launch.task))
            if tree.state.cancelled:
                await launching.abort(store, run_id)
            await launches.end(store.records, run_id, launch)
        tree = await load_tree(store, run_id, summary=True)
        if tree.is_due and tree.state.job:  # A launcher may have used up an answer's ticket while we had the job.
            await queue.add(store.records, run_id, tree.state.job.name)
        return _result(store, tree)


async def _work(job: Job, stores: Stores, run_id: str, settings: Settings) -> RunTree:
    store = stores.shared
    state = (await load_tree(store, run_id, summary=True)).state
    assert state.job is not None
    jobs = {state.job.name: job}  # The pod may know the job's module by another name.

    async def visit_once() -> RunTree:
        visit = Visit(stores, settings, lambda _: True, StreamlessModels())
        # Past the time limit, the pod dies without cancelling its children, so that its restart finds them running.
        with deferring_sigterm(visit.supervisor.drain, seconds=settings.drain):
            await visit.run(jobs, run_id)
        return await load_tree(store, run_id, summary=True)

    tree = await visit_once()
    if state.ending is None and tree.status is RunStatus.QUEUED and tree.state.job:
        # Flyte has restarted a lost pod, and that visit only recorded its death. Its children belong to this run.
        await asyncio.sleep((tree.state.job.due or 0) - time.time())
        tree = await visit_once()
    return tree


def _result(store: Store, tree: RunTree) -> str:
    """The output of the Flyte run, which fails if the attempt has."""
    state = tree.state
    if state.finished:
        return shorten(state.output if isinstance(state.output, str) else dumps(state.output), _LONGEST_OUTPUT)
    if state.cancelled:
        raise flyte.errors.NonRecoverableError(f"The job {state.id!r} was cancelled.", RunCancelledError.__name__)
    if tree.status is RunStatus.FAILED:
        raise flyte.errors.NonRecoverableError(str(ending.failure(store, state)), RunFailedError.__name__)
    if tree.info().error:
        problem = printable(f"This attempt of the job {state.id!r} failed with {ending.what_failed(state)}")
        raise flyte.errors.NonRecoverableError(f"{problem} A launcher retries it.", RunFailedError.__name__)
    waits = ", ".join(f"{wait.kind} {wait.id}" for wait in tree.waits) or "a launcher"
    return f"The job {state.id!r} is suspended, and waits for {waits}. See: flyte agents waits{store_flag(store)}"
