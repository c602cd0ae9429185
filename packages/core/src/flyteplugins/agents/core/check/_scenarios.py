"""The promises that the check tries. Each scenario yields a sentence for each one that held, or raises."""

import asyncio
from collections.abc import AsyncIterator, Callable

import flyte.remote

from .._flyte import backend
from .._flyte.backend import FlyteRun, Phase
from .._inspect.info import RunStatus
from .._inspect.runs import Runs
from .._journal import launches
from .._journal.choice import VARIABLE, store_at
from .._records.waits import Wait
from .._tools.child import FunctionTask
from . import _tasks

_POLL_SECONDS = 1
_QUIET_SECONDS = 5
# Past Kubernetes' default grace period of 30 seconds, a pod that was told to stop is gone.
_QUIET_PERIODS_TO_STOP = 12


class BrokenPromiseError(Exception):
    """The message says what happened in place of what was promised."""


class Trial:
    """One scenario's use of the backend. `name` is also its job's id, and `awaited` is what it is waiting for."""

    def __init__(self, name: str, url: str, task: FunctionTask) -> None:
        self.name = name
        self.url = url
        self.task = task
        self.runs = Runs(url)
        self.awaited = "the backend to accept its run"
        self.flyte_runs: list[FlyteRun] = []

    async def start_task(self) -> FlyteRun:
        self.flyte_runs.append(run := FlyteRun.new(self.name))
        task = flyte.remote.Task.get(self.task.name, auto_version="latest")
        await backend.create(run, task, {"scenario": self.name}, {VARIABLE: self.url})
        return run

    async def start_job(self) -> None:
        await self.runs.start(self.task, {"scenario": self.name}, run_id=self.name)

    async def latest_run(self) -> FlyteRun | None:
        launch = await launches.latest(store_at(self.url).records, self.name)
        if launch and launch.run not in self.flyte_runs:
            self.flyte_runs.append(launch.run)
        return self.flyte_runs[-1] if self.flyte_runs else None

    async def expect_end(self, ending: str) -> FlyteRun:
        """Wait for the end of the latest Flyte run, and check its phase."""
        if (run := await self.latest_run()) is None:
            raise BrokenPromiseError("The store has no record of the job's Flyte run.")
        self.awaited = f"the Flyte run {run.name} to end"
        while (status := await backend.status(run))[0] not in (Phase.ENDED, Phase.ABORTED):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        if not status[1].startswith(ending):
            raise BrokenPromiseError(f"The Flyte run {run.name} should have {ending}, but it ended as {status[1]}")
        return run

    async def expect_wait(self, kind: str) -> Wait:
        self.awaited = f"the job to ask about an {kind}"
        while not (waits := await self.runs.waits(run_id=self.name)):
            await self.pause()
        if [wait.kind for wait in waits] != [kind]:
            raise BrokenPromiseError(f"The job should wait for one {kind}, not for {[wait.kind for wait in waits]}.")
        return waits[0]

    async def expect_executions(self, expected: dict[str, int]) -> None:
        if (counted := await _tasks.executions(self.name)) != expected:
            steps = sorted(step for step in {*counted, *expected} if counted[step] != expected.get(step, 0))
            wrong = (f"`{step}` ran {counted[step]} times, not {expected.get(step, 0)}." for step in steps)
            raise BrokenPromiseError(" ".join(wrong))

    async def pause(self) -> None:
        """Sleep between two looks at a job that should not end yet."""
        await self.latest_run()
        if (await self.runs.get(self.name)).status in (RunStatus.FAILED, RunStatus.FINISHED):
            await self.runs.result(self.name)  # For a failed job, this raises an error that names the cause.
            counted = dict(await _tasks.executions(self.name))
            raise BrokenPromiseError(f"The job finished while the check waited for {self.awaited}. It ran {counted}.")
        await asyncio.sleep(_POLL_SECONDS)


async def lost_parent(trial: Trial) -> AsyncIterator[str]:
    await trial.start_task()
    await trial.expect_end("succeeded")
    await trial.expect_executions({"turn-1": 1, "look_up": 1, "reserve": 1, "turn-2": 1, "die_once": 2, "turn-3": 1})
    yield "An agent that lost its pod finished, and repeated no finished turn or tool."


async def lost_child(trial: Trial) -> AsyncIterator[str]:
    await trial.start_job()
    await trial.expect_wait("outcome")
    await trial.expect_end("succeeded")
    await trial.expect_executions({"turn-1": 1, "pay_and_die": 1})
    yield "A retry_safe=False task that lost its pod ran once, and its outcome is reported as unknown."


async def approval(trial: Trial) -> AsyncIterator[str]:
    await trial.start_job()
    wait = await trial.expect_wait("approval")
    first = await trial.expect_end("succeeded")
    await trial.expect_executions(before := {"turn-1": 1, "look_up": 1, "turn-2": 1})
    yield "A job waited for approval with its Flyte run ended."
    await trial.runs.approve(wait.id)
    trial.awaited = "the launcher to start a new Flyte run"
    while await trial.latest_run() == first:
        await trial.pause()
    trial.awaited = "the new Flyte run to finish the job"
    await trial.start_job()  # The launcher only logs a refusal, and this raises it.
    if (answer := await trial.runs.result(trial.name)) != _tasks.ANSWER:
        raise BrokenPromiseError(f"The job answered {answer!r}, not {_tasks.ANSWER!r}.")
    await trial.expect_end("succeeded")
    await trial.expect_executions(before | {"refund": 1, "turn-3": 1})
    yield "A new Flyte run finished the approved job, and repeated nothing."


async def cancel(trial: Trial) -> AsyncIterator[str]:
    await trial.start_job()
    trial.awaited = "the job's child task to start"
    while not (signs := (await _tasks.executions(trial.name))["linger"]):
        await trial.pause()
    await trial.runs.cancel(trial.name)
    await trial.expect_end("aborted")
    trial.awaited = "the child task to stop"
    for _ in range(_QUIET_PERIODS_TO_STOP):
        await asyncio.sleep(_QUIET_SECONDS)
        if signs == (signs := (await _tasks.executions(trial.name))["linger"]):
            yield "Cancelling a job aborted its Flyte run, and stopped its child task."
            return
    raise BrokenPromiseError("The Flyte run was aborted, but its child task is still running.")


SCENARIOS: dict[str, Callable[[Trial], AsyncIterator[str]]] = {
    "lost-parent": lost_parent,
    "lost-child": lost_child,
    "approval": approval,
    "cancel": cancel,
}
