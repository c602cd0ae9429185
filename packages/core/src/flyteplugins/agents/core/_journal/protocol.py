"""What every journal offers."""

import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

from .._codec import Json


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One fact about a run. `data` is small; `value` may be of any size, and a large one is kept as a blob."""

    kind: str
    path: str = ""
    generation: int = 0
    time: float = field(default_factory=lambda: round(time.time(), 3))
    data: dict[str, Json] = field(default_factory=dict)
    value: Json = None


class Log(Protocol):
    """One run's log, held by its one writer."""

    async def read(self) -> Sequence[Entry]:
        """Every entry, oldest first."""

    async def append(self, entry: Entry, *, finished: bool = False) -> None:
        """Add an entry, and return once it would survive a power cut. Cancelling the wait does not stop the write.

        `finished` takes the run off the `unfinished` list.
        """


class Journal(Protocol):
    location: str
    """Where the journal is, for error messages."""

    def open(self, run_id: str, origin: str) -> AbstractAsyncContextManager[Log]:
        """Become the run's one writer, or raise `RunConflictError`. `origin` groups runs for `unfinished`."""

    async def unfinished(self, origin: str) -> Sequence[str]:
        """The ids of the runs from `origin` that never finished and that nobody is writing."""
