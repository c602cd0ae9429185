"""Watches one context while calls run, and tells apart what calls that run side by side have changed."""

import contextlib
import threading
import time
import types
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .._codec import Json
from . import overlap
from .changes import Change, by_object, by_path
from .record import Written, write
from .restore import Restorer
from .snapshot import Path, Snapshot

T = TypeVar("T")

# How many parts of a context may be read, in all, to see which changes a call makes between its awaits.
_ALLOWANCE = 20_000
_REMEMBERED_RECORDS = 256
_REMEMBERED_IDS = 10_000
_REMEMBERED_CONTEXTS = 32

_lock = threading.RLock()
_trackers: OrderedDict[int, "Tracker"] = OrderedDict()


@dataclass(eq=False)
class Window:
    """The time for which a call runs.

    Attributes:
        outer: The windows of the calls that this one is within.
        baselines: The context as the call began, and as each record that was made since has it.
        own: The changes that the call's own coroutine is known to have made.
        is_exact: All that the call has changed is in `own`, unless it has started a task or a thread of its own.
        beside: The other windows that have been open during this one.
        has_gap: The call has raised and gone on, and other calls may have run in between.
    """

    tool: str
    outer: list["Window"]
    baselines: list[Snapshot]
    own: list[Change] = field(default_factory=list)
    is_exact: bool = True
    in_thread: bool = False
    has_gap: bool = False
    beside: set["Window"] = field(default_factory=set)
    allowance: int = _ALLOWANCE


@dataclass
class Finding:
    """What a call has changed.

    Attributes:
        written: The changes in their stored form, and those that could not be stored.
        record: The JSON from which `Tracker.restore` repeats the changes.
        fields: The fields that the call has changed.
        unsure: The fields that a call which is still running may have changed too.
        tangled: The fields that such a call has certainly changed too, by that call's window.
    """

    written: Written
    record: Json
    fields: set[Path]
    unsure: set[Path]
    tangled: dict[Window, set[Path]]


