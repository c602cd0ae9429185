"""Writing one run's log on an object store.

A writer takes a run over by creating the next numbered object. That is the very number that an older writer needs for
its own next write, so the older one fails there.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from .._codec import Json
from .._errors import JournalError, RunConflictError, UnreadableRunError
from .._records.entries import FORMAT
from .._records.state import RunState
from .._text import logger
from .lease import Lease, is_alive
from .log import Append, Listing, Log, summary_of
from .object_folder import Batch, RunFolder, holding_claim, seal
from .object_index import Markers


@dataclass(frozen=True)
class ClusterTask:
    """A task's attempt on a cluster. A later attempt of the same task takes its runs over, dead or alive.

    A backend restarts a lost pod under the same `attempt`. Then the later one is the one that `started` later.
    """

    name: str
    attempt: int
    started: float = 0


class ObjectLog(Log):
    def __init__(self, folder: RunFolder, origin: str) -> None:
        super().__init__(RunState(id=folder.run_id, origin=origin))
        self._folder = folder
        self._markers = Markers(folder.bucket, folder.run_id, origin)
        self._lease = Lease(folder.bucket, folder.path)
        self._loop = asyncio.get_running_loop()
        self._number = 0
        self._holds_run = False
        self._is_listed = False
        self._marked: set[str] = set()
        self._queue: deque[tuple[Append, Future[None]]] = deque()
        self._flushing: asyncio.Task[None] | None = None
        self._broken: Exception | None = None

    async def take_over(self, task: ClusterTask | None) -> None:
        """Read the run and claim it. Nothing is written to a run that cannot be read."""
        folder, state = self._folder, self.state
        own = {"holder": task.name, "attempt": task.attempt, "started": task.started} if task else {}
        taken_for_dead = None
        while not self._holds_run:
            await folder.refresh()
            batches = await folder.batches()
            if batches and "deleted" in batches[-1].head:
                await folder.finish_deletion()
                continue
            try:
                entries = await folder.entries(batches)
            except UnreadableRunError:
                if await folder.has_lost_objects():
                    continue
                raise
            await self._check_free(batches, task, taken_for_dead)
            taken_for_dead = holding_claim(batches)
            self._number = folder.length + 1
            claim = seal({**self._lease.claim(), "run": state.id, "origin": state.origin, "format": FORMAT, **own})
            self._holds_run = await folder.create_after(batches[-1].head if batches else {}, claim)
        for entry in entries:
            state.add(entry)
        self._is_listed = bool(state.last_attempt and state.last_attempt.format > 1)
        self._marked = self._markers.changing(Listing.of(state)) if self._is_listed else set()

    async def _check_free(self, batches: Sequence[Batch], task: ClusterTask | None, taken_for_dead: Json) -> None:
        """`taken_for_dead` is the claim that held the run in our last try, which lost the race for the next object."""
        if task and any(b.head.get("holder") == task.name and b.head["attempt"] > task.attempt for b in batches):
            raise self._taken_over()
        claim = holding_claim(batches)
        if claim is None:
            return
        if task and claim.get("holder") == task.name:
            is_later = claim["attempt"] == task.attempt and claim.get("started", 0) > task.started
            # Two machines' clocks may differ, so a pod that only seems to be later must not keep its successor out.
            if is_later and await is_alive(self._folder.bucket, self._folder.path, claim, make_sure=True):
                raise self._taken_over()
            return
        # If that attempt has won the race, it is alive, although its heartbeats do not arrive.
        if claim == taken_for_dead or await is_alive(self._folder.bucket, self._folder.path, claim, make_sure=True):
            raise RunConflictError(
                f"Run {self.state.id!r} is already running, here or in another live process (store "
                f"{self._folder.bucket.url}). Wait for it or stop it; for a separate run, use another run_id=."
            )

    async def close(self) -> None:
        self.closed = True
        if not self.is_inherited:
            await asyncio.shield(self._loop.create_task(self._let_go()))

    async def _let_go(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                stack.push_async_callback(self._lease.release)
                await asyncio.wait([self._start_flushing()])
                if self._holds_run and not self._broken:  # The attempt has no entry that says that it has ended.
                    await self._folder.create(self._number + 1, seal(self._head(True, summary_of(self.state))))
        except JournalError:
            logger.debug("Could not let go of run %r. Its lease will run out.", self.state.id, exc_info=True)

    def _write(self, append: Append) -> Awaitable[None]:
        done: Future[None] = Future()
        self._queue.append((append, done))
        self._loop.call_soon_threadsafe(self._start_flushing)
        return asyncio.shield(asyncio.wrap_future(done))

    def _start_flushing(self) -> asyncio.Task[None]:
        if self._flushing is None or self._flushing.done():
            self._flushing = self._loop.create_task(self._flush())
        return self._flushing

    async def _flush(self) -> None:
        """Entries that wait together share one object."""
        while self._queue:
            appends, waiters = zip(*(self._queue.popleft() for _ in range(len(self._queue))), strict=True)
            try:
                if not self._broken:
                    await self._store(appends)
            except Exception as error:  # noqa: BLE001 - raised again in each `append`
                self._broken = error  # The object may exist all the same, so the next number is unknown.
            except asyncio.CancelledError:  # `asyncio.run` cancels every task as it ends.
                self._broken = JournalError(f"The event loop ended while run {self.state.id!r} was being recorded.")
            for waiter in waiters:
                waiter.set_exception(self._broken) if self._broken else waiter.set_result(None)

    async def _store(self, appends: Sequence[Append]) -> None:
        listing = next((append.listing for append in reversed(appends) if append.listing), None)
        wanted = self._markers.changing(listing) if listing else self._marked
        new = wanted - self._marked
        if listing and not self._is_listed:
            new |= self._markers.permanent(listing, outermost=await self._markers.is_outermost(listing))
        if new or any(append.entry.blob for append in appends):
            await asyncio.gather(self._markers.create(new), self._folder.store_blobs(a.entry.blob for a in appends))

        last = appends[-1].listing
        ended = bool(last and last.ended)
        batch = seal(self._head(ended, last and last.summary), (append.entry.body for append in appends))
        if not await self._folder.create(self._number + 1, batch):
            raise self._taken_over()
        self._number, self._holds_run, self._is_listed = self._number + 1, not ended, True

        stale, self._marked = self._marked - wanted, wanted
        with contextlib.suppress(JournalError):  # The entries are durable, and a marker too many does no harm.
            await asyncio.gather(*(self._folder.bucket.delete("", [path]) for path in stale))

    def _head(self, ended: bool, summary: Json) -> dict[str, Json]:
        return {"writer": self._lease.writer} | ({"ended": True, "summary": summary} if ended else {})

    def _taken_over(self) -> RunConflictError:
        return RunConflictError(f"Run {self.state.id!r} has been taken over by a newer attempt, so this one stops.")
