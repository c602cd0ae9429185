"""What every store offers."""

import enum
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from .._codec import Json
from .._errors import RunConflictError
from .._records.blobs import Blob
from .._records.entries import Entry
from .._records.state import RunState
from .log import Log

LAST_NAME = "~"  # Sorts after the name of any record.

# Given a run's entries, returns those to put in the place of some of them, by their index.
Edit: TypeAlias = Callable[[Sequence[Entry]], dict[int, Entry]]


@dataclass(frozen=True)
class StoredRun:
    id: str
    origin: str
    entries: list[Entry]

    def state(self) -> RunState:
        return RunState.of(self.id, self.origin, self.entries)


@dataclass(frozen=True)
class FoundRun:
    """A run as a reader finds it. `live` says that an attempt holds it, and `children` are the runs it started."""

    state: RunState
    live: bool
    children: list[str]

    @property
    def is_attempting(self) -> bool:
        """Whether its holder is in an attempt. A worker that only looks at a job holds it too."""
        return self.live and self.state.ending is None


class Index(enum.StrEnum):
    """The lists of runs that a store keeps. One may name a run that no longer belongs in it, but never misses one."""

    ALL = "all"
    OUTERMOST = "outermost"
    UNFINISHED = "unfinished"
    ASKING = "asking"


class Records(Protocol):
    """Named values that belong to no log, and that any process may add to. Only an erasure changes a value.

    A folder or a name has only lower-case letters, digits and `-`; folders nest with `/`. Whatever is read is durable.
    """

    async def create(self, folder: str, name: str, value: Json) -> Json:
        """Store `value` unless the name is taken. Return the value that is stored there, once it is durable."""

    async def replace(self, folder: str, name: str, value: Json) -> None:
        """Change a stored value, durably. A reader gets either the old value or the new one."""

    async def names(self, folder: str, *, after: str = "", before: str = LAST_NAME) -> list[str]:
        """The names in a folder that sort between `after` and `before`, in order."""

    async def folders(self, parent: str) -> list[str]:
        """The paths of the folders within `parent` that have values."""

    async def read(self, folder: str, names: Iterable[str]) -> dict[str, Json]:
        """The values of those names that exist."""

    async def delete(self, folder: str, names: Iterable[str]) -> None:
        """Remove those names that exist."""


async def read_folder(records: Records, folder: str) -> dict[str, Json]:
    """All the values in a folder, by name."""
    return await records.read(folder, await records.names(folder))


class Chunks(Protocol):
    """The content of captured files, by digest, and each run's heartbeat for its folder. See `chunks.py`."""

    async def missing(self, digests: Collection[str]) -> set[str]:
        """Those of these chunks that are not stored."""

    async def put(self, chunks: Sequence[Blob]) -> None:
        """Store chunks durably, unless they are there already."""

    async def get(self, digests: Collection[str]) -> dict[str, bytes]:
        """The compressed content of those chunks that exist."""

    async def names(self) -> list[str]:
        """The digests of all chunks."""

    async def delete(self, digests: Collection[str]) -> None:
        """Remove those chunks that exist."""

    def beat(self, run_id: str, content: bytes) -> None:
        """Replace the heartbeat of a stored run, and block until that is done. It need not survive a power cut."""

    async def last_beat(self, run_id: str) -> bytes | None: ...

    async def delete_beat(self, run_id: str) -> None:
        """Remove the heartbeat of a run that has been deleted."""


class Store(Protocol):
    """A journal of runs. Every method raises `JournalError` if the store, or a run that it reads, cannot be used."""

    location: str
    """Where the store is, for messages."""

    url: str | None
    """What `Runs(url)` and `--store` take to find it. It is `None` for the local journal."""

    @property
    def records(self) -> Records: ...

    @property
    def chunks(self) -> Chunks: ...

    # For the attempt that runs a run

    def open(self, run_id: str, origin: str) -> AbstractAsyncContextManager[Log]:
        """Become the run's one writer, or raise `RunConflictError`."""

    async def with_origin(self, origin: str) -> Sequence[str]:
        """The ids of the runs with this origin that nobody is writing."""

    # For everybody else

    def connected(self) -> AbstractAsyncContextManager[None]:
        """Get ready for the calls below, and index the runs that an earlier release recorded."""

    async def get(self, run_id: str, *, summary: bool = False) -> FoundRun | None:
        """A run's state. With `summary`, it may come from the index, so damage to the log can go unnoticed."""

    def query(
        self,
        index: Index,
        *,
        after: RunState | None = None,
        labels: Mapping[str, str] | None = None,
        cancelled: bool = False,
    ) -> AsyncIterator[list[str]]:
        """The ids in an index, newest first and in batches, starting after a given run.

        A store may leave out the runs that lack one of `labels` and, with `cancelled`, those that are not cancelled.
        The caller must still check the others.
        """

    async def ids_starting(self, prefix: str, limit: int | None = None) -> list[str]:
        """The ids that start with `prefix`, in order, or only the first `limit` of them."""

    async def children(self, run_id: str) -> list[str]:
        """The ids of the runs that a run started, oldest first. This works for a damaged run too."""

    async def read(self, run_id: str, *, after: int = 0) -> StoredRun:
        """A run's entries, without the first `after` of them. An unknown run has none."""

    async def add(self, runs: Sequence[StoredRun]) -> None:
        """Store new runs. The first appears only once all the others have. Raises `added_meanwhile` if one exists."""

    async def remove(self, run_ids: Sequence[str]) -> None:
        """Delete runs, unless one is live or in a newer format. A run goes only after those that it started."""

    async def finish_removals(self) -> None:
        """Finish the calls of `remove` that were killed half way."""

    async def rewrite(self, run_id: str, edit: Edit) -> bool:
        """Replace some of a run's entries, even if it is live, and return whether there were any.

        Only one caller at a time may do this. If it is killed, calling it again finishes the work.
        """

    async def wipe(self) -> None:
        """Remove what the store's files still hold of the data that has been deleted or replaced."""


def added_meanwhile(run_id: str) -> RunConflictError:
    return RunConflictError(f"Another process has just imported or started run {run_id!r}. Import it again to compare.")
