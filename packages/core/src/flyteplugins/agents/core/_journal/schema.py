"""The SQLite file's tables. A released migration never changes: add another."""

import contextlib
import sqlite3
from collections.abc import Iterator

APPLICATION_ID = int.from_bytes(b"FlAg")

MIGRATIONS = (
    (
        """CREATE TABLE runs (
            key INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            origin TEXT NOT NULL,
            length INTEGER NOT NULL DEFAULT 0,
            finished INTEGER NOT NULL DEFAULT 0
        )""",
        "CREATE INDEX unfinished_runs ON runs (origin) WHERE NOT finished",
        "CREATE TABLE blobs (digest TEXT PRIMARY KEY, content BLOB NOT NULL)",
        """CREATE TABLE entries (
            run INTEGER NOT NULL REFERENCES runs,
            position INTEGER NOT NULL,
            body TEXT NOT NULL,
            checksum INTEGER NOT NULL,
            blob TEXT REFERENCES blobs,
            UNIQUE (run, position)
        )""",
        "CREATE INDEX entries_with_blobs ON entries (blob) WHERE blob IS NOT NULL",
        """CREATE TABLE records (
            folder TEXT NOT NULL,
            name TEXT NOT NULL,
            body TEXT NOT NULL,
            checksum INTEGER NOT NULL,
            UNIQUE (folder, name)
        )""",
    ),
)


class UnusableError(Exception):
    """The file's content cannot be used. The message says why, and what to do."""


@contextlib.contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    # Immediate, because a deferred transaction that later needs the write lock fails without waiting for it.
    db.execute("BEGIN IMMEDIATE")
    try:
        yield
        db.execute("COMMIT")
    finally:
        if db.in_transaction:
            db.execute("ROLLBACK")


def version(db: sqlite3.Connection) -> int:
    """The file's format version. Reads only, so that a file which is not ours to write stays as it is."""
    owner, found, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if owner != APPLICATION_ID and (owner or found or tables):
        raise UnusableError("is another program's database. Point FLYTE_AGENTS_HOME at another folder.")
    if found > len(MIGRATIONS):
        raise UnusableError(
            f"has format version {found}, newer than the {len(MIGRATIONS)} that this release reads. "
            "Upgrade flyteplugins-agents-core from where you installed it."
        )
    return int(found)


def migrate(db: sqlite3.Connection) -> None:
    with transaction(db):
        for statements in MIGRATIONS[version(db) :]:
            for statement in statements:
                db.execute(statement)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