class Tracker:
    """Finds and restores the changes to one context. All the runs in this process that use the context share it."""

    def __init__(self, context: object) -> None:
        self.context = context
        self._users = 0
        self._is_shared = False
        self._since = self._clock = time.time_ns() // 1000
        self._open: list[Window] = []
        self._latest: Snapshot | None = None
        self._restorer = Restorer(context)
        self._records = deque[Json](maxlen=_REMEMBERED_RECORDS)
        # The records whose changes the context has, each with the outermost fields that it changed.
        self._applied: OrderedDict[tuple[int, int], set[str]] = OrderedDict()

    def _snapshot(self) -> Snapshot:
        self._latest = Snapshot(self.context, self._latest)
        return self._latest

    def _enter(self) -> None:
        """Begin a run's use. A retry may be given the object that the first attempt changed, or one that was reset."""
        if not self._users and (left := self._latest):
            touched = _outermost(by_path([left], self._snapshot()))
            self._applied = OrderedDict(item for item in self._applied.items() if item[1].isdisjoint(touched))
            self._restorer = Restorer(self.context)
        self._users += 1

    def _leave(self) -> None:
        self._users -= 1
        if not self._users and self._applied:
            self._snapshot()
            self._records.clear()
            self._is_shared = False
        elif not self._users:
            del _trackers[id(self.context)]

    @contextlib.contextmanager
    def window(self, tool: str, outer: list[Window], earlier: Sequence[Snapshot] = ()) -> Iterator[Window]:
        """Open a window for a call. `earlier` are the baselines of the same call's last window, if it raised there."""
        with _lock:
            window = Window(tool, outer, [*earlier, self._snapshot()], is_exact=not earlier, has_gap=bool(earlier))
            window.beside = {other for other in self._open if other not in outer}
            for other in window.beside:
                other.beside.add(window)
            self._open.append(window)
        try:
            yield window
        finally:
            with _lock:
                self._open.remove(window)
                window.beside, window.baselines = set(), []

    @types.coroutine
    def watch(self, window: Window, work: Awaitable[T]) -> Generator[Any, Any, T]:
        """Await `work`, and note what it changes between its awaits, when no other coroutine can run."""
        steps, error = work.__await__(), None
        while True:
            with self._step(window):
                try:
                    waiting_for = steps.throw(error) if error else steps.send(None)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
            try:
                error = None
                yield waiting_for
            except BaseException as thrown:  # noqa: BLE001 - it goes on to `work`, as it would without this loop
                error = thrown

    @contextlib.contextmanager
    def _step(self, window: Window) -> Iterator[None]:
        start = window.baselines[0]
        window.allowance -= 2 * start.size
        window.is_exact &= window.allowance > 0 and not start.is_slow and not self._has_threads()
        before = window.is_exact and Snapshot(self.context)
        try:
            yield
        finally:
            window.is_exact &= not self._has_threads()
            if before and window.is_exact:
                window.own += by_path([before], Snapshot(self.context))

    def _has_threads(self) -> bool:
        return any(window.in_thread for window in self._open)

    def has_changed(self, window: Window) -> bool:
        return bool(by_path(window.baselines, self._snapshot()))

    def finish(self, window: Window, keyword: str) -> Finding | None:
        """Return what a call has changed, if anything."""
        with _lock:
            now, first = self._snapshot(), window.baselines[0]
            self._is_shared |= self._users > len(window.outer) + 1
            is_alone = not (window.beside or window.has_gap or self._is_shared)
            if not (changes := by_object(first, now) if is_alone else by_path(window.baselines, now)):
                return None
            ours = {overlap.field_of(change) for change in window.own} if window.is_exact else set()
            running, tangled = [other for other in self._open if other in window.beside], {}
            for other in running:
                other.baselines.append(now)
                separated = overlap.without(changes, theirs=other.own, ours=window.own)
                changes, tangled[other] = separated.changes, separated.tangled
                ours -= {change.path for change in other.own}
            written = write(keyword, changes, first, now, by_object=is_alone)
            self._clock = max(self._clock + 1, time.time_ns() // 1000)
            record = {"since": self._since, "at": self._clock, "changes": list(written.stored.values())}
            record |= {"fields": sorted(_outermost(changes))} | ({"by_object": True} if is_alone else {})
            self._restorer.note(record)
            self.note_applied(record)
            fields = set(map(overlap.field_of, changes))
            return Finding(written, record, fields, fields - ours if running else set(), tangled)

    def has_applied(self, record: Json) -> bool:
        return (record["since"], record["at"]) in self._applied

    def note_applied(self, record: Json) -> None:
        self._applied[record["since"], record["at"]] = set(record["fields"])
        if len(self._applied) > _REMEMBERED_IDS:
            self._applied.popitem(last=False)
        self._clock = max(self._clock, record["at"])
        if not record.get("by_object"):
            self._records.append(record)

    def restore(self, keyword: str, record: Json, stop: Callable[[Exception], None]) -> list[str]:
        """Make a record's changes again. Return a sentence for each that cannot be made."""
        with _lock:
            problems = self._restorer.apply(keyword, record, stop)
            # Runs that share a context may be replayed in another order, and the latest change must still win.
            newer = [other for other in self._records if other["at"] > record["at"]]
            for other in sorted(newer, key=lambda other: other["at"]):
                self._restorer.apply(keyword, other, stop)
            return problems


@contextlib.contextmanager
def tracking(context: object) -> Iterator[Tracker]:
    """The tracker of a context. It is kept for a while after the last run, if runs have changed the context."""
    with _lock:
        tracker = _trackers.setdefault(id(context), Tracker(context))
        tracker._enter()
        _trackers.move_to_end(id(context))
    try:
        yield tracker
    finally:
        with _lock:
            tracker._leave()
            for key in [key for key, other in _trackers.items() if not other._users][:-_REMEMBERED_CONTEXTS]:
                del _trackers[key]


def _outermost(changes: list[Change]) -> set[str]:
    """The names of the context's own fields that have changes within them. A list has only one, which has no name."""
    return {key if isinstance(key := (*change.path, None)[0], str) else "" for change in changes}
