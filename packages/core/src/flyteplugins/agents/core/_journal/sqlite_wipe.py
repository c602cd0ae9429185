"""Removing deleted data from the bytes of the SQLite file and its WAL, while other processes go on using them.

`PRAGMA secure_delete` is not enough. It misses the copies that a page keeps of rows that have moved to another page,
and whatever was deleted by a connection that did not set it. So the file is rebuilt from the rows that it still has.
"""

import asyncio
import sqlite3
import time

from .._errors import JournalError
from .database import Database
from .sqlite_file import without_waiting

_SECONDS_TO_EMPTY_WAL = 30
_PAUSE_SECONDS = 0.1


async def wipe(database: Database) -> None:
    if not database.exists():
        return
    async with database.using():
        await database.run(lambda db: db.execute("VACUUM").fetchall())
        deadline = time.monotonic() + _SECONDS_TO_EMPTY_WAL
        while not await database.run(_empty_wal):
            if time.monotonic() > deadline:
                raise JournalError(
                    f"The erased text is still in the bytes of {database.path} and its WAL, because another program "
                    f"has kept a transaction open for {_SECONDS_TO_EMPTY_WAL} s. Close that program, such as a backup "
                    "or a SQLite shell, and erase again."
                )
            await asyncio.sleep(_PAUSE_SECONDS)


def _empty_wal(db: sqlite3.Connection) -> bool:
    """A checkpoint keeps writers out while it waits for readers, so each try is short."""
    with without_waiting(db, milliseconds=250):
        is_busy, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    return not is_busy
