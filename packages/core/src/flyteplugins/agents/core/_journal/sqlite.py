"""The local journal."""

import asyncio
import contextlib
import functools
import math
import os
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from pathlib import Path

from .._errors import RunConflictError
from .._records import encoding
from .._records.state import RunState
from . import sqlite_index, sqlite_wipe
from .database import Database, database
from .log import Append, Listing, Log
from .protocol import Edit, FoundRun, Index, StoredRun, added_meanwhile
from .schema import UnusableRunError
from .sqlite_chunks import SqliteChunks
from .sqlite_entries import delete_unused_blobs, insert_entry, read_entries, replace_entry, run_key
from .sqlite_records import SqliteRecords


def default_home() -> Path:
    return Path(os.environ.get("FLYTE_AGENTS_HOME") or "~/.flyte/agents")


class SqliteJournal:
    """A `Store` in one SQLite file, which any number of processes on one machine can share."""

    url: str | None = None

    def __init__(self, home: Path | None = None) -> None:
        self._home = (home or default_home()).expanduser().resolve()
        self.location = str(self._db.path)
        self.records = SqliteRecords(self._home)
        self.chunks = SqliteChunks(self._home)

    @property
    def _db(self) -> Database:
        return database(self._home)

    @contextlib.asynccontextmanager
    async def open(self, run_id: str, origin: str) -> AsyncIterator[Log]:
        db = self._db
        log = _SqliteLog(db, RunState(id=run_id, origin=origin))
        async with db.using():
            try:
                if not await db.run(log.claim_and_read):
                    await asyncio.sleep(0.05)  # A reader in another process holds a claim for an instant, to test it.
                    if not await db.run(log.claim_and_read):
                        raise RunConflictError(
                            f"Run {run_id!r} is already running, here or in another live process "
                            f"(journal {self._db.path}). Wait for it or stop it; for a separate run, use another "
                            "run_id= or Flyte run name."
                        )
                yield log
            finally:
                log.closed = True
                await db.call(log.release)

    async def with_origin(self, origin: str) -> Sequence[str]:
        def find(db: sqlite3.Connection) -> list[str]:
            rows = db.execute("SELECT id FROM runs WHERE origin = ?", (origin,)).fetchall()
            return [run_id for (run_id,) in rows if self._db.claims.is_free(run_id)]

        return await self._db.peek(find, [])

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with self._db.using():
            while await self._db.peek(sqlite_index.has_unindexed_runs, False):
                await self._db.write(sqlite_index.index_some_runs)
            yield

    async def get(self, run_id: str, *, summary: bool = False) -> FoundRun | None:
        def find(db: sqlite3.Connection) -> FoundRun | None:
            # Tested before and after, since an attempt may end or begin while its entries are read.
            was_live = not self._db.claims.is_free(run_id)
            state = sqlite_index.summarised_state(db, run_id) if summary else None
            state = state or _read(db, run_id, results=False).state()
            live = was_live or not self._db.claims.is_free(run_id)
            return FoundRun(state, live, sqlite_index.children(db, run_id)) if state.length else None

        return await self._db.peek(find, None)

    async def query(
        self,
        index: Index,
        *,
        after: RunState | None = None,
        labels: Mapping[str, str] | None = None,
        cancelled: bool = False,
    ) -> AsyncIterator[list[str]]:
        before = (after.started, run_key(after.id)) if after else (math.inf, 0)
        no_rows: list[tuple[float, int, str]] = []
        page = functools.partial(sqlite_index.page, index=index, labels=labels or {}, cancelled=cancelled)
        while rows := await self._db.peek(functools.partial(page, before=before), no_rows):
            yield [run_id for _, _, run_id in rows]
            before = rows[-1][:2]

    async def ids_starting(self, prefix: str, limit: int | None = None) -> list[str]:
        query = "SELECT id FROM runs WHERE id >= ? AND id < ? ORDER BY id LIMIT ?"
        bounds = (prefix, f"{prefix}\U0010ffff", -1 if limit is None else limit)
        return await self._db.peek(lambda db: [run_id for (run_id,) in db.execute(query, bounds)], [])

    async def children(self, run_id: str) -> list[str]:
        return await self._db.peek(lambda db: sqlite_index.children(db, run_id), [])

    async def read(self, run_id: str, *, after: int = 0) -> StoredRun:
        return await self._db.peek(lambda db: _read(db, run_id, after=after), StoredRun(run_id, "", []))

    async def add(self, runs: Sequence[StoredRun]) -> None:
        def insert(db: sqlite3.Connection) -> None:
            for run in runs:
                if db.execute("SELECT 1 FROM runs WHERE id = ?", (run.id,)).fetchall():
                    raise added_meanwhile(run.id)
                # Marked as finished, since it is no attempt of this machine's that left it behind.
                db.execute("INSERT INTO runs VALUES (?, ?, ?, 0, 1)", (run_key(run.id), run.id, run.origin))
                for position, entry in enumerate(run.entries, 1):
                    insert_entry(db, run_key(run.id), run.id, run.origin, encoding.encode(entry)[0], position)
            for run in runs:
                sqlite_index.update(db, run_key(run.id), len(run.entries), Listing.of(run.state()))

        async with self._db.using():
            await self._db.write(insert)

    async def remove(self, run_ids: Sequence[str]) -> None:
        def delete(db: sqlite3.Connection) -> None:
            if live := next((run_id for run_id in run_ids if not self._db.claims.is_free(run_id)), None):
                raise RunConflictError(f"Run {live!r} is running, so nothing was deleted.")
            for run_id in run_ids:
                _refuse_newer(db, run_id)
            for key in map(run_key, run_ids):
                blobs = db.execute("DELETE FROM entries WHERE run = ? RETURNING blob", (key,)).fetchall()
                db.execute("DELETE FROM runs WHERE key = ?", (key,))
                delete_unused_blobs(db, blobs)

        if run_ids:
            async with self._db.using():
                await self._db.write(delete)

    async def finish_removals(self) -> None:
        """A removal is one transaction, so none is ever left half done."""

    async def rewrite(self, run_id: str, edit: Edit) -> bool:
        def replace(db: sqlite3.Connection) -> bool:
            if not (changes := edit(read_entries(db, run_id))):
                return False
            for index, entry in changes.items():
                replace_entry(db, run_key(run_id), index + 1, encoding.encode(entry)[0])
            state = _read(db, run_id, results=False).state()
            sqlite_index.update(db, run_key(run_id), state.length, Listing.of(state))
            return True

        async with self._db.using():
            return await self._db.write(replace)

    async def wipe(self) -> None:
        await sqlite_wipe.wipe(self._db)


