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

from .._errors import JournalError
from . import schema
from .claims import Claims

T = TypeVar("T")
Job: TypeAlias = Callable[[sqlite3.Connection], T]

FILE_NAME = "journal.db"
DAMAGED = "is damaged ({}). Restore it from a backup, or move it away to start with an empty journal."
_BUSY_SECONDS = 60
_IDLE_SECONDS = 5


class _Order(Generic[T]):
    """A job, and the future of whoever waits for it. Cancelling that does not take the job back."""

    def __init__(self, job: Callable[..., T], *, writes: bool = False, synced: bool = False) -> None:
        self.job, self.writes, self.synced = job, writes, synced
        self.done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.result: Any = None
        self.error: Exception | None = None


class Database:
    """Runs jobs in the order given, off the event loop. It is connected only while somebody is `using` it."""

    def __init__(self, home: Path) -> None:
        self.path = home / FILE_NAME
        self._orders: SimpleQueue[_Order[Any]] = SimpleQueue()
        self._users = 0
        self._open: tuple[sqlite3.Connection, Claims] | None = None
        self._syncs = True
        self._serving = threading.Lock()

    @property
    def claims(self) -> Claims:
        """For jobs only."""
        return self._connect()[1]

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[None]:
        self._give(_Order(lambda: self._count_user(1)))
        try:
            yield
        finally:
            await self._give(_Order(lambda: self._count_user(-1)))

    async def run(self, job: Job[T]) -> T:
        """Run a job outside any transaction."""
        return await self._give(_Order(lambda: job(self._connect()[0])))

    async def peek(self, job: Job[T], otherwise: T) -> T:
        """Run a job that only reads, or give `otherwise` if there is no file yet. Asking creates none."""
        with self._explaining():
            try:
                self.path.stat()
            except FileNotFoundError:
                return otherwise
        async with self.using():
            return await self.run(job)

    async def write(self, job: Job[T], *, synced: bool = True) -> T:
        """Run a job in a transaction, and return once that is synced. Jobs that wait together share one sync.

        A write that is not `synced` survives the process's death, and a power cut once any later one is synced.
        """
        return await self._give(_Order(job, writes=True, synced=synced))

    def _give(self, order: _Order[T]) -> asyncio.Future[T]:
        self._orders.put(order)
        if self._serving.acquire(blocking=False):
            threading.Thread(target=self._serve, name="flyte-agents-journal", daemon=True).start()
        return order.done

    def _serve(self) -> None:
        while True:
            try:
                orders = [self._orders.get(timeout=_IDLE_SECONDS)]
            except Empty:
                self._serving.release()
                if self._orders.empty() or not self._serving.acquire(blocking=False):
                    return
                continue
            orders += [self._orders.get() for _ in range(self._orders.qsize())]
            for writes, group in itertools.groupby(orders, lambda order: order.writes):
                batch = list(group)
                for together in [batch] if writes else ([order] for order in batch):
                    self._do(together)
            for loop in {order.done.get_loop() for order in orders}:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(_settle, [order for order in orders if order.done.get_loop() is loop])

    def _do(self, batch: list[_Order[Any]]) -> None:
        try:
            with self._explaining():
                if batch[0].writes:
                    self._commit(batch)
                else:
                    batch[0].result = batch[0].job()
        except Exception as error:  # noqa: BLE001 - raised again where the job was given
            if len(batch) == 1:
                batch[0].error = error
            else:
                for order in batch:  # One run's bad write must not fail another's.
                    self._do([order])

    def _commit(self, batch: list[_Order[Any]]) -> None:
        db, synced = self._connect()[0], any(order.synced for order in batch)
        if synced != self._syncs:
            db.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
            self._syncs = synced
        with schema.transaction(db):
            for order in batch:
                order.result = order.job(db)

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
            raise JournalError(f"The journal {self.path} {_cause(error)}") from error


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


def _settle(orders: list[_Order[Any]]) -> None:
    for order in orders:
        if not order.done.done():
            order.done.set_exception(order.error) if order.error else order.done.set_result(order.result)


_databases: dict[tuple[int, Path], Database] = {}
_lock = threading.Lock()


def database(home: Path) -> Database:
    """This process's one `Database` for a folder. A forked child gets its own."""
    key = os.getpid(), home.expanduser().resolve()
    with _lock:
        if key not in _databases:
            _databases[key] = Database(key[1])
        return _databases[key]
