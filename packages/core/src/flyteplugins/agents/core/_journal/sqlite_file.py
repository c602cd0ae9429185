"""Opening the local journal's SQLite file, and saying why when it cannot be used."""

import contextlib
import errno
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from .._errors import JournalError, UnreadableRunError
from . import disk, schema

DAMAGED = "is damaged ({}). Restore it from a backup, or move it away to start with an empty journal."
_BUSY_SECONDS = 60
_WAL_INDEX_BYTES = 32_768
_CHECKPOINT_PAGES = 128  # The WAL is reused from this size on, and a file that does not grow is cheaper to sync.


def connect(path: Path) -> sqlite3.Connection:
    """Create or migrate the file as needed. The connection syncs each commit."""
    disk.make_folder(path.parent, 0o700)
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)  # SQLite gives its side files the mode of this one.
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        _prepare(db, path)
    except BaseException:
        db.close()
        raise
    return db


def explained(path: Path, error: Exception) -> Exception:
    """A `JournalError` that says what to do, if the file is at fault. Otherwise, the error itself."""
    if not isinstance(error, sqlite3.Error | OSError | schema.UnusableError):
        return error
    kind = UnreadableRunError if isinstance(error, schema.UnusableRunError) else JournalError
    explanation = kind(f"The journal {path} {_cause(path, error)}")
    explanation.__cause__ = error
    return explanation


@contextlib.contextmanager
def without_waiting(db: sqlite3.Connection, *, milliseconds: int = 0) -> Iterator[None]:
    """Within this, a write fails if another process writes for that long, and leaves any checkpoint to a later one."""
    try:
        db.execute(f"PRAGMA busy_timeout = {milliseconds}")
        db.execute("PRAGMA wal_autocheckpoint = 0")
        yield
    finally:
        db.execute(f"PRAGMA busy_timeout = {round(_BUSY_SECONDS * 1000)}")
        db.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES}")


def _prepare(db: sqlite3.Connection, path: Path) -> None:
    current = schema.version(db) == len(schema.MIGRATIONS)
    wal = path.with_name(f"{path.name}-wal")
    if wal.exists() and wal.stat().st_size:
        _sync_recovered_commits(wal)
    else:  # With a write-ahead log, a checkpoint may have stopped mid-page, and the next one completes it.
        _check_length(db, path)
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            # The switch to WAL ignores the busy timeout when two processes try it at once.
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA fullfsync = ON")  # On macOS, a plain fsync stops at the drive's cache.
    db.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES}")
    db.execute("PRAGMA foreign_keys = ON")
    if not current:
        schema.migrate(db)


def _sync_recovered_commits(wal: Path) -> None:
    """If a writer was killed inside a commit's sync, the next connection reads that commit though it is not durable."""
    with contextlib.suppress(FileNotFoundError), wal.open("rb") as file:  # Closing it is safe: SQLite never locks it.
        disk.sync(file.fileno())
    disk.sync_folder(wal.parent)


def _check_length(db: sqlite3.Connection, path: Path) -> None:
    """SQLite reads the lost end of a page as zeros, and takes a file of one byte for an empty one."""
    if path.stat().st_size % db.execute("PRAGMA page_size").fetchone()[0]:
        raise schema.UnusableError(DAMAGED.format("it ends in the middle of a page"))


def _is_full(folder: Path) -> bool:
    """SQLite calls it an I/O error when there is no room for the index of its write-ahead log."""
    try:
        return shutil.disk_usage(folder).free < _WAL_INDEX_BYTES
    except OSError:
        return False


def _cause(path: Path, error: Exception) -> str:
    if isinstance(error, schema.UnusableError):
        return str(error)
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    number = getattr(error, "errno", None)
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return DAMAGED.format(error)
    is_full = code == sqlite3.SQLITE_FULL or (code == sqlite3.SQLITE_IOERR and _is_full(path.parent))
    if is_full or number in (errno.ENOSPC, errno.EDQUOT):
        return f"is on a full disk ({error}). Free some space and run again: what was recorded is kept."
    if code == sqlite3.SQLITE_READONLY or number in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"is read-only ({error}). Make it and its folder writable, or set FLYTE_AGENTS_HOME to one that is."
    if code == sqlite3.SQLITE_IOERR:  # SQLite reports a quota and a file size limit as it does a failing disk.
        return f"cannot be read or written ({error}). Check its disk, your quota and the file size limit (ulimit -f)."
    if code == sqlite3.SQLITE_BUSY:
        return f"stayed locked for {_BUSY_SECONDS} s. Close the program that holds it, and run again."
    return f"cannot be used ({error}). Check its disk and permissions, or set FLYTE_AGENTS_HOME to another folder."
