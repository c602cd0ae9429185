"""Stores the text of a job's unfinished turns, so that `Runs.watch` can show it from any process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from .._errors import JournalError
from .._events import AgentEvent
from .._journal import signals
from .._journal.protocol import Store
from .._journal.watchers import TextPiece, text_folder
from .._run.attempt import Attempt
from .._text import logger

_BATCH_SECONDS = 0.15


@contextlib.asynccontextmanager
async def storing_text(attempt: Attempt) -> AsyncIterator[None]:
    """Have the job's turns stream within the block. On a remote store, so many small writes would cost too much."""
    store = attempt.journal
    if store is None or signals.is_remote(store):
        yield
        return
    writer = _Writer(store, attempt.run_id, attempt.state.attempts + 1)
    if attempt.state.attempts:  # An earlier attempt may have died in a turn.
        await writer.remove(None)
    attempt.streaming, attempt.listeners = True, (*attempt.listeners, writer.listen)
    try:
        yield
    finally:
        await writer.close()


class _Turn:
    def __init__(self, start: AgentEvent) -> None:
        self.start = start
        self.unstored: list[str] = []
        self.ended = asyncio.Event()
        self.is_storing = False

    async def ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.ended.wait(), seconds)
        return self.ended.is_set()


class _Writer:
    """Everything but `listen` runs on the worker's event loop."""

    def __init__(self, store: Store, job_id: str, attempt: int) -> None:
        self._store = store
        self._folder = text_folder(job_id)
        self._attempt = attempt
        self._loop = asyncio.get_running_loop()
        self._turns: dict[tuple[str, str], _Turn] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_log: dict[str, bool] = {}
        self._count = 0
        self._is_closed = False

    def listen(self, event: AgentEvent) -> None:
        if event.type in ("turn_start", "text_delta", "turn_end") and not (event.replayed or self._is_closed):
            self._loop.call_soon_threadsafe(self._handle, event)

    async def close(self) -> None:
        self._is_closed = True
        for turn in self._turns.values():
            turn.ended.set()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def remove(self, names: list[str] | None) -> None:
        """Remove these pieces, or all of the job's."""
        records = self._store.records
        try:
            await records.delete(self._folder, await records.names(self._folder) if names is None else names)
        except JournalError as error:
            logger.warning("Could not remove a job's live text. It goes when the job is deleted. %s", error)

    def _handle(self, event: AgentEvent) -> None:
        key = event.run_id, event.path
        if event.type != "text_delta":
            if over := self._turns.pop(key, None):
                over.ended.set()
            if event.type == "turn_start":
                self._turns[key] = _Turn(event)
        elif (turn := self._turns.get(key)) and not self._is_closed:
            turn.unstored.append(event.data["text"])
            if not turn.is_storing:
                turn.is_storing, self._count = True, self._count + 1
                task = self._loop.create_task(self._keep_storing(turn, f"{self._attempt:09}-{self._count:09}"))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _keep_storing(self, turn: _Turn, prefix: str) -> None:
        start, names, offset = turn.start, list[str](), 0
        try:
            while not await turn.ends_within(_BATCH_SECONDS) and await self._is_recorded(start.run_id):
                text, turn.unstored = "".join(turn.unstored), []
                if not text:
                    continue
                piece = TextPiece(
                    run_id=start.run_id,
                    attempt=start.attempt,
                    path=start.path,
                    model=start.data["model"],
                    offset=offset,
                    text=text,
                )
                names.append(f"{prefix}-{len(names):09}")
                await self._store.records.create(self._folder, names[-1], vars(piece))
                signals.ring(self._folder)
                offset += len(text)
        except JournalError as error:
            logger.warning("Could not store a job's live text. Watchers get it when the turn ends. %s", error)
        if names:
            await self.remove(names)

    async def _is_recorded(self, run_id: str) -> bool:
        """Nothing of a run with `durable=False` may be stored."""
        if run_id not in self._has_log:
            self._has_log[run_id] = await self._store.get(run_id, summary=True) is not None
        return self._has_log[run_id]
