"""Starts and aborts the Flyte runs of jobs."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import flyte

from .._errors import ConfigError, LaunchError
from .._flyte import backend
from .._flyte.backend import BackendError, FlyteRun
from .._job import Job
from .._journal import launches
from .._journal.choice import VARIABLE
from .._journal.launches import Launch
from .._journal.protocol import Store
from .._text import printable
from .tree import load_tree

# A launcher may be older or newer than the pod, so these two never change.
_RESOLVER = "flyteplugins.agents.core._worker.pod.JobResolver"
INPUT = "run_id"
_SECONDS_TO_END, _CHECK_SECONDS = 10, 0.2


def task_to_launch(job: Job, store: Store) -> str | None:
    """The name of a job's task if Flyte is to run it, or `None` if a worker runs it in its own process."""
    if not (job.task_name and flyte.is_control_plane_available()):
        return None
    if store.url is None:
        raise ConfigError(
            f"Flyte runs the job `{job.name}` in a pod, which cannot reach the journal in {store.location}. Set "
            f"{VARIABLE} to a bucket that both can reach, such as s3://BUCKET/agents. To run the job in a "
            "worker's own process, pass the task's `.func` instead."
        )
    return job.task_name


async def refuse_if_launched(store: Store, run_id: str) -> None:
    """Keep a job that has run on Flyte out of a process that lacks its image, its secrets and its backend."""
    if not (store.url and await launches.latest(store.records, run_id)):
        return
    if (found := await store.get(run_id, summary=True)) and not found.state.has_ended:
        with _explained(run_id):
            raise BackendError(
                "this worker is not connected to the backend that runs it. Use `flyte agents work --launch`, or call "
                "flyte.init_from_config() first, or flyte.init_in_cluster() in a pod."
            )


async def launch_if_due(store: Store, run_id: str, task: str) -> None:
    """See to it that a job which is due has a Flyte run."""
    latest = await launches.latest(store.records, run_id)  # Before the log, which then has all that this launch did.
    tree = await load_tree(store, run_id, summary=True)
    if not tree.is_due:
        return
    if latest is None or latest.has_ended:
        await launch(store, run_id, task, after=latest)
    elif (await status(run_id, latest))[0] is None:
        await launch_again(store, run_id, latest)


async def launch_after_retry(store: Store, run_id: str, failed: Launch) -> None:
    """Launch a job that is queued again. The pod in which it has `failed` may need a moment to record its own end."""
    deadline = time.monotonic() + _SECONDS_TO_END
    while not failed.has_ended and time.monotonic() < deadline:
        if await launches.latest(store.records, run_id) != failed:
            break
        await asyncio.sleep(_CHECK_SECONDS)
    await launch_if_due(store, run_id, failed.task)


async def launch(store: Store, run_id: str, task: str, *, after: Launch | None) -> None:
    """Start the job's next Flyte run, unless somebody else has just chosen to.

    A job stays in its project and domain. Those of this client may have other code, and other secrets.
    """
    run = FlyteRun.new(run_id, beside=after.run if after else None)
    new = Launch(number=after.number + 1 if after else 1, task=task, run=run, time=time.time())
    with _explained(run_id):
        wrapped = await _wrapped(new)
        if await launches.create(store.records, run_id, new):
            await _create(store, run_id, new, wrapped)


async def launch_again(store: Store, run_id: str, recorded: Launch) -> None:
    """Ask for a Flyte run that has its record, but may never have reached the backend."""
    with _explained(run_id):
        await _create(store, run_id, recorded, await _wrapped(recorded))


async def status(run_id: str, recorded: Launch) -> tuple[backend.Phase | None, str]:
    with _explained(run_id):
        return await backend.status(recorded.run)


async def abort(store: Store, run_id: str) -> None:
    """Abort the Flyte run of a cancelled job, with its children, if it has one. Raises `BackendError`."""
    if (latest := await launches.latest(store.records, run_id)) and not latest.has_ended:
        await backend.abort(latest.run, f"The job {run_id!r} was cancelled.")
        await launches.end(store.records, run_id, latest)


async def _wrapped(recorded: Launch) -> Any:
    return await backend.wrapped_task(recorded.task, recorded.run, resolver=_RESOLVER, input=INPUT)


async def _create(store: Store, run_id: str, recorded: Launch, wrapped: Any) -> None:
    assert store.url
    await backend.create(recorded.run, wrapped, {INPUT: run_id}, {VARIABLE: store.url})


@contextlib.contextmanager
def _explained(run_id: str) -> Iterator[None]:
    try:
        yield
    except BackendError as error:
        raise launch_error(
            run_id,
            f"Flyte could not launch the job {run_id!r}, because {error}",
            "The job stays queued. A Worker tries again, and so does starting it again with this run_id=.",
        ) from error


def launch_error(run_id: str, problem: str, advice: str) -> LaunchError:
    error = LaunchError(f"{printable(problem)} {advice}")
    error.run_id = run_id
    return error
