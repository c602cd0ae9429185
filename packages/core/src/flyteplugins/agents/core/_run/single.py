"""A run of a single step, which is how `durable_step`, `ask_user` and `durable_sleep` are recorded."""

import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import Future
from dataclasses import dataclass

from .._codec import Json
from .._journal.choice import Stores
from .._records.entries import Value
from .._records.paths import VALUE
from .._records.state import DURABLE_STEP
from . import lifecycle
from .attempt import Attempt
from .finishing import in_finish_order
from .identity import Caller
from .interruption import interruptible
from .occurrences import identify
from .options import RunOptions
from .order import Place
from .scope import current_call, current_namespace, new_activity


@dataclass(frozen=True)
class SingleStep:
    attempt: Attempt
    caller: Caller
    place: Place

    @contextlib.asynccontextmanager
    async def attempting(self) -> AsyncIterator[None]:
        """Record the start of a live execution and, if the block raises, its end."""
        await lifecycle.record_start(self.attempt, DURABLE_STEP, self.caller)
        try:
            with interruptible(self.attempt):
                yield
        except BaseException as error:
            await lifecycle.record_failure(self.attempt, error)
            raise

    async def finish(self, value: Json) -> Value:
        return await self.attempt.write(Value(path=VALUE, after=await self.place.finish(), value=value))


@contextlib.asynccontextmanager
async def single_step(caller: Caller) -> AsyncIterator[SingleStep]:
    parent, stores, activity = current_call.get(), Stores(), new_activity()
    options = RunOptions().within(parent.options._only("labels", "on_wait")) if parent else RunOptions()
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(activity.working())
        place = await stack.enter_async_context(in_finish_order())
        if caller.trail:
            place.end = Future()
        identity = await stack.enter_async_context(identify(current_namespace(), caller, options, stores))
        attempt = await stack.enter_async_context(lifecycle.opening(identity, caller.name, options, stores, activity))
        place.opened(attempt.state, stored=identity.stored)
        yield SingleStep(attempt, caller, place)
