"""The local journal."""

import asyncio
import contextlib
import hashlib
import os
import sqlite3
import zlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path

from .._errors import JournalError, RunConflictError
from . import encoding
from .database import DAMAGED, Database, database
from .protocol import Entry, Listed, Log, StoredRun
from .schema import UnusableError
from .sqlite_records import SqliteRecords


def default_home() -> Path:
    return Path(os.environ.get("FLYTE_AGENTS_HOME") or "~/.flyte/agents")


class SqliteJournal:
    option = ""

    def __init__(self, home: Path | None = None) -> None:
        self._db = database(home or default_home())
        self.location = str(self._db.path)
        self.records = SqliteRecords(self._db)

    @contextlib.asynccontextmanager
    async def open(self, run_id: str, origin: str) -> AsyncIterator[Log]:
        log = _SqliteLog(self._db, run_id, origin)
        async with self._db.using():
            try:
                if not await self._db.run(log.claim):
                    await asyncio.sleep(0.05)  # `unfinished`, in another process, holds a claim for an instant.
                    if not await self._db.run(log.claim):
                        raise RunConflictError(
                            f"Run {run_id!r} is already running, here or in another live process "
                            f"(journal {self._db.path}). Wait for it or stop it; for a separate run, use another "
                            "run_id= or Flyte run name."
                        )
                yield log
            finally:
                log.closed = True
                with contextlib.suppress(JournalError):  # Without a connection there is no claim either.
                    await self._db.run(log.release)

    async def unfinished(self, origin: str) -> Sequence[str]:
        def find(db: sqlite3.Connection) -> list[str]:
            rows = db.execute("SELECT id FROM runs WHERE origin = ? AND NOT finished", (origin,)).fetchall()
            return [run_id for (run_id,) in rows if self._db.claims.is_free(run_id)]

        async with self._db.using():
            return await self._db.run(find)

    async def listing(self) -> list[Listed]:
        def find(db: sqlite3.Connection) -> list[Listed]:
            rows = db.execute(
                "SELECT id, origin, a.body, z.body FROM runs JOIN entries a ON a.run = key AND a.position = 1 "
                "JOIN entries z ON z.run = key AND z.position = length"
            )
            try:
                runs = [
                    Listed(row[0], row[1], encoding.decode_head(row[2]), encoding.decode_head(row[3])) for row in rows
                ]
            except (TypeError, ValueError) as error:
                raise UnusableError(DAMAGED.format("an entry is altered")) from error
            return [replace(run, live=run.last.kind != "end" and not self._db.claims.is_free(run.id)) for run in runs]

        return await self._db.peek(find, [])

    async def load(self, run_id: str) -> StoredRun:
        def find(db: sqlite3.Connection) -> StoredRun:
            origin = db.execute("SELECT origin FROM runs WHERE id = ?", (run_id,)).fetchone() or ("",)
            return StoredRun(run_id, origin[0], read_entries(db, run_id))

        return await self._db.peek(find, StoredRun(run_id, "", []))

    async def add(self, runs: Sequence[StoredRun]) -> None:
        def insert(db: sqlite3.Connection) -> None:
            for run in runs:
                db.execute("INSERT INTO runs VALUES (?, ?, ?, 0, 1)", (_key(run.id), run.id, run.origin))
                for entry in run.entries:
                    _append(db, run.id, run.origin, *encoding.encode(entry))

        async with self._db.using():
            await self._db.write(insert)

    async def remove(self, run_ids: Sequence[str]) -> None:
        def delete(db: sqlite3.Connection) -> None:
            if live := next((run_id for run_id in run_ids if not self._db.claims.is_free(run_id)), None):
                raise RunConflictError(f"Run {live!r} is running, so nothing was deleted.")
            keys = [(_key(run_id),) for run_id in run_ids]
            db.executemany("DELETE FROM entries WHERE run = ?", keys)
            db.executemany("DELETE FROM runs WHERE key = ?", keys)
            db.execute("DELETE FROM blobs WHERE NOT EXISTS (SELECT 1 FROM entries WHERE blob = digest)")

        if run_ids:
            async with self._db.using():
                await self._db.write(delete)


class _SqliteLog:
    def __init__(self, db: Database, run_id: str, origin: str) -> None:
        self._db = db
        self._run_id = run_id
        self._origin = origin
        self._claimed = False
        self.closed = False

    def claim(self, _: sqlite3.Connection) -> bool:
        self._claimed = self._db.claims.acquire(self._run_id)
        return self._claimed

    def release(self, _: sqlite3.Connection) -> None:
        if self._claimed:
            self._db.claims.release(self._run_id)

    async def read(self) -> Sequence[Entry]:
        return await self._db.run(lambda db: read_entries(db, self._run_id))

    async def append(self, entry: Entry, *, finished: bool = False) -> None:
        if self.closed:
            raise JournalError(f"This attempt of run {self._run_id!r} has ended, so it can record nothing more.")
        body, blob = encoding.encode(entry)

        def insert(db: sqlite3.Connection) -> None:
            _append(db, self._run_id, self._origin, body, blob)
            if finished:
                db.execute("UPDATE runs SET finished = 1 WHERE key = ?", (_key(self._run_id),))

        # The claim keeps other writers out, and a tool whose start a power cut loses runs again either way.
        await self._db.write(insert, synced=entry.kind != "start")


def _append(db: sqlite3.Connection, run_id: str, origin: str, body: str, blob: encoding.Blob | None) -> None:
    key = _key(run_id)
    counting = (
        "INSERT INTO runs VALUES (?, ?, ?, 1, 0) ON CONFLICT (key) DO UPDATE SET length = length + 1 RETURNING length"
    )
    ((position,),) = db.execute(counting, (key, run_id, origin)).fetchall()
    if blob:
        db.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?)", (blob.digest, blob.content))
    row = key, position, body, _checksum(key, position, body.encode()), blob and blob.digest
    db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", row)


def read_entries(db: sqlite3.Connection, run_id: str) -> list[Entry]:
    """SQLite notices a broken page, but not a changed byte in a row or an index. So all that is read is checked."""
    key = _key(run_id)
    # One statement, so that a writer in another process cannot come between its parts.
    rows = db.execute(
        "SELECT (SELECT length FROM runs WHERE key = :key), (SELECT key FROM runs WHERE id = :id), "
        "CAST(body AS BLOB), checksum, CAST(content AS BLOB) "
        "FROM (SELECT 1) LEFT JOIN entries ON run = :key LEFT JOIN blobs ON digest = blob ORDER BY position",
        {"key": key, "id": run_id},
    ).fetchall()
    if rows == [(None,) * 5]:
        return []
    entries: list[Entry] = []
    try:
        for position, (_, _, body, checksum, blob) in enumerate(rows, 1):
            if body is None or _checksum(key, position, body) != checksum:
                raise ValueError("it is missing or altered")
            entries.append(encoding.decode(body, blob))
        if rows[0][:2] != (len(entries), key):
            raise ValueError("it is missing, or the list of runs is altered")
    except ValueError as error:
        raise UnusableError(DAMAGED.format(f"entry {len(entries) + 1} of run {run_id!r}: {error}")) from error
    return entries


def _key(run_id: str) -> int:
    """Derived from the id, so that a run can be found in two ways, and one damaged index cannot hide it."""
    return int.from_bytes(hashlib.sha256(run_id.encode()).digest()[:8], signed=True)


def _checksum(key: int, position: int, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(b"%d/%d" % (key, position)))
