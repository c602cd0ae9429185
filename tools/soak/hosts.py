"""What runs in a forked process: one attempt of a job, as a script, in a Flyte task or under a worker."""

import asyncio
from pathlib import Path
from typing import Any

import flyte

from flyteplugins.agents.core import Runs, RunSuspended, Worker
from flyteplugins.agents.core._cli import agents
from flyteplugins.agents.core.testing import loopback_only

from . import acts, agent, briefing, migration, patches, person
from .job import Job

_MAX_ATTEMPTS = 1000  # The storm may kill a job many times in a row before it records a step.


def attempt(job: Job) -> None:
    patches.apply(briefing.current)
    try:
        with loopback_only():
            output = asyncio.run(_main(job))
    except BaseException as error:
        cause = error
        while isinstance(cause, BaseExceptionGroup) and len(cause.exceptions) == 1:  # MCP clients wrap errors.
            cause = cause.exceptions[0]
        briefing.report("failed", text=f"{type(cause).__name__}: {cause}"[:5000])
        raise
    briefing.report("finished", text=output)


def work(flags: list[str]) -> None:
    """Run `flyte agents work`."""
    with loopback_only():
        agents.main(["work", f"{__name__}:{settle.__name__}", *flags], standalone_mode=False)


async def settle(job: Job) -> str:
    """The function that workers run."""
    briefing.report("entered", job=job.name)
    try:
        return await agent.answer(job)
    finally:
        briefing.report("left", job=job.name)


async def _main(job: Job) -> str:
    if job.shape == "migration":
        return await migration.resume(agent.drivers[job.kind])
    if briefing.current.settles:
        await person.settle_waits(job)
    host = {"script": agent.answer, "Flyte task": _in_task, "worker": _under_worker}[job.host]
    both = [asyncio.ensure_future(work) for work in (host(job), person.watch(job))]
    done, _ = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    return done.pop().result()


async def _in_task(job: Job) -> str:
    errors: list[BaseException] = []  # Flyte keeps only an error's name and text.

    @acts.env.task(report=True)
    async def support() -> str:
        try:
            return await agent.answer(job)
        except BaseException as error:
            errors.append(error)
            raise RuntimeError("The agent raised.") from error

    await flyte.init.aio()
    runner = flyte.with_runcontext(mode="local", name=job.name, raw_data_path=str(Path.cwd() / "raw"))
    try:
        run: Any = await runner.run.aio(support)
    finally:
        if errors:
            raise errors[0]
    return str(run.outputs()[0])


async def _under_worker(job: Job) -> str:
    runs = Runs()
    await runs.start(settle, {"job": job}, run_id=job.name)
    while True:
        await Worker([settle], max_attempts=_MAX_ATTEMPTS).run_due()
        run = await runs.get(job.name)
        if run.status in ("finished", "failed", "cancelled"):
            return str(await runs.result(job.name))
        if run.status == "waiting":
            raise RunSuspended(run.id, run.waits)
        await asyncio.sleep(0.25)  # A job whose process keeps dying is retried after a pause.
