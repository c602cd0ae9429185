"""The local journal's named values."""

import json
import sqlite3
import zlib
from collections.abc import Iterable
from pathlib import Path

from .._codec import Json, dumps
from .database import Database, database
from .protocol import LAST_NAME
from .schema import UnusableRunError
from .sqlite_file import DAMAGED


class SqliteRecords:
    def __init__(self, home: Path) -> None:
        self._home = home

    @property
    def _db(self) -> Database:
        return database(self._home)

    async def create(self, folder: str, name: str, value: Json) -> Json:
        body = dumps(value)

        def insert(db: sqlite3.Connection) -> Json:
            row = folder, name, body, _checksum(folder, name, body.encode())
            db.execute("INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?)", row)
            return _select(db, folder, [name])[name]

        async with self._db.using():
            return await self._db.write(insert)

    async def replace(self, folder: str, name: str, value: Json) -> None:
        body = dumps(value)
        query = "UPDATE records SET body = ?, checksum = ? WHERE folder = ? AND name = ?"
        row = body, _checksum(folder, name, body.encode()), folder, name
        async with self._db.using():
            await self._db.write(lambda db: db.execute(query, row).rowcount)

    async def names(self, folder: str, *, after: str = "", before: str = LAST_NAME) -> list[str]:
        query = "SELECT name FROM records WHERE folder = ? AND name > ? AND name < ? ORDER BY name"
        return await self._db.peek(lambda db: [name for (name,) in db.execute(query, (folder, after, before))], [])

    async def folders(self, parent: str) -> list[str]:
        query = "SELECT DISTINCT folder FROM records WHERE folder GLOB ? ORDER BY folder"
        return await self._db.peek(lambda db: [name for (name,) in db.execute(query, (f"{parent}/*",))], [])

    async def read(self, folder: str, names: Iterable[str]) -> dict[str, Json]:
        return await self._db.peek(lambda db: _select(db, folder, names), {})

    async def delete(self, folder: str, names: Iterable[str]) -> None:
        if rows := [(folder, name) for name in names]:
            async with self._db.using():
                await self._db.write(lambda db: db.executemany("DELETE FROM records WHERE folder=? AND name=?", rows))


def _select(db: sqlite3.Connection, folder: str, names: Iterable[str]) -> dict[str, Json]:
    found, query = {}, "SELECT CAST(body AS BLOB), checksum FROM records WHERE folder = ? AND name = ?"
    for name in names:
        for body, checksum in db.execute(query, (folder, name)).fetchall():
            if _checksum(folder, name, body) != checksum:
                raise UnusableRunError(DAMAGED.format(f"the record {folder}/{name} is altered"))
            found[name] = json.loads(body)
    return found


def _checksum(folder: str, name: str, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(f"{folder}/{name}".encode()))
