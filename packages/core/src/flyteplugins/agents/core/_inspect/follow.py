"""Follows the logs of a run and of its descendants, and puts their new events in one order."""

import asyncio
import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .._events import AgentEvent, EventType
from .._journal.protocol import Store
from .._records import entries
from .._records.entries import Entry
from .._records.state import DURABLE_STEP, RunState
from .._usage import RunResult, Usage
from .events import EventReader
from .tree import will_resume

_CONCURRENT_READS = 32


@dataclass(frozen=True)
class Numbered:
    """An event, and its number within its run. That depends only on the run's log, so every watcher agrees on it."""

    number: int
    event: AgentEvent


class Follower:
    """Reads one run's log as it grows, and leaves out what a later attempt only repeats.

    A turn gives only its `turn_end`, since what comes before that depends on the live text that a watcher has had.

    Attributes:
        is_open: Its latest `agent_start` has no `agent_end` yet.
        has_more: A nested run was left for the next read, which should follow at once.
        turns: The paths of the turns that the latest attempt has recorded.
    """

    def __init__(self, store: Store, run_id: str, family: dict[str, "Follower"], depth: int = 0) -> None:
        self.depth = depth
        self.is_open = False
        self.has_more = False
        self.count = 0
        self.turns: set[str] = set()
        self.last_entry: Entry | None = None
        self._store = store
        self._family = family
        self._reader = EventReader(run_id, depth)
        self._children: list[Follower] = []
        self._is_busy = True
        self._was_deferred = False
        self._start: AgentEvent | None = None
        self._held: list[AgentEvent] = []
        self._reported: set[tuple[str, str]] = set()
        self._paths: set[str] = set()
        family[run_id] = self

    @property
    def state(self) -> RunState:
        return self._reader.state

    async def read(self, parent: "Follower | None" = None, *, everything: bool = False) -> list[Numbered]:
        """Return the new events of this run and its descendants. With `everything`, look at the idle ones too.

        A run is read before those that it started. So whenever a call's end is found, its runs' ends are found too.
        """
        state = self.state
        new = (await self._store.read(state.id, after=state.length)).entries
        self.has_more = False
        if parent and new and not (state.length or everything or self._was_deferred or parent._has_started(new[0])):
            self._was_deferred = self.has_more = True  # It began after its parent was read.
            return []
        own = [self._numbered(event) for entry in new for event in self._add(entry)]
        everything |= parent is None and not self.is_open and bool(own or state.cancelled)
        if state.sdk != DURABLE_STEP and (new or everything or state.ending is None):
            ids = [run_id for run_id in await self._store.children(state.id) if run_id not in self._family]
            self._children += [Follower(self._store, run_id, self._family, self.depth + 1) for run_id in ids]
        touched = {str(entry.path) for entry in new}
        due = [child for child in self._children if everything or self._may_have_changed(child, touched)]
        nested: list[list[Numbered]] = []
        for start in range(0, len(due), _CONCURRENT_READS):
            batch = due[start : start + _CONCURRENT_READS]
            nested += await asyncio.gather(*(child.read(self, everything=everything) for child in batch))
        self.has_more = any(child.has_more for child in due)
        self._is_busy = state.ending is None or any(child._is_busy for child in due)
        return _merge(own, [(child.state.parent_call, events) for child, events in zip(due, nested, strict=True)])

    def _has_started(self, first: Entry) -> bool:
        """Whether the call, or the attempt, that started a run with this first entry has been read."""
        return not (isinstance(first, entries.AttemptStarted) and first.parent) or first.parent[1] in self._paths

    def _may_have_changed(self, child: "Follower", touched: set[str]) -> bool:
        own, other = self.state, child.state
        if child._is_busy:
            return True
        if other.cancelled or (other.finished and other.sdk == DURABLE_STEP):
            return False
        if other.parent_call in touched:
            return True
        if not (own.ending is None and own.last_attempt and other.last_attempt and will_resume(own, other)):
            return False
        # When this attempt comes to replay a finished run, `on_drift="rerun"` may redo it.
        return not other.finished or other.last_attempt.time < own.last_attempt.time

    def _numbered(self, event: AgentEvent) -> Numbered:
        self.count += 1
        return Numbered(self.count, event)

    def _add(self, entry: Entry) -> Iterator[AgentEvent]:
        state, self.last_entry = self.state, entry
        for event in self._reader.add(entry):
            if event.type == "agent_start":
                self._start = event
                self.turns.clear()
                self._paths.add("")
            elif self._is_new(event, entry):
                self._held.append(event)
        if isinstance(entry, entries.Turn | entries.CallFinished):
            state.forget(entry.path)
        if isinstance(entry, entries.Value) and state.sdk == DURABLE_STEP and state.finished:
            self._held.append(self._end_of_step(entry))
        if state.finished and not self.is_open:  # A replay shows only if it goes on to redo a step.
            return
        if self._start and not self.is_open:
            self.is_open = True
            yield self._start
        held, self._start, self._held = self._held, None, []
        for event in held:
            self.is_open &= event.type != "agent_end"
            yield event

    def _is_new(self, event: AgentEvent, entry: Entry) -> bool:
        match event.type:
            case "agent_end" if isinstance(entry, entries.AttemptEnded):
                return self.is_open and not entry.interrupted and entry.due is None
            case "turn_start":
                return False
            case "turn_end":
                self.turns.add(event.path)
            case "tool_start":
                self._paths.add(event.path)
                return self._is_first("call", event.path)
            case "tool_end" | "tool_error":
                self._reported.discard(("call", event.path))
            case "approval_request" | "question":
                return self._is_first("request", event.data["id"])
            case "drift":
                return self._is_first("drift", f"{event.path} {event.data}")
        return True

    def _is_first(self, kind: str, key: str) -> bool:
        is_first = (kind, key) not in self._reported
        self._reported.add((kind, key))
        return is_first

    def _end_of_step(self, entry: entries.Value) -> AgentEvent:
        """A run of one step has no entry for its end."""
        usage = Usage()
        result = RunResult(output=self.state.output, usage=usage, run_id=self.state.id, native=None)
        return replace(self.event("agent_end", "", usage=usage, result=result), time=entry.time)

    def event(self, type: EventType, path: str, **data: object) -> AgentEvent:
        """Make an event of the run's latest attempt."""
        state = self.state
        return AgentEvent(
            type=type,
            data=data,
            agent=state.agent,
            run_id=state.id,
            path=path,
            attempt=state.attempts,
            depth=self.depth,
        )


