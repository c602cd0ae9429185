"""A journal that lives and dies with its process."""

import contextlib
import copy
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from .._errors import JournalError, RunConflictError
from .protocol import Entry, Log


@dataclass
class _Run:
    origin: str
    entries: list[Entry] = field(default_factory=list)
    finished: bool = False
    writer: "_MemoryLog | None" = None


class MemoryJournal:
    location = "in memory"

    def __init__(self) -> None:
        self._runs: dict[str, _Run] = {}

    @contextlib.asynccontextmanager
    async def open(self, run_id: str, origin: str) -> AsyncIterator[Log]:
        run = self._runs.setdefault(run_id, _Run(origin))
        if run.writer:
            raise RunConflictError(f"Run {run_id!r} is already running. Wait for it, or use another run_id=.")
        run.writer = _MemoryLog(run)
        try:
            yield run.writer
        finally:
            run.writer = None

    async def unfinished(self, origin: str) -> Sequence[str]:
        started = {key: run for key, run in self._runs.items() if run.origin == origin and run.entries}
        return [key for key, run in started.items() if not (run.finished or run.writer)]


class _MemoryLog:
    def __init__(self, run: _Run) -> None:
        self._run = run

    async def read(self) -> Sequence[Entry]:
        return copy.deepcopy(self._run.entries)

    async def append(self, entry: Entry, *, finished: bool = False) -> None:
        if self._run.writer is not self:
            raise JournalError("This attempt has ended, so it can record nothing more.")
        self._run.entries.append(copy.deepcopy(entry))
        self._run.finished |= finished
