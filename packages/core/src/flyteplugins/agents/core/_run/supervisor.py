"""Knows what an outermost run and all the runs within it are doing, so that it can stop them between steps.

Work forms a tree: a run has turns and calls, and a call may start runs. A wait is a leaf of that tree. The whole is
idle when every piece of work has a wait somewhere below it, since nothing can then happen until one of the waits ends.
"""

import asyncio
import contextlib
import itertools
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from .._journal import signals
from .._records.waits import Wait, oldest_first

# How long everything must stay idle to count, since an SDK needs a moment between one step and the next.
_SETTLE_SECONDS = 0.1
_CHECK_SECONDS = 0.02
_OWN_CODE_SECONDS = 0.25
_LONGEST_WAIT_FOR_OTHERS = 60

_must_finish: ContextVar[bool] = ContextVar("flyteplugins.agents.must_finish", default=False)
_enclosing: ContextVar[tuple["Activity", ...]] = ContextVar("flyteplugins.agents.enclosing", default=())
_numbers = itertools.count()


class _ToolCode:
    """Marks the work that is a tool's own code."""


class RunSuspended(BaseException):
    """A run with `on_wait="suspend"` has to wait. Call it again once a wait has ended, and it goes on from there.

    This is not a failure, so `except Exception` does not catch it.

    Attributes:
        run_id: The outermost run.
        waits: What it is waiting for.
    """

    def __init__(self, run_id: str, waits: Sequence[Wait]) -> None:
        super().__init__(run_id, waits)
        self.run_id = run_id
        self.waits = list(waits)

    def __str__(self) -> str:
        waits = ", ".join(f"{wait.kind} {wait.id}" for wait in self.waits)
        return f"Run {self.run_id!r} is waiting for: {waits}. Call it again when one of these has ended."


@dataclass(eq=False)
class _Pause:
    """Work that stands still. Without a `wait`, no answer wakes it after a suspension. `patience` is in seconds.

    `enclosing` is the work whose code has come to this pause. Most of it is above `place`, but a tool may also take
    turns on a branch of its own run.
    """

    place: str
    wait: Wait | None = None
    patience: float = math.inf
    is_for_another_run: bool = False
    enclosing: tuple["Activity", ...] = field(default_factory=_enclosing.get)


class Supervisor:
    """Watches one attempt of an outermost run. Its work may be on several threads.

    Attributes:
        suspend_after: For a job, how long it may be idle. Any other run is suspended only if a wait asks for that.
        suspend: Ends the attempt, given its waits. It is set only while the attempt can be ended.
        runs_own_code: For a job, whether its own code is busy, given the tasks that are in its tools' code and in ours.
        open_runs: For each nested run, a function that cancels it from any thread.
        steps: How many steps this attempt has recorded.
        held_a_step: Whether a step was ready to start, but was held back.
    """

    def __init__(self, suspend_after: float | None = None) -> None:
        self.suspend_after = suspend_after
        self.suspend: Callable[[list[Wait]], None] | None = None
        self.runs_own_code: Callable[[Collection[asyncio.Task[object]], Collection[object]], bool] | None = None
        self.open_runs: set[Callable[[], object]] = set()
        self.steps = 0
        self.held_a_step = False
        self.is_draining = False
        self.is_stopped = False
        self._loop = asyncio.get_running_loop()
        self._lock = threading.RLock()
        self._work: dict[tuple[object, asyncio.Task[object] | None], str] = {}
        self._pauses: set[_Pause] = set()
        self._unstoppable = 0
        self._is_hurried = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._work)

    def is_idle(self, within: str = "") -> bool:
        """Whether all the work at or below a place is only waiting."""
        with self._lock:
            paused = {pause.place for pause in self._pauses}
            paused.update(one.place for pause in self._pauses for one in pause.enclosing if one.supervisor is self)
            waiting = {above for place in paused for above in _with_ancestors(place)}
            work = (place for place in self._work.values() if f"{place}/".startswith(f"{within}/"))
            return within in waiting and waiting.issuperset(work)

    @property
    def can_be_suspended(self) -> bool:
        with self._lock:
            return not self._unstoppable and self.is_idle() and all(one.patience < math.inf for one in self._pauses)

    @property
    def awaits_another_run(self) -> bool:
        """Whether it is idle, and waits for the result of a run that may need its place in the worker."""
        with self._lock:
            return any(pause.is_for_another_run for pause in self._pauses) and self.is_idle()

    def hurry(self) -> None:
        """Do not wait for `suspend_after` seconds."""
        if not self._is_hurried:
            self._is_hurried = True
            self._changed()

    def drain(self) -> None:
        """Start no new step, and suspend the attempt once the running ones have been recorded."""
        self.is_draining = True
        self._changed()

    def stop(self) -> None:
        """Cancel whatever waits or is held back, and any step that comes later."""
        self.is_draining = self.is_stopped = True
        signals.ring(self)

    def cancel_runs(self) -> None:
        """Cancel the nested runs that are still open."""
        for cancel in list(self.open_runs):
            cancel()

    def _changed(self) -> None:
        if self.suspend and (self._pauses or self._timer):
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._review_in, _SETTLE_SECONDS, time.monotonic())

    def _review_in(self, seconds: float, changed_at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self._review, changed_at) if self._pauses else None

    def _review(self, changed_at: float) -> None:
        self._timer = None
        with self._lock:
            if not self.suspend or self._unstoppable or not self.is_idle():
                return
            if self._is_busy_outside_runs():  # Nothing tells us when that ends.
                self._review_in(_OWN_CODE_SECONDS, time.monotonic())
                return
            at_once = self.is_draining or (self._is_hurried and self.can_be_suspended)
            patience = 0 if at_once else max(pause.patience for pause in self._pauses)
            if (left := changed_at + patience - time.monotonic()) <= 0:
                waits = [pause.wait for pause in self._pauses if pause.wait]
                self.held_a_step = self.held_a_step or len(waits) < len(self._pauses)
                self.suspend(oldest_first(waits))
            elif left < math.inf:
                self._review_in(left, changed_at)

    def _is_busy_outside_runs(self) -> bool:
        tasks = {task for (_, task), place in self._work.items() if task and place}
        # A job that waits for a thread may only be waiting for the run on that thread.
        on_this_loop = all(task.get_loop() is self._loop for task in tasks)
        innermost = {task: token for token, task in self._work if task}
        in_tools = {task for task in tasks if isinstance(innermost[task], _ToolCode)}
        return on_this_loop and self.runs_own_code is not None and self.runs_own_code(in_tools, tasks - in_tools)

    @contextlib.contextmanager
    def _paused(self, pause: _Pause) -> Iterator[None]:
        with self._lock:
            self._pauses.add(pause)
        self._changed()
        try:
            yield
        finally:
            with self._lock:
                self._pauses.remove(pause)
            self._changed()


