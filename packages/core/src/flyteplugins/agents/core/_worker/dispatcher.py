"""Takes jobs from the queue, as many at once as a worker may run."""

import asyncio
import functools
import itertools
import math
import time
from dataclasses import dataclass
from typing import Literal

from .._codec import Json
from .._errors import AgentError, LaunchError, RunConflictError
from .._inspect.launching import refuse_if_launched
from .._job import Job
from .._journal import questions, queue, signals
from .._journal.choice import Stores
from .._run.streams import StreamlessModels
from .._text import logger, printable
from . import launcher
from .settings import Settings
from .suspicion import Suspicion
from .visit import Visit

_SECONDS_TO_ANSWER = 60  # How long after its ticket an answer may still be written.
_FIRST_DELAY, _LONGEST_DELAY, _DELAY_AFTER_ERROR = 0.05, 1.0, 10.0


@dataclass(frozen=True)
class _Delay:
    """A job that could not be taken is left alone until `until`, unless it gets other `tickets`.

    It `awaits_turn` if it is due, and only another of this worker's jobs keeps it from running.
    """

    seconds: float
    until: float
    tickets: list[str]
    awaits_turn: bool


class Dispatcher:
    """Starts a visit for each job that has a ticket due. Jobs go by their keys in the queue.

    `tasks` has the task of each job that Flyte runs. `done` has what it has done with each job, by the job's id,
    unless it runs for ever.
    """

    def __init__(
        self,
        jobs: dict[str, Job],
        tasks: dict[str, str],
        stores: Stores,
        settings: Settings,
        concurrency: int,
        *,
        for_ever: bool,
    ) -> None:
        self.done: dict[str, Literal["ran", "launched"]] = {}
        self._for_ever = for_ever
        self._jobs = jobs
        self._tasks = tasks
        self._launch_error: LaunchError | None = None
        self._stores = stores
        self._streamless_models = StreamlessModels()
        self._store = stores.shared
        self._settings = settings
        self._concurrency = concurrency
        self._visits: dict[str, tuple[Visit, asyncio.Task[None]]] = {}
        self._delays: dict[str, _Delay] = {}

    async def run(self) -> None:
        for_ever, interval = self._for_ever, signals.poll_seconds(self._store)
        with signals.listening(queue.FOLDER) as bell:
            while True:
                was_idle = not self._visits
                try:
                    ready = await self._ready()
                except AgentError as error:
                    if not for_ever:
                        raise
                    logger.warning("The worker cannot read its queue, and will try again. %s", error)
                    await asyncio.sleep(_DELAY_AFTER_ERROR)
                    continue
                if was_idle and not (ready or for_ever or any(delay.awaits_turn for delay in self._delays.values())):
                    if self._launch_error:
                        raise self._launch_error
                    return
                listed = time.monotonic()
                for key, tickets in ready:
                    while self._is_full():
                        self._make_room(len(ready))
                        await bell.wait(interval)
                    self._start(key, tickets)
                    if time.monotonic() - listed > interval:  # Another worker may have taken the rest by now.
                        break
                if not ready:
                    await bell.wait(interval)

    async def _ready(self) -> list[tuple[str, list[str]]]:
        busy = set(self._visits)  # A visit that ends during the listing may remove the tickets that it shows.
        due, now = await queue.due(self._store.records), time.monotonic()
        self._delays = {key: delay for key, delay in self._delays.items() if due.get(key) == delay.tickets}
        waiting = {key for key, delay in self._delays.items() if delay.until > now}
        return [(key, tickets) for key, tickets in due.items() if key not in busy and key not in waiting]

    def _is_full(self) -> bool:
        """A job that waits for another's result takes no place, or the other might never get one."""
        if len(self._visits) < self._concurrency:
            return False
        return sum(not visit.supervisor.awaits_another_run for visit, _ in self._visits.values()) >= self._concurrency

    def _make_room(self, wanted: int) -> None:
        """Suspend waiting jobs early, so that they do not keep others in the queue."""
        waiting = (visit.supervisor for visit, _ in self._visits.values() if visit.supervisor.can_be_suspended)
        for supervisor in itertools.islice(waiting, wanted):
            supervisor.hurry()

    def _start(self, key: str, tickets: list[str]) -> None:
        def ended(_: object) -> None:
            del self._visits[key]
            queue.announce()

        visit = Visit(self._stores, self._settings, self._may_run, self._streamless_models)
        self._visits[key] = visit, (task := asyncio.ensure_future(self._visit(visit, key, tickets)))
        task.add_done_callback(ended)

    async def _visit(self, visit: Visit, key: str, names: list[str]) -> None:
        records, earlier = self._store.records, self._delays.get(key)
        seconds = min(earlier.seconds * 2, _LONGEST_DELAY) if earlier else _FIRST_DELAY
        awaits_turn = False
        try:
            if not (tickets := await queue.read(records, names)):
                return
            tickets = {name: one for name, one in tickets.items() if one["job"] in self._jobs}
            run_id = next((one["run"] for one in tickets.values()), None)
            if run_id is None:
                seconds = math.inf
            elif not (earlier and await self._is_live(run_id)):
                early = await self._unanswered(tickets)  # Before the visit, which then sees all the other answers.
                awaits_turn = not await self._look(visit, run_id, tickets)
                if not awaits_turn:
                    await queue.remove(records, tickets.keys() - early)
                    if not (names := sorted(early)):
                        self._delays.pop(key, None)
                        return
        except RunConflictError:
            pass
        except LaunchError as error:
            logger.warning("%s", error)
            self._launch_error, seconds = error, _DELAY_AFTER_ERROR
        except Exception as error:  # noqa: BLE001 - one job's trouble must not stop the others
            logger.warning("A job could not be run, and stays queued. %s", printable(str(error)), exc_info=error)
            seconds = _DELAY_AFTER_ERROR
        self._delays[key] = _Delay(seconds, time.monotonic() + seconds, names, awaits_turn)

    async def _look(self, visit: Visit, run_id: str, tickets: dict[str, Json]) -> bool:
        name = next(iter(tickets.values()))["job"]
        if task := self._tasks.get(name):
            age, on_launch = queue.age(max(tickets)), functools.partial(self._note, run_id, "launched")
            return await launcher.look(self._store, run_id, task, self._settings, ticket_age=age, on_launch=on_launch)
        if self._jobs[name].task_name:
            await refuse_if_launched(self._store, run_id)
        try:
            return await visit.run(self._jobs, run_id)
        finally:
            if visit.has_attempted:
                self._note(run_id, "ran")

    def _note(self, run_id: str, what: Literal["ran", "launched"]) -> None:
        if not self._for_ever:
            self.done[run_id] = what

    async def _is_live(self, run_id: str) -> bool:
        return bool((found := await self._store.get(run_id, summary=True)) and found.live)

    async def _unanswered(self, tickets: dict[str, Json]) -> set[str]:
        """The tickets whose answers are still on their way."""
        waits = {name: one["wait"] for name, one in tickets.items() if one["wait"]}
        answers = await questions.answers_to(self._store.records, waits.values())
        return {name for name, wait in waits.items() if wait not in answers and queue.age(name) < _SECONDS_TO_ANSWER}

    def _may_run(self, suspicion: Suspicion) -> bool:
        return suspicion.may_run_beside((visit.suspicion, visit.supervisor) for visit, _ in self._visits.values())

    async def drain(self) -> None:
        for visit, _ in self._visits.values():
            visit.supervisor.drain()
        if not (tasks := [task for _, task in self._visits.values()]):
            return
        try:
            await asyncio.wait(tasks, timeout=None if self._settings.drain == math.inf else self._settings.drain)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
