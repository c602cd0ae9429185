"""Runs that are replayed side by side return in the order in which they first finished.

A program may act on that order, as with `asyncio.as_completed`. Every wait here has a limit, because a retry need not
start the same runs.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from .._records.state import RunState
from .._text import logger

_START_SECONDS = 10
_START_SECONDS_OUTSIDE_TASK = 0.05
_REPLAY_SECONDS = 60
_OTHER_THREAD_SECONDS = 0.05
_LEAD_ROUNDS = 16  # Of the event loop. A result takes two for each task that it passes through.
_POLL_SECONDS = 0.005
_REMEMBERED_RUNS = 4096


@dataclass(eq=False)
class Place:
    """One call's place among those that run beside it.

    Attributes:
        run_id: Empty until the run's log has been read, and for a run that is not stored.
        finished_at: When the run first finished, if it had before this call.
        after: The run that had finished just before it.
        ahead: The call that must return before this one, if this is the run's first finish.
        end: For a question or a sleep, this gives the time at which it ends, once its record has been read.
    """

    order: "FinishOrder"
    taken: bool = False
    is_open: bool = False
    run_id: str = ""
    finished_at: float | None = None
    after: str | None = None
    ahead: "Place | None" = None
    beside: "Place | None" = None
    thread: int = field(default_factory=threading.get_ident)
    returned: Future[None] = field(default_factory=Future)
    end: Future[float] | None = None

    def opened(self, state: RunState, *, stored: bool) -> None:
        self.is_open, self.run_id = True, state.id if stored else ""
        if state.finished:
            self.finished_at, self.after = state.finished_at, state.finished_after

    def ends_at(self, moment: float | None) -> None:
        if self.end and not self.end.done():
            self.end.set_result(math.inf if moment is None else moment)

    async def let_earlier_waits_lead(self) -> None:
        """Waits that came to their end while no process ran return in the order in which they did."""
        assert self.end
        others = {other: other.end for other in self.order.places() if other.end and other is not self}
        deadline = time.monotonic() + _START_SECONDS
        for end in others.values():
            if not end.done():
                await asyncio.wait([asyncio.wrap_future(end)], timeout=deadline - time.monotonic())
        limit = min(self.end.result(), time.time())
        earlier = {other: end.result() for other, end in others.items() if end.done() and end.result() < limit}
        just_before = max(earlier.values(), default=None)
        await _returned(other for other, moment in earlier.items() if moment == just_before)

    async def finish(self) -> str | None:
        """Join the end of the line. Return the id of the run in front, if that finished while this one was running."""
        if not self.run_id or self.finished_at is not None:
            return None
        await _returned(other for other in self.order.places() if other.finished_at is not None)
        last, self.order.last = self.order.last, self
        self.ahead = None if last is self.beside else last
        return self.ahead.run_id if self.ahead else None

    async def wait_for_turn(self) -> None:
        if self.ahead:
            await _returned([self.ahead])
            await self._give_lead(self.ahead)
        elif (finished_at := self.finished_at) is not None:
            await self._wait_for_start(self.after)
            replays = [other for other in self.order.places() if other.finished_at is not None and other is not self]
            earlier = (other for other in replays if (other.finished_at or 0) < finished_at)
            await _returned({*earlier, *(other for other in replays if other.run_id == self.after)})
            await self._give_lead(self.order.last)
            self.order.last = self

    async def _give_lead(self, ahead: "Place | None") -> None:
        """A result needs a moment to reach the caller, whose `asyncio.wait` must not find both runs done."""
        if not (ahead and (self.ahead or self.after)):
            return
        if ahead.thread != self.thread:
            await asyncio.sleep(_OTHER_THREAD_SECONDS)
        for _ in range(_LEAD_ROUNDS):
            await asyncio.sleep(0)

    async def _wait_for_start(self, run_id: str | None) -> None:
        """Wait until a run has been started again, or until no run beside this one has returned for a while."""
        order = self.order
        began, last, opening = time.monotonic(), order.last, [other for other in order.places() if not other.is_open]
        while run_id and all(other.run_id != run_id for other in order.places()):
            opening = [other for other in opening if not (other.is_open or other.returned.done())]
            if run_id in order.gone and not opening:
                return
            if order.last is not last:
                began, last = time.monotonic(), order.last
            if time.monotonic() - began >= (_REPLAY_SECONDS if opening else order.start_seconds):
                if order.in_task:
                    logger.warning(
                        "Run %r first finished after %r, which has not been started again.", self.run_id, run_id
                    )
                return
            await asyncio.sleep(_POLL_SECONDS)


class FinishOrder:
    """The calls that are open in one task, tool call or event loop. They may be on several threads."""

    def __init__(self, *, in_task: bool = True) -> None:
        # Runs that merely share a loop, such as a server's requests, seldom come back together.
        self.start_seconds = _START_SECONDS if in_task else _START_SECONDS_OUTSIDE_TASK
        self.in_task = in_task
        self.last: Place | None = None
        self.gone: OrderedDict[str, None] = OrderedDict()
        self._open: set[Place] = set()

    def places(self) -> list[Place]:
        return list(self._open)

    @contextlib.contextmanager
    def place(self) -> Iterator[Place]:
        place = Place(self, beside=self.last if self.last and self.last.returned.done() else None)
        self._open.add(place)
        try:
            yield place
        finally:
            self.gone[place.run_id] = None
            if len(self.gone) > _REMEMBERED_RUNS:
                self.gone.popitem(last=False)
            self._open.remove(place)
            place.ahead = place.beside = None
            place.ends_at(None)
            place.returned.set_result(None)


async def _returned(places: Iterable[Place]) -> None:
    if waiting := [asyncio.wrap_future(place.returned) for place in places if not place.returned.done()]:
        await asyncio.wait(waiting, timeout=_REPLAY_SECONDS)
