"""The calls that have ended, and whether the hooks that follow them may still be running."""

import asyncio
import threading
from typing import Any

from .._records.paths import StepPath


class EndedCalls:
    """The ended calls that the next record of changes in their turn must name, so that a replay keeps their order.

    An SDK runs a call's hooks in the asyncio task that made the call. So a call counts as returning until that task
    has ended, or has come to another call. A snippet may make thousands of calls in one turn, and only `take` goes
    through them all. Calls may run on several event loops, hence the lock.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_turn: dict[StepPath, dict[StepPath, None]] = {}  # The inner dicts are ordered sets.
        self._tasks: dict[StepPath, asyncio.Task[Any] | None] = {}  # Only for the calls that may be returning.

    def add(self, path: StepPath, task: asyncio.Task[Any] | None) -> None:
        """Add a call with the task that it returns to, or with `None` while its record is being written."""
        with self._lock:
            self._by_turn.setdefault(path.parent, {})[path] = None
            self._tasks[path] = task

    def has_any(self, turn: StepPath) -> bool:
        return turn in self._by_turn

    def returning(self) -> list[StepPath]:
        """The calls whose hooks may not have run yet."""
        with self._lock:
            return [path for path, task in self._tasks.items() if not (task and task.done())]

    def take(self, turn: StepPath) -> list[StepPath]:
        """Remove a turn's calls, and return them in the order in which they ended."""
        with self._lock:
            paths = list(self._by_turn.pop(turn, ()))
            for path in paths:
                self._tasks.pop(path, None)
            return paths

    def move_on(self, task: asyncio.Task[Any] | None, turn: StepPath) -> None:
        """Note that `task` has come to a call of `turn`.

        That drops the task's own earlier calls, and those of other turns whose tasks have ended.
        """
        with self._lock:
            for path, other in list(self._tasks.items()):
                if other and other is task:
                    self._drop(path)
                elif other and other.done():
                    del self._tasks[path]
            others = [path for parent, paths in self._by_turn.items() if parent != turn for path in paths]
            for path in others:
                if path not in self._tasks:
                    self._drop(path)

    def _drop(self, path: StepPath) -> None:
        self._tasks.pop(path, None)
        del self._by_turn[path.parent][path]
        if not self._by_turn[path.parent]:
            del self._by_turn[path.parent]
