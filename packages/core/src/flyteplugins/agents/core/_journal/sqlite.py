"""The local journal."""

import asyncio
import contextlib
import os
import sqlite3
import zlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from .._errors import JournalError, RunConflictError
from . import encoding
from .database import DAMAGED, Database, database
from .protocol import Entry, Log
from .schema import UnusableError


def default_home() -> Path:
    return Path(os.environ.get("FLYTE_AGENTS_HOME") or "~/.flyte/agents")


class SqliteJournal:
    def __init__(self, home: Path | None = None) -> None:
        self._db = database(home or default_home())
        self.location = str(self._db.path)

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
            row = db.execute("SELECT key FROM runs WHERE id = ?", (self._run_id,)).fetchone()
            new_run = "INSERT INTO runs (id, origin) VALUES (?, ?)"
            key = row[0] if row else db.execute(new_run, (self._run_id, self._origin)).lastrowid
            if blob:
                db.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?)", (blob.digest, blob.content))
            db.execute(
                "INSERT INTO entries SELECT :run, coalesce(max(position), 0) + 1, :body, :checksum, :blob "
                "FROM entries WHERE run = :run",
                {"run": key, "body": body, "checksum": zlib.crc32(body.encode()), "blob": blob and blob.digest},
            )
            if finished:
                db.execute("UPDATE runs SET finished = 1 WHERE key = ?", (key,))

        await self._db.write(insert)


def read_entries(db: sqlite3.Connection, run_id: str) -> list[Entry]:
    rows = db.execute(
        "SELECT position, CAST(body AS BLOB), checksum, CAST(content AS BLOB) "
        "FROM runs JOIN entries ON run = key LEFT JOIN blobs ON digest = blob WHERE id = ? ORDER BY position",
        (run_id,),
    ).fetchall()
    entries = []
    for expected, (position, body, checksum, blob) in enumerate(rows, 1):
        try:
            # SQLite notices a broken page, but not a changed byte inside a row.
            if position != expected or zlib.crc32(body or b"") != checksum:
                raise ValueError("it is missing or altered")
            entries.append(encoding.decode(body, blob))
        except ValueError as error:
            raise UnusableError(DAMAGED.format(f"entry {expected} of run {run_id!r}: {error}")) from error
    return entries
