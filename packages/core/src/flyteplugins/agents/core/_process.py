"""State that belongs to one process. A forked child has its parent's objects, but not the threads behind them."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Call it to get this process's value. If two threads race to make the first, one result is dropped.

    It goes by the process id, because servers such as uWSGI fork without running Python's fork hooks.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def __call__(self) -> T:
        if (pid := os.getpid()) not in self._values:
            self._values.setdefault(pid, self._make())
        return self._values[pid]

    def of_ancestors(self) -> list[T]:
        """The values of the processes that this one was forked from.

        They are never dropped, because finalising one could close something that the parent still uses.
        """
        return [value for pid, value in self._values.copy().items() if pid != os.getpid()]
