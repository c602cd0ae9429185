"""Suspends a job whose wait is inside a tool's task on a cluster, so that neither keeps its pod.

The task ends, and reports its waits. The call then waits for those as if they were its own, and runs the task again
after an answer. What the task had recorded is replayed.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

import pydantic

from .._codec import Json
from .._folder.hold import current_hold, pausing
from .._journal import questions
from .._journal.choice import Stores
from .._records.waits import Wait
from .._run.own_code import runs_own_code
from .._run.scope import CallScope
from .._run.supervisor import RunSuspended

T = TypeVar("T")


def waits_as_json(waits: list[Wait]) -> Json:
    return pydantic.TypeAdapter(list[Wait]).dump_python(waits, mode="json")


async def suspendable(call: CallScope, after: float, work: Coroutine[Any, Any, T]) -> T:
    """In the task: await its body, or raise `RunSuspended` once that has only waited for `after` seconds."""
    supervisor, reached = call.activity.supervisor, list[Wait]()

    async def working() -> T:
        with call.activity.working():
            return await work

    def suspend(waits: list[Wait]) -> None:
        if waits:
            reached.extend(waits)
            supervisor.suspend = None
            running.cancel()
            supervisor.stop()

    supervisor.suspend_after, supervisor.suspend = after, suspend
    running = asyncio.ensure_future(working())
    supervisor.runs_own_code = functools.partial(runs_own_code, running)
    try:
        result = await running
    except (Exception, asyncio.CancelledError):
        if not reached or ((own := asyncio.current_task()) and own.cancelling()):
            raise
    else:
        if not reached:  # Otherwise the body has caught its cancellation, and this is not its real result.
            return result
    raise RunSuspended(call.address.outermost, reached)


async def wait_for_any(call: CallScope, reported: Json) -> None:
    """In the call: return when one of the waits has ended. Meanwhile the job may be suspended at once."""
    waits, store = pydantic.TypeAdapter(list[Wait]).validate_python(reported), Stores().shared
    seconds = min((wait.until.timestamp() - time.time() for wait in waits if wait.until), default=None)
    if (seconds is not None and seconds <= 0) or await questions.answers_to(store.records, [one.id for one in waits]):
        return
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(pausing(current_hold.get(), is_wait=True))
        for wait in waits:
            await stack.enter_async_context(call.activity.waiting(wait, 0))
        answers = [asyncio.ensure_future(questions.wait_for_answer(store, wait.id)) for wait in waits]
        for answer in answers:
            stack.callback(answer.cancel)
        ended, _ = await asyncio.wait(answers, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*ended)  # Raises if the store has failed.
