"""Runs any async function as a job, in the world's journal."""

from collections.abc import Awaitable, Callable
from typing import Any

from .. import Runs, Wait, Worker

JOB_ID = "ticket-7"
_bodies: list[Callable[[], Awaitable[object]]] = []


async def conformance_job() -> Any:
    return await _bodies[0]()


async def start(body: Callable[[], Awaitable[object]], **keywords: Any) -> None:
    """Queue the job `JOB_ID`. Each of its attempts awaits `body()`."""
    _bodies[:] = [body]
    await Runs().start(conformance_job, {}, run_id=JOB_ID, **keywords)


def worker() -> Worker:
    """A worker that waits for a drain for longer than any test may take."""
    return Worker([conformance_job], suspend_after=0, drain=3600)


async def suspended() -> Wait:
    """Have a new worker run the job until it is suspended, and return its one wait."""
    await worker().run_due()
    job = await Runs().get(JOB_ID)
    assert (job.status, len(job.waits)) == ("waiting", 1), job
    return job.waits[0]


async def finished() -> Any:
    """Have a new worker finish the job, and return its output."""
    await worker().run_due()
    job = await Runs().get(JOB_ID)
    assert job.status in ("finished", "failed"), job
    return await Runs().result(JOB_ID)
