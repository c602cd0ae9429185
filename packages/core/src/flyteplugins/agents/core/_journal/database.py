"""The SQLite file behind the local journal: one connection per process, on a thread of its own."""

import asyncio
import contextlib
import itertools
import os
import sqlite3
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

from .._errors import JournalError
from .._process import PerProcess
from . import schema, sqlite_file
from .claims import Claims

T = TypeVar("T")
Query: TypeAlias = Callable[[sqlite3.Connection], T]

FILE_NAME = "journal.db"
_IDLE_SECONDS = 5


class _Job(Generic[T]):
    """Work for the database's thread, and the future of its result. Cancelling the future does not stop the work."""

    def __init__(self, work: Callable[..., T], *, writes: bool = False, synced: bool = False) -> None:
        self.work, self.writes, self.synced = work, writes, synced
        self.done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.result: Any = None
        self.error: Exception | None = None


class Database:
    """Runs jobs in the order given, off the event loop. It is connected only while somebody is `using` it.

    Get one from `database`, and do not keep it: a forked child cannot use its parent's.
    """

    def __init__(self, home: Path) -> None:
        self.path = home / FILE_NAME
        self._pid = os.getpid()
        self._jobs: SimpleQueue[_Job[Any]] = SimpleQueue()
        self._undone: set[_Job[Any]] = set()
        self._users = 0
        self._connection: sqlite3.Connection | None = None
        self._claims: Claims | None = None
        self._syncs = True
        self._serving = threading.Lock()
        self._working = threading.Lock()

    @property
    def claims(self) -> Claims:
        """Use this only from within a job."""
        self._claims = self._claims or Claims(self.path.with_name("claims.lock"))
        return self._claims

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[None]:
        self._submit(_Job(lambda: self._count_user(1)))
        try:
            yield
        finally:
            await self._submit(_Job(lambda: self._count_user(-1)))

    async def call(self, work: Callable[[], T]) -> T:
        """Do work that needs no connection, in its turn among the queries."""
        return await self._submit(_Job(work))

    async def run(self, query: Query[T]) -> T:
        """Run a query outside any transaction."""
        return await self._submit(_Job(lambda: query(self._connect())))

    async def peek(self, query: Query[T], otherwise: T) -> T:
        """Run a query that only reads, or return `otherwise` if there is no file yet. This never creates the file."""
        return await self._submit(_Job(lambda: self._run_as_user(query))) if self.exists() else otherwise

    def exists(self) -> bool:
        try:
            return bool(self.path.stat())
        except FileNotFoundError:
            return False
        except OSError as error:
            raise sqlite_file.explained(self.path, error) from error

    def write(self, query: Query[T], *, synced: bool = True) -> asyncio.Future[T]:
        """Queue a query for a transaction. Its result comes once that is synced; queries that wait together share it.

        A write that is not `synced` survives the process's death, and a power cut once any later one is synced.
        """
        return self._submit(_Job(query, writes=True, synced=synced))

    def write_at_once(self, query: Query[None]) -> bool:
        """Do a small write, not synced, on the caller's thread. Return `False` if it would have to wait, or fails.

        Handing such a write to the database's thread takes longer than the write itself.
        """
        if self._undone or os.getpid() != self._pid or not self._working.acquire(blocking=False):
            return False
        try:
            if self._connection is None:
                return False
            with sqlite_file.without_waiting(self._connection), self._transaction(synced=False) as db:
                query(db)
        except sqlite3.Error:
            return False
        finally:
            self._working.release()
        return True

    def _submit(self, job: _Job[T]) -> asyncio.Future[T]:
        if os.getpid() != self._pid:
            raise JournalError(f"A forked process cannot go on with its parent's work on the journal {self.path}.")
        self._undone.add(job)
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
            by_loop: dict[asyncio.AbstractEventLoop, list[_Job[Any]]] = {}
            for job in jobs:
                by_loop.setdefault(job.done.get_loop(), []).append(job)
            for writes, group in itertools.groupby(jobs, lambda job: job.writes):
                batch = list(group)
                for together in [batch] if writes else ([job] for job in batch):
                    with self._working:
                        self._run_batch(together)
            self._undone.difference_update(jobs)
            for loop, its_jobs in by_loop.items():
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(_deliver, its_jobs)

    def _run_batch(self, batch: list[_Job[Any]]) -> None:
        try:
            if batch[0].writes:
                self._commit(batch)
            else:
                batch[0].result = batch[0].work()
        except Exception as error:  # noqa: BLE001 - raised again where the job was given
            if len(batch) == 1:
                batch[0].error = sqlite_file.explained(self.path, error)
            else:
                for job in batch:  # One run's bad write must not fail another's.
                    self._run_batch([job])

    def _commit(self, batch: list[_Job[Any]]) -> None:
        with self._transaction(synced=any(job.synced for job in batch)) as db:
            for job in batch:
                job.result = job.work(db)

    def _transaction(self, *, synced: bool) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        db = self._connect()
        if synced != self._syncs:
            db.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
            self._syncs = synced
        return schema.transaction(db)

    def _run_as_user(self, query: Query[T]) -> T:
        self._count_user(1)
        try:
            return query(self._connect())
        finally:
            self._count_user(-1)

    def _count_user(self, change: int) -> None:
        self._users += change
        if not self._users:
            if self._claims:
                self._claims.close()
                self._claims = None
            self._disconnect()

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            if any(other.path == self.path and other._connection for other in _inherited_databases()):
                raise JournalError(
                    f"The journal {self.path} cannot be used safely here, because this process was forked during a "
                    "run, and without Python's fork hooks. Turn off your server's preloading (lazy-apps in uWSGI), or "
                    "spawn its workers."
                )
            self._connection, self._syncs = sqlite_file.connect(self.path), True
        return self._connection

    def _disconnect(self) -> None:
        if connection := self._connection:
            connection.close()
            self._connection = None

    @contextlib.contextmanager
    def disconnected(self) -> Iterator[None]:
        """Hold back all jobs, with SQLite's file closed. The claims are kept, and the next job connects again."""
        with self._working:
            self._disconnect()
            yield


def _deliver(jobs: list[_Job[Any]]) -> None:
    for job in jobs:
        if not job.done.done():
            job.done.set_exception(job.error) if job.error else job.done.set_result(job.result)


class _Databases:
    """One process's databases, by folder."""

    def __init__(self) -> None:
        self.by_home: dict[Path, Database] = {}
        self._lock = threading.RLock()  # A signal handler may fork while this thread holds it.
        self._forking = contextlib.ExitStack()

    def get(self, home: Path) -> Database:
        with self._lock:
            if home not in self.by_home:
                self.by_home[home] = Database(home)
            return self.by_home[home]

    def before_fork(self) -> None:
        """Close every connection, because SQLite keeps a table of the file locks that its process holds.

        A child would inherit the table without the locks, and its parent would delete the WAL that it writes to.
        """
        self._lock.acquire()
        self._forking.callback(self._lock.release)
        for one in self.by_home.values():
            self._forking.enter_context(one.disconnected())

    def after_fork(self) -> None:
        self._forking.pop_all().close()


_databases = PerProcess(_Databases)
os.register_at_fork(before=lambda: _databases().before_fork(), after_in_parent=lambda: _databases().after_fork())


def database(home: Path) -> Database:
    """This process's one `Database` for a folder, whose path must be resolved."""
    return _databases().get(home)


def _inherited_databases() -> list[Database]:
    return [one for databases in _databases.of_ancestors() for one in databases.by_home.values()]
