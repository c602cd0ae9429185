"""One attempt of a job's function."""

import asyncio
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from .._codec import Json, NotJsonError, TooBigError, serialise, to_json
from .._errors import AgentError, UnstorableResultError
from .._flyte.sync import call_any, is_async
from .._job import Job
from .._records.state import JOB
from .._report.watching import watching
from .._run import lifecycle
from .._run.attempt import Attempt
from .._run.identity import Caller
from .._run.interruption import interruptible
from .._run.own_code import runs_own_code
from .._run.scope import CallScope, entering
from .._run.supervisor import Supervisor
from .._usage import RunResult
from .text import storing_text

_CHECK_SECONDS = 0.02
_UNWIND_SECONDS = 10


async def run_function(job: Job, attempt: Attempt, drain: float) -> Json:
    """Record the attempt's start, and return the job's output. Nothing that it started is running afterwards.

    Raises:
        RunSuspended: The job only waits, or its worker is draining.
    """
    state = attempt.state.job
    assert state is not None
    async with watching(observability=True) as attempt.listeners, storing_text(attempt):
        await lifecycle.record_start(attempt, JOB, Caller(name=state.function, input_digests=[state.inputs_digest]))
        attempt.emit("agent_start", sdk=JOB, input=state.inputs, parent=None)
        try:
            await lifecycle.start_meter(attempt)
            with entering(CallScope.of(attempt)), interruptible(attempt):
                output = await _call(job, job.from_stored(state.inputs), attempt, drain)
        except BaseException as error:
            attempt.emit("agent_end", error=error, usage=attempt.usage)
            raise
        result = RunResult(output=output, usage=attempt.usage, run_id=attempt.run_id, native=None)
        attempt.emit("agent_end", result=result, usage=attempt.usage)
        return output


async def _call(job: Job, arguments: dict[str, Any], attempt: Attempt, drain: float) -> Json:
    supervisor, in_thread = attempt.activity.supervisor, threading.Event()

    def call_in_thread() -> object:
        try:
            return job.function(**arguments)  # A sync decorator returns a coroutine here, which can be cancelled.
        finally:
            in_thread.clear()

    async def call() -> object:
        try:
            with attempt.activity.working():
                if is_async(job.function):
                    return await job.function(**arguments)
                in_thread.set()
                return await call_any(call_in_thread)
        except SystemExit as exit:  # asyncio would end the worker's loop with it.
            raise AgentError(f"The job called sys.exit({exit.code!r}). Have it return or raise instead.") from exit

    body = asyncio.ensure_future(call())
    supervisor.runs_own_code = functools.partial(runs_own_code, body)
    try:
        await asyncio.wait([body])
    except asyncio.CancelledError:
        attempt.stop(asyncio.CancelledError())
        supervisor.stop()
        # A thread cannot be cancelled. It ends at its next step or wait.
        await _until(lambda: not in_thread.is_set(), _UNWIND_SECONDS)
        if not in_thread.is_set():
            body.cancel()
            await asyncio.wait([body], timeout=_UNWIND_SECONDS)
        body.add_done_callback(lambda _: body.cancelled() or body.exception())
        await _wind_down(supervisor, 0)
        raise
    await _wind_down(supervisor, drain)
    if body.cancelled():
        raise AgentError("The job raised CancelledError, although nobody had cancelled it.")
    output = body.result()
    try:
        return serialise(to_json(output))[1]
    except TooBigError as error:
        raise UnstorableResultError(f"The job's output is {error}. Return a path or an id instead.") from error
    except NotJsonError as error:
        raise UnstorableResultError(f"The job returned a `{error}`, which cannot be stored. Return JSON.") from error


async def _wind_down(supervisor: Supervisor, seconds: float) -> None:
    """End the runs that the job has left behind, as `asyncio.gather` does when one of them raises."""
    supervisor.suspend = None
    supervisor.drain()
    await _until(lambda: not supervisor.has_work or supervisor.is_idle(), seconds)
    supervisor.stop()
    supervisor.cancel_runs()
    await _until(lambda: not supervisor.has_work, _UNWIND_SECONDS)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110 - the work may be on other threads
        await asyncio.sleep(_CHECK_SECONDS)
