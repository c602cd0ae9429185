"""Watches one context while calls run, and tells apart what calls that run side by side have changed."""

import contextlib
import threading
import time
import types
from collections import deque
from collections.abc import Awaitable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from .._codec import Json
from .record import Written, merged, write
from .restore import Restorer
from .snapshot import Change, Edit, Path, Snapshot

T = TypeVar("T")

# How many parts of a context may be read, in all, to see which changes a call makes between its awaits.
_ALLOWANCE = 20_000
_REMEMBERED_RECORDS = 256

_lock = threading.RLock()
_trackers: dict[int, "Tracker"] = {}


@dataclass(eq=False)
class Window:
    """The time for which a call runs.

    Attributes:
        outer: The windows of the calls that this one is within.
        baselines: The context as the call began, and as each record that was made since has it.
        own: The changes that the call's own coroutine is known to have made.
        is_exact: All that the call has changed is in `own`, unless it has started a task or a thread of its own.
        beside: The other windows that have been open during this one.
    """

    tool: str
    outer: list["Window"]
    baselines: list[Snapshot]
    own: list[Change] = field(default_factory=list)
    is_exact: bool = True
    in_thread: bool = False
    beside: set["Window"] = field(default_factory=set)
    allowance: int = _ALLOWANCE


class Tracker:
    """One context, for as long as any run in this process is using it."""

    def __init__(self, context: object) -> None:
        self.context = context
        self._users = 0
        self._since = self._clock = time.time_ns() // 1000
        self._open: list[Window] = []
        self._restorer = Restorer(context)
        self._records = deque[Json](maxlen=_REMEMBERED_RECORDS)

    @contextlib.contextmanager
    def window(self, tool: str, outer: list[Window]) -> Iterator[Window]:
        with _lock:
            window = Window(tool, outer, [Snapshot(self.context)])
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
            try:
                with self._step(window):
                    waiting_for = steps.throw(error) if error else steps.send(None)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            try:
                error = None
                yield waiting_for
            except BaseException as thrown:  # noqa: BLE001 - it goes on to `work`, as it would without this loop
                error = thrown

    def _step(self, window: Window) -> contextlib.AbstractContextManager[object]:
        start = window.baselines[0]
        window.allowance -= 2 * start.size
        window.is_exact &= window.allowance > 0 and not start.has_arrays and not self._has_threads()
        return _Step(self, window) if window.is_exact else contextlib.nullcontext()

    def _has_threads(self) -> bool:
        return any(window.in_thread for window in self._open)

    def has_changed(self, window: Window) -> bool:
        now = Snapshot(self.context)
        return any(any(now.changes_since(earlier)) for earlier in window.baselines)

    def finish(self, window: Window, keyword: str) -> tuple[Written, Json]:
        """Return what a call has changed, and the record from which `restore` repeats that."""
        with _lock:
            now = Snapshot(self.context)
            changes = merged(change for earlier in window.baselines for change in now.changes_since(earlier))
            if not changes:
                return Written(), None
            for other in self._open:
                if other is not window:
                    other.baselines.append(now)
                if other in window.beside and window not in other.outer:
                    changes = _without(changes, other.own, window.own)
            written = write(keyword, changes, now)
            if not written.changes:
                return written, None
            self._clock = max(self._clock + 1, time.time_ns() // 1000)
            record = {"since": self._since, "at": self._clock, "changes": written.changes}
            self._records.append(record)
            self._restorer.note(record)
            return written, record

    def restore(self, keyword: str, record: Json) -> list[str]:
        """Make a record's changes again. Return a sentence for each that cannot be made."""
        with _lock:
            problems = self._restorer.apply(keyword, record)
            self._clock = max(self._clock, record["at"])
            # Runs that share a context may be replayed in another order, and the latest change must still win.
            newer = [other for other in self._records if other["at"] > record["at"]]
            for other in sorted(newer, key=lambda other: other["at"]):
                self._restorer.apply(keyword, other)
            self._records.append(record)
            return problems


class _Step:
    """Adds what changes within a block to a window's `own`."""

    def __init__(self, tracker: Tracker, window: Window) -> None:
        self._tracker, self._window = tracker, window

    def __enter__(self) -> None:
        self._before = Snapshot(self._tracker.context)

    def __exit__(self, *_: object) -> None:
        self._window.is_exact &= not self._tracker._has_threads()
        if self._window.is_exact:
            self._window.own += Snapshot(self._tracker.context).changes_since(self._before)


@contextlib.contextmanager
def tracking(context: object) -> Iterator[Tracker]:
    """The tracker of a context, which all the runs that use that object share."""
    with _lock:
        tracker = _trackers.setdefault(id(context), Tracker(context))
        tracker._users += 1
    try:
        yield tracker
    finally:
        with _lock:
            tracker._users -= 1
            if not tracker._users:
                del _trackers[id(context)]


def _without(changes: list[Change], theirs: list[Change], ours: list[Change]) -> list[Change]:
    """Take out the work of a call that is still running. If it is killed, it will do that work again."""
    by_path: dict[Path, Change] = {change.path: change for change in changes}
    our_paths = {change.path for change in ours}
    for their in theirs:
        if (change := by_path.get(their.path)) is None:
            continue
        if change.edit is Edit.SET and all(_is_number(value) for value in (change.new, their.old, their.new)):
            by_path[their.path] = replace(change, new=change.new - (their.new - their.old))
        elif change.edit is not Edit.FILL and change.new is their.new and their.path not in our_paths:
            del by_path[their.path]
    return list(by_path.values())


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