class _SqliteLog(Log):
    def __init__(self, db: Database, state: RunState) -> None:
        super().__init__(state)
        self._db = db
        self._key = run_key(state.id)
        self._claimed = False

    def claim_and_read(self, db: sqlite3.Connection) -> bool:
        self._claimed = self._db.claims.acquire(self.state.id)
        if self._claimed:
            for entry in read_entries(db, self.state.id):
                self.state.add(entry)
        return self._claimed

    def release(self) -> None:
        if self._claimed:
            self._db.claims.release(self.state.id)

    def _write(self, append: Append) -> Awaitable[None] | None:
        def insert(db: sqlite3.Connection) -> None:
            position = insert_entry(db, self._key, self.state.id, self.state.origin, append.entry, append.position)
            # After a write that failed, the state is ahead of the log, and its listing would be wrong.
            if append.listing and position == append.position:
                sqlite_index.update(db, self._key, position, append.listing)
                if append.listing.finished:
                    db.execute("UPDATE runs SET finished = 1 WHERE key = ?", (self._key,))

        if not (append.urgent or append.entry.blob) and self._db.write_at_once(insert):
            return None
        return self._db.write(insert, synced=append.urgent)


def _refuse_newer(db: sqlite3.Connection, run_id: str) -> None:
    """A damaged run can be deleted. One in a newer format may have more to it than this release knows."""
    try:
        read_entries(db, run_id, results=False)
    except UnusableRunError as error:
        if isinstance(error.__cause__, encoding.NewerFormatError):
            raise


def _read(db: sqlite3.Connection, run_id: str, *, after: int = 0, results: bool = True) -> StoredRun:
    (origin,) = db.execute("SELECT origin FROM runs WHERE id = ?", (run_id,)).fetchone() or ("",)
    return StoredRun(run_id, origin, read_entries(db, run_id, after=after, results=results))