def _merge(own: list[Numbered], nested: Sequence[tuple[str, list[Numbered]]]) -> list[Numbered]:
    """Order events by time, but keep each nested run between the start and the end of the call that is given with it.

    Times alone would not do, since they are rounded and may come from several machines.
    """
    times = list(itertools.accumulate((one.event.time for one in own), max))
    starts: dict[str, int] = {}
    ends: dict[str, int] = {}
    for index, one in enumerate(own):
        if one.event.type == "tool_start" or one.number == 1:
            starts.setdefault(one.event.path, index + 1)
        if one.event.type in ("tool_end", "tool_error", "agent_end"):
            ends[one.event.path] = index
        elif one.event.type in ("tool_start", "agent_start"):
            ends.pop(one.event.path, None)
    placed = [((index, True, 0.0), one) for index, one in enumerate(own)]
    for call, events in nested:
        place, last, time = starts.get(call, starts.get("", 0)), ends.get(call, ends.get("", len(own))), 0.0
        for one in events:
            time = max(time, one.event.time)
            find = bisect.bisect_right if one.event.type == "agent_start" else bisect.bisect_left
            place = min(max(place, find(times, time)), last)
            placed.append(((place, False, time), one))
    return [one for _, one in sorted(placed, key=lambda pair: pair[0])]
