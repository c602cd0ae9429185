"""The SQLite file's tables. A released migration never changes: add another."""

import contextlib
import sqlite3

from .._records.encoding import NewerFormatError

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
    # The index is a table of its own, so that a process of the earlier release can finish the runs that it is in.
    # A row with no `started` is yet to be filled from its run's entries, which the next reader does.
    (
        """CREATE TABLE listings (
            run INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
            started REAL,
            parent TEXT,
            outermost INTEGER,
            unfinished INTEGER,
            asking INTEGER,
            summary TEXT,
            checksum INTEGER
        )""",
        "CREATE INDEX runs_by_origin ON runs (origin)",
        "CREATE INDEX listed_all ON listings (started)",
        "CREATE INDEX listed_outermost ON listings (started) WHERE outermost",
        "CREATE INDEX listed_unfinished ON listings (started) WHERE unfinished",
        "CREATE INDEX listed_asking ON listings (started) WHERE asking",
        "CREATE INDEX listed_unsummarised ON listings (started) WHERE summary IS NULL AND NOT unfinished",
        "CREATE INDEX listed_children ON listings (parent, started) WHERE parent IS NOT NULL",
        # A label is stored as a hash of its key and value.
        """CREATE TABLE labels (
            run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
            label INTEGER NOT NULL,
            started REAL NOT NULL,
            PRIMARY KEY (run, label)
        ) WITHOUT ROWID""",
        "CREATE INDEX labelled ON labels (label, started, run)",
        "CREATE TRIGGER list_run AFTER INSERT ON runs BEGIN INSERT OR IGNORE INTO listings (run) VALUES (new.key); END",
        "INSERT INTO listings (run) SELECT key FROM runs",
        "CREATE TABLE chunks (digest TEXT PRIMARY KEY, content BLOB NOT NULL)",
    ),
)


class UnusableError(Exception):
    """The file's content cannot be used. The message says why, and what to do."""


class UnusableRunError(UnusableError):
    """As `UnusableError`, for the rows of one run, or for a record that it needs."""


def transaction(db: sqlite3.Connection) -> contextlib.AbstractContextManager[sqlite3.Connection]:
    """Begin a transaction. Leaving the result commits it, or rolls it back if anything fails, the commit included."""
    # Immediate, because a deferred transaction that later needs the write lock fails without waiting for it.
    db.execute("BEGIN IMMEDIATE")
    return db


def version(db: sqlite3.Connection) -> int:
    """The file's format version. Reads only, so that a file which is not ours to write stays as it is."""
    owner, found, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if owner != APPLICATION_ID and (owner or found or tables):
        raise UnusableError("is another program's database. Point FLYTE_AGENTS_HOME at another folder.")
    if found > len(MIGRATIONS):
        raise UnusableError(str(NewerFormatError(found, len(MIGRATIONS))))
    return int(found)


def migrate(db: sqlite3.Connection) -> None:
    with transaction(db):
        for statements in MIGRATIONS[version(db) :]:
            for statement in statements:
                db.execute(statement)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
