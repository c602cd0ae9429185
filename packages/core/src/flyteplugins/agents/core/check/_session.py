"""One check from start to end: it deploys the tasks, runs the scenarios side by side, and cleans up."""

import asyncio
import contextlib
import importlib
import os
import shutil
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

import flyte

from .._errors import AgentError, NotFoundError
from .._flyte import backend
from .._flyte.backend import Phase
from .._journal.bucket import Bucket
from .._journal.choice import VARIABLE, store_at, store_flag
from .._worker.worker import Worker
from . import _tasks
from ._scenarios import SCENARIOS, BrokenPromiseError, Trial

_SECONDS_TO_CLEAN_UP = 60


class Session:
    """Works in a new folder within `store`, so it never meets the runs, the queue or the launchers that are there.

    The tasks are copied to the empty folder `code`, which must be Flyte's root directory.
    """

    def __init__(self, store: str, code: Path, say: Callable[[str], None]) -> None:
        self._name = f"check-{uuid.uuid4().hex[:10]}"
        self._parent = Bucket(store)
        self._url = os.environ[VARIABLE] = f"{self._parent.url}/{self._name}"
        self._say = say
        shutil.copy(_tasks.__file__, code / f"{_tasks.env.name}.py")
        sys.path.insert(0, str(code))
        self._tasks = importlib.import_module(_tasks.env.name)
        self._trials = [Trial(name, self._url, self._tasks.agent) for name in SCENARIOS]

    async def run(self, seconds: float) -> bool:
        """Return whether every promise held within the time limit. Raises `AgentError` if it cannot begin."""
        deadline = asyncio.get_running_loop().time() + seconds
        await self._prepare(deadline)
        self._say(f"Running {len(self._trials)} scenarios, with their records in {self._url}.")
        has_held = False
        try:
            async with Worker([self._tasks.agent], suspend_after=0, drain=0, max_attempts=2):
                has_held = all(await asyncio.gather(*(self._try(trial, deadline) for trial in self._trials)))
        finally:
            await self._clean_up(keep_records=not has_held)
        return has_held

    async def _prepare(self, deadline: float) -> None:
        awaited = "store"
        try:
            async with asyncio.timeout_at(deadline):
                await self._parent.create(self._name, b"A test of conditional writes.")
                await self._parent.delete("", [self._name])
                awaited = "backend"
                await flyte.deploy.aio(self._tasks.env, version=self._name)
        except AgentError:
            raise
        except TimeoutError as error:
            raise AgentError(f"The {awaited} did not answer within the time limit.") from error
        except Exception as error:  # Flyte's client raises its own errors, and those of its transport and its sign-in.
            raise AgentError(f"The check's tasks could not be deployed ({type(error).__name__}: {error}).") from error

    async def _try(self, trial: Trial, deadline: float) -> bool:
        try:
            async with asyncio.timeout_at(deadline):
                async for promise in SCENARIOS[trial.name](trial):
                    self._say(f"held    {trial.name}: {promise}")
        except TimeoutError:
            self._say(f"FAILED  {trial.name}: The time limit passed while the check waited for {trial.awaited}.")
        except BrokenPromiseError as error:
            self._say(f"FAILED  {trial.name}: {error}")
        except AgentError as error:
            self._say(f"FAILED  {trial.name}: {type(error).__name__}: {error}")
        else:
            return True
        return False

    async def _clean_up(self, *, keep_records: bool) -> None:
        stopped = await asyncio.gather(*map(self._stop, self._trials))
        if not (all(stopped) and not keep_records and await self._delete_records()):
            command = f"flyte agents list{store_flag(store_at(self._url))}"
            self._say(f"Left in the store: {self._url}. Delete it when you have looked at it: {command}")
        names = ", ".join(run.name for trial in self._trials for run in trial.flyte_runs) or "none"
        self._say(f"Left in Flyte: version {self._name} of the tasks {_tasks.env.name}.*, and their runs ({names}).")

    async def _stop(self, trial: Trial) -> bool:
        try:
            async with asyncio.timeout(_SECONDS_TO_CLEAN_UP):
                run = await trial.latest_run()
                with contextlib.suppress(NotFoundError):  # The scenario has started no job.
                    await trial.runs.cancel(trial.name, reason="The check is over.")
                if run and (await backend.status(run))[0] in (Phase.QUEUED, Phase.RUNNING):
                    await backend.abort(run, "The check is over.")
        except (AgentError, TimeoutError) as error:
            self._say(f"Could not stop {trial.name}, so abort its run in Flyte ({type(error).__name__}: {error}).")
            return False
        return True

    async def _delete_records(self) -> bool:
        try:
            async with asyncio.timeout(_SECONDS_TO_CLEAN_UP):
                await self._parent.delete(self._name, await self._parent.names(self._name))
        except (AgentError, TimeoutError) as error:
            self._say(f"Could not delete the check's records ({type(error).__name__}: {error}).")
            return False
        self._say("Deleted the check's records from the store.")
        return True
