"""A run's rows in the local journal."""

import hashlib
import shlex
import sqlite3
import zlib
from collections.abc import Iterable

from .._codec import Json
from .._records import encoding
from .._records.blobs import CHUNK_SIZE, BlobReader
from .._records.entries import Entry
from .schema import UnusableRunError


def run_key(run_id: str) -> int:
    """Derived from the id, so that a run can be found in two ways, and one damaged index cannot hide it."""
    return int.from_bytes(hashlib.sha256(run_id.encode(errors="backslashreplace")).digest()[:8], signed=True)


def checksum(key: int, position: int, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(b"%d/%d" % (key, position)))


def insert_entry(db: sqlite3.Connection, key: int, run_id: str, origin: str, entry: encoding.Encoded, at: int) -> int:
    """Add an entry to the end of a run, and return its position. That is `at`, unless an earlier write has failed."""
    position = at
    if not db.execute("UPDATE runs SET length = ? WHERE key = ? AND length = ?", (at, key, at - 1)).rowcount:
        ((position,),) = db.execute(
            "INSERT INTO runs VALUES (?, ?, ?, 1, 0) ON CONFLICT (key) DO UPDATE SET length = length + 1 "
            "RETURNING length",
            (key, run_id, origin),
        ).fetchall()
    _insert_row(db, key, position, entry)
    return int(position)


def _insert_row(db: sqlite3.Connection, key: int, position: int, entry: encoding.Encoded) -> None:
    if blob := entry.blob:
        db.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?)", (blob.digest, blob.content))
    row = key, position, entry.body, checksum(key, position, entry.body.encode()), blob and blob.digest
    db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", row)


def replace_entry(db: sqlite3.Connection, key: int, position: int, entry: encoding.Encoded) -> None:
    old = db.execute("DELETE FROM entries WHERE run = ? AND position = ? RETURNING blob", (key, position)).fetchall()
    _insert_row(db, key, position, entry)
    delete_unused_blobs(db, old)


def delete_unused_blobs(db: sqlite3.Connection, digests: Iterable[tuple[str | None]]) -> None:
    query = "DELETE FROM blobs WHERE digest = ? AND NOT EXISTS (SELECT 1 FROM entries WHERE blob = digest)"
    db.executemany(query, set(digests) - {(None,)})


def read_entries(db: sqlite3.Connection, run_id: str, *, after: int = 0, results: bool = True) -> list[Entry]:
    """SQLite notices a broken page, but not a changed byte in a row or an index. So all that is read is checked."""
    key = run_key(run_id)
    # One statement, so that a writer in another process cannot come between its parts.
    rows = db.execute(
        "SELECT (SELECT length FROM runs WHERE key = :key), (SELECT key FROM runs WHERE id = :id), "
        "CAST(body AS BLOB), checksum "
        "FROM (SELECT 1) LEFT JOIN entries ON run = :key AND position > :after ORDER BY position",
        {"key": key, "id": run_id, "after": after},
    ).fetchall()
    length, listed_key, body, _ = rows[0]
    if body is None and (length or 0) <= after and listed_key == (None if length is None else key):
        return []
    entries: list[Entry] = []
    try:
        for position, (_, _, body, stored_checksum) in enumerate(rows, after + 1):
            if body is None or checksum(key, position, body) != stored_checksum:
                raise ValueError("it is missing or altered")
            record, digest = encoding.parse(body, results=results)
            entries.append(encoding.from_record(record | {"value": _blob(db, digest)} if digest else record))
        if (length, listed_key) != (after + len(entries), key):
            raise ValueError("it is missing, or the list of runs is altered")
    except encoding.NewerFormatError as error:
        raise UnusableRunError(f"cannot open run {run_id!r}, which {error}") from error
    except ValueError as error:
        raise UnusableRunError(
            f"is damaged (entry {after + len(entries) + 1} of run {run_id!r}: {error}). Other runs may be intact. "
            "Restore it from a backup, or delete this run, which then repeats its steps: "
            f"flyte agents prune --unfinished {shlex.quote(run_id)}"
        ) from error
    return entries


def _blob(db: sqlite3.Connection, digest: str) -> Json:
    reader = BlobReader(digest)
    for (row,) in db.execute("SELECT rowid FROM blobs WHERE digest = ?", (digest,)).fetchall():
        with db.blobopen("blobs", "content", row, readonly=True) as stored:
            while chunk := stored.read(CHUNK_SIZE):
                reader.feed(chunk)
    return reader.value()
