"""The chunks of captured files, in the local journal. Heartbeats are files beside it, so that they need no lock."""

import contextlib
import sqlite3
from collections.abc import Collection, Sequence
from pathlib import Path

from .._codec import digest
from .._records.blobs import Blob
from .database import Database, database
from .sqlite_file import explained

HEARTBEATS = "heartbeats"


class SqliteChunks:
    def __init__(self, home: Path) -> None:
        self._home = home

    @property
    def _db(self) -> Database:
        return database(self._home)

    async def missing(self, digests: Collection[str]) -> set[str]:
        query = "SELECT 1 FROM chunks WHERE digest = ?"
        return await self._db.peek(
            lambda db: {one for one in digests if not db.execute(query, (one,)).fetchall()}, set(digests)
        )

    async def put(self, chunks: Sequence[Blob]) -> None:
        rows = [(chunk.digest, chunk.content) for chunk in chunks]
        async with self._db.using():
            await self._db.write(lambda db: db.executemany("INSERT OR IGNORE INTO chunks VALUES (?, ?)", rows).rowcount)

    async def get(self, digests: Collection[str]) -> dict[str, bytes]:
        def select(db: sqlite3.Connection) -> dict[str, bytes]:
            query = "SELECT digest, content FROM chunks WHERE digest = ?"
            return dict(row for one in digests for row in db.execute(query, (one,)).fetchall())

        return await self._db.peek(select, {})

    async def names(self) -> list[str]:
        return await self._db.peek(lambda db: [name for (name,) in db.execute("SELECT digest FROM chunks")], [])

    async def delete(self, digests: Collection[str]) -> None:
        if rows := [(one,) for one in digests]:
            async with self._db.using():
                await self._db.write(lambda db: db.executemany("DELETE FROM chunks WHERE digest = ?", rows).rowcount)

    def beat(self, run_id: str, content: bytes) -> None:
        file = self._heartbeat(run_id)
        try:
            file.parent.mkdir(0o700, exist_ok=True)
            file.with_suffix(".new").write_bytes(content)
            file.with_suffix(".new").replace(file)
        except OSError as error:
            raise explained(self._db.path, error) from error

    async def last_beat(self, run_id: str) -> bytes | None:
        def read() -> bytes | None:
            with contextlib.suppress(FileNotFoundError):
                return self._heartbeat(run_id).read_bytes()
            return None

        return await self._db.call(read)

    async def delete_beat(self, run_id: str) -> None:
        await self._db.call(lambda: self._heartbeat(run_id).unlink(missing_ok=True))

    def _heartbeat(self, run_id: str) -> Path:
        return self._home / HEARTBEATS / digest(run_id, 32)