@dataclass(frozen=True)
class Activity:
    """A place in a supervisor's tree of work."""

    supervisor: Supervisor = field(default_factory=Supervisor)
    place: str = ""

    def at(self, path: str) -> "Activity":
        """The place of one of this run's steps."""
        return Activity(self.supervisor, f"{self.place}/{path}") if path else self

    def new_run(self) -> "Activity":
        return self.at(str(next(_numbers)))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        supervisor, token = self.supervisor, (object(), asyncio.current_task())
        with supervisor._lock:
            supervisor._work[token] = self.place
        supervisor._changed()
        try:
            with self.enclosing():
                yield
        finally:
            with supervisor._lock:
                del supervisor._work[token]
            supervisor._changed()

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        """Leave the work at this place out of account, since it only waits for the code that started it."""
        supervisor = self.supervisor
        with supervisor._lock:
            own = {token: place for token, place in supervisor._work.items() if place == self.place}
            for token in own:
                del supervisor._work[token]
        supervisor._changed()
        try:
            yield
        finally:
            with supervisor._lock:
                supervisor._work |= own
            supervisor._changed()

    @contextlib.contextmanager
    def in_tool(self) -> Iterator[None]:
        """Mark a tool's own code, which may be busy beside a wait of its own, as a job's may."""
        supervisor, token = self.supervisor, (_ToolCode(), asyncio.current_task())
        with supervisor._lock:
            supervisor._work[token] = self.place
        try:
            yield
        finally:
            with supervisor._lock:
                del supervisor._work[token]

    @contextlib.contextmanager
    def enclosing(self) -> Iterator[None]:
        """Say that the work at this place stands still whenever the block does."""
        token = _enclosing.set((*_enclosing.get(), self))
        try:
            yield
        finally:
            _enclosing.reset(token)

    @contextlib.contextmanager
    def unstoppable(self) -> Iterator[None]:
        """Mark work that must not be left half done. Nothing is suspended meanwhile, and a drain lets it go on."""
        supervisor, token = self.supervisor, _must_finish.set(True)
        with supervisor._lock:
            supervisor._unstoppable += 1
        try:
            yield
        finally:
            _must_finish.reset(token)
            with supervisor._lock:
                supervisor._unstoppable -= 1
            supervisor._changed()

    @contextlib.asynccontextmanager
    async def waiting(self, wait: Wait, patience: float) -> AsyncIterator[None]:
        """Mark a wait, which allows a suspension after `patience` seconds. During a drain, the block never ends."""
        with self.supervisor._paused(_Pause(self.place, wait, patience)):
            yield
        await self.admit()

    def awaiting_another_run(self) -> contextlib.AbstractContextManager[None]:
        """Mark a wait for a run that is not within this one. Only a drain suspends it."""
        return self.supervisor._paused(_Pause(self.place, is_for_another_run=True))

    async def admit(self) -> None:
        """Return if a step may start here. Otherwise hold it back until the attempt has ended."""
        supervisor = self.supervisor
        if not supervisor.is_stopped and (not supervisor.is_draining or _must_finish.get()):
            return
        supervisor.held_a_step = supervisor.held_a_step or not supervisor.is_stopped
        with signals.listening(supervisor) as bell, supervisor._paused(_Pause(self.place)):
            while not supervisor.is_stopped:
                await bell.wait(_LONGEST_WAIT_FOR_OTHERS)
        raise asyncio.CancelledError

    async def wait_for_others(self, within: "Activity") -> None:
        """Wait until all other work within a run has ended or is waiting too, but not for ever."""
        supervisor, deadline = self.supervisor, time.monotonic() + _LONGEST_WAIT_FOR_OTHERS
        with supervisor._paused(_Pause(self.place)):
            while not supervisor.is_idle(within.place) and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(_CHECK_SECONDS)  # The other work may be on other threads.


def _with_ancestors(place: str) -> Iterator[str]:
    yield place
    while place:
        yield (place := place.rpartition("/")[0])
