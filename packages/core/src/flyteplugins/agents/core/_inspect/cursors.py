"""The cursors of `Runs.watch`, which say exactly what a watcher has been given.

Nested runs write side by side, and neither their clocks nor a store puts their entries in one order. So a position
has a mark for each run, which counts its events, and one for each turn whose text has begun. A cursor spells out a
few marks. If there are more, the watcher stores how each event of a batch moves them, and a cursor names that record
and a place in it.
"""

import zlib
from collections.abc import Sequence
from typing import TypeAlias

from .._codec import digest
from .._errors import ConfigError, JournalError
from .._journal.protocol import Store, read_folder
from .._journal.watchers import cursor_folder
from .._records.state import RunState
from .._text import logger, shorten

Marks: TypeAlias = dict[str, str]
Move: TypeAlias = dict[str, str | None]  # `None` removes a mark.

_MOST_MARKS = 12
_STORED = "at"


def apply(marks: Marks, move: Move) -> None:
    for key, value in move.items():
        if value is None:
            marks.pop(key, None)
        else:
            marks[key] = value


class Cursors:
    """Reads and makes the cursors of one watcher of a run."""

    def __init__(self, store: Store, run: RunState, outermost_id: str) -> None:
        self._records = store.records
        self._folder = cursor_folder(outermost_id)
        self._run_id = run.id
        # With the time, so that a cursor does not fit a later run that has the same id.
        self._seed = zlib.crc32(digest([run.id, run.started]).encode())
        self._marks: Marks = {}
        self._latest: str | None = None

    async def resume(self, cursor: str) -> Marks:
        """Go on from a cursor, and return its position. Raises `ConfigError` if it is not one of this run's."""
        parts, batches = self._parse(cursor), []
        if _STORED in parts:
            stored = await read_folder(self._records, self._folder)
            while _STORED in parts:
                name, _, count = parts[_STORED].partition("-")
                if name not in stored:
                    raise self._refusal(cursor)
                batches.append(stored[name]["moves"][: int(count)])
                parts = self._parse(stored[name]["after"]) if stored[name]["after"] else {}
        for moves in reversed(batches):
            for move in moves:
                apply(parts, move)
        self._marks, self._latest = parts, cursor
        return dict(parts)

    async def after_each(self, moves: Sequence[Move]) -> list[str]:
        """Return the cursors of the next events, given how each moves the position."""
        cursors: list[str] = []
        name, may_store, first = None, True, 0
        for index, move in enumerate(moves):
            apply(self._marks, move)
            if may_store and len(self._marks) > _MOST_MARKS:
                name, may_store, first = await self._store(moves[index:]), False, index
            self._latest = self._spell({_STORED: f"{name}-{index - first + 1}"} if name else self._marks)
            cursors.append(self._latest)
        return cursors

    async def _store(self, moves: Sequence[Move]) -> str | None:
        batch = {"after": self._latest, "moves": list(moves)}
        try:
            await self._records.create(self._folder, name := digest(batch, 20), batch)
        except JournalError:
            logger.debug("This watcher cannot write to the store, so its cursors are long.", exc_info=True)
            return None
        return name

    def _spell(self, marks: Marks) -> str:
        body = ".".join(f"{key}-{value}" for key, value in marks.items())
        return f"{self._checksum(body)}.{body}"

    def _parse(self, cursor: object) -> Marks:
        checksum, _, body = cursor.partition(".") if isinstance(cursor, str) and cursor.isascii() else ("", "", "")
        if not body or checksum != self._checksum(body):
            raise self._refusal(cursor)
        return {key: value for key, _, value in (part.partition("-") for part in body.split("."))}

    def _checksum(self, body: str) -> str:
        return f"{zlib.crc32(body.encode(), self._seed):08x}"

    def _refusal(self, cursor: object) -> ConfigError:
        return ConfigError(
            f"{shorten(repr(cursor), 80)} is not a cursor of run {self._run_id!r} in this store. Pass the `cursor` of "
            "an event that watching this run gave, or none to start from the beginning."
        )
