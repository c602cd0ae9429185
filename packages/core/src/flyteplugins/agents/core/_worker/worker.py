"""`Worker`: checks its jobs and settings, and starts and drains their dispatcher."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from typing import Any, Literal, Self

from .._errors import ConfigError
from .._inspect.launching import task_to_launch
from .._job import Job
from .._journal.choice import Stores
from .._run.scope import current_call
from .dispatcher import Dispatcher
from .settings import Settings


class Worker:
    """Runs the jobs that `Runs.start` has queued, recovers them after a crash, and wakes them after a wait.

    Use it as an async context manager. Leaving the block drains the worker: it starts no new step, and lets running
    steps finish. Several workers on one machine share the jobs.

    If Flyte is initialised against a backend, a job that is a Flyte task runs there, and the worker only launches it.
    Any number of such workers may share a store. Their jobs' pods follow the settings of the one that started last.

    Args:
        jobs: Module-level functions, or Flyte tasks. The worker runs no others.
        concurrency: How many jobs it runs, or is launching, at once.
        suspend_after: The seconds for which a job may only wait before its attempt ends and frees all that it held.
            It ends sooner if another job needs its place.
        drain: The seconds that running steps get to finish when the block is left.
        max_attempts: A job fails after this many attempts in a row that record no step.

    Raises:
        ConfigError: A job cannot be found by its name, or a number is out of range.

    Example:
        ```py
        async with Worker([support]):
            await Runs().start(support, {"ticket": "Order 42 is broken."}, run_id="t-42")
            print(await Runs().result("t-42"))
        ```
    """

    def __init__(
        self,
        jobs: Iterable[Any],
        *,
        concurrency: int = 64,
        suspend_after: float = 30,
        drain: float = 20,
        max_attempts: int = 5,
    ) -> None:
        for name, count in (("concurrency", concurrency), ("max_attempts", max_attempts)):
            if type(count) is not int or count < 1:
                raise ConfigError(f"{name}= takes a whole number from 1, not {count!r}.")
        for name, seconds in (("suspend_after", suspend_after), ("drain", drain)):
            if type(seconds) not in (int, float) or not seconds >= 0:
                raise ConfigError(f"{name}= takes seconds, from 0, not {seconds!r}.")
        self._jobs = _by_name(jobs)
        self._concurrency = concurrency
        self._settings = Settings(suspend_after=suspend_after, drain=drain, max_attempts=max_attempts)
        self._block: contextlib.AbstractAsyncContextManager[object] | None = None

    async def __aenter__(self) -> Self:
        if self._block:
            raise ConfigError("This worker is running already. Make another one.")
        block = self._dispatching(self._settings, for_ever=True)
        await block.__aenter__()
        self._block = block
        return self

    async def __aexit__(self, *_: object) -> None:
        block, self._block = self._block, None
        assert block is not None
        await block.__aexit__(None, None, None)

    async def run_due(self) -> dict[str, Literal["ran", "launched"]]:
        """Run the jobs that are due, each until it ends or has to wait, and then return. Cancelling this drains.

        A job that Flyte runs is only launched. If one cannot be, this raises `LaunchError` after trying the others.

        Returns:
            `"ran"` or `"launched"` for the id of each job that was due. `Runs.get` tells what has become of it.
        """
        settings = replace(self._settings, suspend_after=0)
        async with self._dispatching(settings, for_ever=False) as (dispatcher, dispatching):
            await asyncio.shield(dispatching)
        return dispatcher.done

    @contextlib.asynccontextmanager
    async def _dispatching(
        self, settings: Settings, *, for_ever: bool
    ) -> AsyncIterator[tuple[Dispatcher, asyncio.Task[None]]]:
        if current_call.get():
            raise ConfigError("A Worker cannot run within a run. Start it beside your app.")
        stores = Stores()
        async with stores.shared.connected():
            tasks = {name: task for name, job in self._jobs.items() if (task := task_to_launch(job, stores.shared))}
            for task in set(tasks.values()):
                await self._settings.keep(stores.shared, task)
            dispatcher = Dispatcher(self._jobs, tasks, stores, settings, self._concurrency, for_ever=for_ever)
            dispatching = asyncio.ensure_future(dispatcher.run())
            try:
                yield dispatcher, dispatching
            finally:
                dispatching.cancel()
                await dispatcher.drain()


def _by_name(targets: Iterable[Any]) -> dict[str, Job]:
    if not isinstance(targets, Iterable) or isinstance(targets, str):
        raise ConfigError(f"Worker takes a list of jobs, not {targets!r}. Write Worker([job]).")
    if not (jobs := [Job(target) for target in targets]):
        raise ConfigError("Worker needs at least one job.")
    named: dict[str, Job] = {}
    for job in jobs:
        if named.setdefault(job.name, job).function is not job.function:
            raise ConfigError(f"Two jobs are called `{job.name}`. Rename one.")
    # An alias that two jobs share stands for neither.
    owners = {alias: {job.name for job in jobs if alias in job.aliases} for job in jobs for alias in job.aliases}
    return {alias: named[min(names)] for alias, names in owners.items() if len(names) == 1} | named
