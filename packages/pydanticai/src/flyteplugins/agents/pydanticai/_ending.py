"""End a run that is suspended or cancelled from outside.

The SDK runs `wrap_run` in a task of its own, and the run itself in the caller's task. Core cancels the task that
opened the run, and raises the reason there. Under the SDK's own entry points, both have to reach the caller.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import WrapRunHandler

from flyteplugins.agents.core import RunCancelledError, RunSuspended
from flyteplugins.agents.core.adapter import Run

from ._identity import is_for_request
from ._sdk import Caller


class _SuspendedRequestError(RunSuspended, Exception):
    """A UI adapter tells its client only of an `Exception`. Anything else would break off the response."""


@contextlib.contextmanager
def raising_in(caller: Caller, ctx: RunContext[Any]) -> Iterator[None]:
    try:
        yield
    except (RunSuspended, RunCancelledError) as reason:
        if isinstance(reason, RunSuspended) and is_for_request(reason.run_id, ctx):
            caller.raise_instead(error := _SuspendedRequestError(reason.run_id, reason.waits))
            raise error from None
        caller.raise_instead(reason)
        raise


async def run_to_end(run: Run, ctx: RunContext[Any], caller: Caller, handler: WrapRunHandler) -> AgentRunResult[Any]:
    """Await the SDK's run. If this task is cancelled, stop the caller's side first, so that no tool outlives it."""
    caller.skip_error_hooks(when=lambda: run.suspending)
    try:
        return await handler()
    except asyncio.CancelledError:
        await caller.stop(ctx)
        raise
