"""The SQLite file behind the local journal: one connection per process, on a thread of its own."""

import asyncio
import contextlib
import errno
import itertools
import os
import sqlite3
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

from .._errors import JournalError, UnreadableRunError
from . import schema
from .claims import Claims

T = TypeVar("T")
Query: TypeAlias = Callable[[sqlite3.Connection], T]

FILE_NAME = "journal.db"
DAMAGED = "is damaged ({}). Restore it from a backup, or move it away to start with an empty journal."
_BUSY_SECONDS = 60
_IDLE_SECONDS = 5


class _Job(Generic[T]):
    """Work for the database's thread, and the future of its result. Cancelling the future does not stop the work."""

    def __init__(self, work: Callable[..., T], *, writes: bool = False, synced: bool = False) -> None:
        self.work, self.writes, self.synced = work, writes, synced
        self.done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.result: Any = None
        self.error: Exception | None = None


class Database:
    """Runs jobs in the order given, off the event loop. It is connected only while somebody is `using` it."""

    def __init__(self, home: Path) -> None:
        self.path = home / FILE_NAME
        self._jobs: SimpleQueue[_Job[Any]] = SimpleQueue()
        self._users = 0
        self._open: tuple[sqlite3.Connection, Claims] | None = None
        self._syncs = True
        self._serving = threading.Lock()

    @property
    def claims(self) -> Claims:
        """Use this only from within a query."""
        return self._connect()[1]

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[None]:
        self._submit(_Job(lambda: self._count_user(1)))
        try:
            yield
        finally:
            await self._submit(_Job(lambda: self._count_user(-1)))

    async def run(self, query: Query[T]) -> T:
        """Run a query outside any transaction."""
        return await self._submit(_Job(lambda: query(self._connect()[0])))

    async def peek(self, query: Query[T], otherwise: T) -> T:
        """Run a query that only reads, or return `otherwise` if there is no file yet. This never creates the file."""
        return await self._submit(_Job(lambda: self._run_as_user(query))) if self.exists() else otherwise

    def exists(self) -> bool:
        with self._explaining(), contextlib.suppress(FileNotFoundError):
            return bool(self.path.stat())
        return False

    def write(self, query: Query[T], *, synced: bool = True) -> asyncio.Future[T]:
        """Queue a query for a transaction. Its result comes once that is synced; queries that wait together share it.

        A write that is not `synced` survives the process's death, and a power cut once any later one is synced.
        """
        return self._submit(_Job(query, writes=True, synced=synced))

    def _submit(self, job: _Job[T]) -> asyncio.Future[T]:
        self._jobs.put(job)
        if self._serving.acquire(blocking=False):
            threading.Thread(target=self._serve, name="flyte-agents-journal", daemon=True).start()
        return job.done

    def _serve(self) -> None:
        while True:
            try:
                jobs = [self._jobs.get(timeout=_IDLE_SECONDS)]
            except Empty:
                self._serving.release()
                if self._jobs.empty() or not self._serving.acquire(blocking=False):
                    return
                continue
            jobs += [self._jobs.get() for _ in range(self._jobs.qsize())]
            for writes, group in itertools.groupby(jobs, lambda job: job.writes):
                batch = list(group)
                for together in [batch] if writes else ([job] for job in batch):
                    self._run_batch(together)
            for loop in {job.done.get_loop() for job in jobs}:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(_deliver, [job for job in jobs if job.done.get_loop() is loop])

    def _run_batch(self, batch: list[_Job[Any]]) -> None:
        try:
            with self._explaining():
                if batch[0].writes:
                    self._commit(batch)
                else:
                    batch[0].result = batch[0].work()
        except Exception as error:  # noqa: BLE001 - raised again where the job was given
            if len(batch) == 1:
                batch[0].error = error
            else:
                for job in batch:  # One run's bad write must not fail another's.
                    self._run_batch([job])

    def _commit(self, batch: list[_Job[Any]]) -> None:
        db, synced = self._connect()[0], any(job.synced for job in batch)
        if synced != self._syncs:
            db.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
            self._syncs = synced
        with schema.transaction(db):
            for job in batch:
                job.result = job.work(db)

    def _run_as_user(self, query: Query[T]) -> T:
        self._count_user(1)
        try:
            return query(self._connect()[0])
        finally:
            self._count_user(-1)

    def _count_user(self, change: int) -> None:
        self._users += change
        if not self._users and self._open:
            (db, claims), self._open = self._open, None
            claims.close()
            db.close()

    def _connect(self) -> tuple[sqlite3.Connection, Claims]:
        if self._open is None:
            self._create_file()
            db = sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            try:
                _prepare(db, self.path)
                self._open = db, Claims(self.path.with_name("claims.lock"))
                self._syncs = True
            except BaseException:
                db.close()
                raise
        return self._open

    def _create_file(self) -> None:
        # SQLite gives its side files the mode of this one.
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, schema.UnusableError) as error:
            kind = UnreadableRunError if isinstance(error, schema.UnusableRunError) else JournalError
            raise kind(f"The journal {self.path} {_cause(error)}") from error


def _prepare(db: sqlite3.Connection, path: Path) -> None:
    current = schema.version(db) == len(schema.MIGRATIONS)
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
    db.execute("PRAGMA foreign_keys = ON")
    if not current:
        schema.migrate(db)


def _check_length(db: sqlite3.Connection, path: Path) -> None:
    """SQLite reads the lost end of a page as zeros, and takes a file of one byte for an empty one."""
    wal = path.with_name(f"{path.name}-wal")
    if wal.exists() and wal.stat().st_size:
        return  # A checkpoint may have stopped mid-page, and the next one completes it.
    if path.stat().st_size % db.execute("PRAGMA page_size").fetchone()[0]:
        raise schema.UnusableError(DAMAGED.format("it ends in the middle of a page"))


def _cause(error: Exception) -> str:
    if isinstance(error, schema.UnusableError):
        return str(error)
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    number = getattr(error, "errno", None)
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return DAMAGED.format(error)
    if code == sqlite3.SQLITE_FULL or number in (errno.ENOSPC, errno.EDQUOT):
        return f"is on a full disk ({error}). Free some space and run again: what was recorded is kept."
    if code == sqlite3.SQLITE_READONLY or number in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"is read-only ({error}). Make it and its folder writable, or set FLYTE_AGENTS_HOME to one that is."
    if code == sqlite3.SQLITE_IOERR:  # SQLite reports a quota and a file size limit as it does a failing disk.
        return f"cannot be read or written ({error}). Check its disk, your quota and the file size limit (ulimit -f)."
    if code == sqlite3.SQLITE_BUSY:
        return f"stayed locked for {_BUSY_SECONDS} s. Close the program that holds it, and run again."
    return f"cannot be used ({error}). Check its disk and permissions, or set FLYTE_AGENTS_HOME to another folder."


def _deliver(jobs: list[_Job[Any]]) -> None:
    for job in jobs:
        if not job.done.done():
            job.done.set_exception(job.error) if job.error else job.done.set_result(job.result)


_databases: dict[tuple[int, Path], Database] = {}
_lock = threading.Lock()


def database(home: Path) -> Database:
    """This process's one `Database` for a folder. A forked child gets its own."""
    key = os.getpid(), home.expanduser().resolve()
    with _lock:
        if key not in _databases:
            _databases[key] = Database(key[1])
        return _databases[key]
