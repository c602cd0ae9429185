"""What every journal offers."""

import time
from collections.abc import Iterable, Sequence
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


@dataclass(frozen=True)
class StoredRun:
    id: str
    origin: str
    entries: list[Entry]


@dataclass(frozen=True)
class Listed:
    """A run, by its first and last entries, without their values. `live` is known only on one machine."""

    id: str
    origin: str
    first: Entry
    last: Entry
    live: bool = False


class Log(Protocol):
    """One run's log, held by its one writer."""

    async def read(self) -> Sequence[Entry]:
        """Every entry, oldest first."""

    async def append(self, entry: Entry, *, finished: bool = False) -> None:
        """Add an entry, and return once it would survive a power cut. Cancelling the wait does not stop the write.

        `finished` takes the run off the `unfinished` list.
        """


class Records(Protocol):
    """Named values that belong to no log, and that any process may add to. A value is never changed.

    A folder or a name has only lower-case letters, digits and `-`; folders nest with `/`.
    """

    async def create(self, folder: str, name: str, value: Json) -> Json:
        """Store `value` unless the name is taken, and return the value that stands, once that is durable."""

    async def names(self, folder: str) -> list[str]:
        """The names in a folder, sorted."""

    async def folders(self, parent: str) -> list[str]:
        """The paths of the folders within one that have values."""

    async def read(self, folder: str, names: Iterable[str]) -> dict[str, Json]:
        """The values of those names that exist."""

    async def delete(self, folder: str, names: Iterable[str]) -> None:
        """Remove those names that exist."""


class Journal(Protocol):
    location: str
    """Where the journal is, for error messages."""

    def open(self, run_id: str, origin: str) -> AbstractAsyncContextManager[Log]:
        """Become the run's one writer, or raise `RunConflictError`. `origin` groups runs for `unfinished`."""

    async def unfinished(self, origin: str) -> Sequence[str]:
        """The ids of the runs from `origin` that never finished and that nobody is writing."""


class Store(Journal, Protocol):
    """A journal that outlives its process."""

    async def listing(self) -> list[Listed]:
        """Every run that has an entry."""

    async def load(self, run_id: str) -> StoredRun:
        """A run as it is now, without becoming its writer. An unknown one has no entries."""

    async def add(self, runs: Sequence[StoredRun]) -> None:
        """Store new runs. The first appears only with all the others, and none is listed as `unfinished`."""

    async def remove(self, run_ids: Sequence[str]) -> None:
        """Delete runs."""

    @property
    def records(self) -> Records: ...

    @property
    def option(self) -> str:
        """What a `flyte agents` command needs after it to find this store, with a leading space; or nothing."""
