"""One attempt's hold on a run's log."""

import contextlib
import functools
import shlex
from collections.abc import AsyncIterator
from dataclasses import replace

from .._codec import Json, TooBigError, as_read
from .._errors import JournalError
from .._flyte.context import current_task
from .._journal.choice import current_store
from .._journal.memory import MemoryJournal
from .._journal.protocol import Entry, Journal, Log
from .._text import logger, printable
from .history import FORMAT, History
from .identity import Identity
from .scope import current_call


class Recorder:
    def __init__(self, identity: Identity, journal: Journal, log: Log, history: History) -> None:
        self.identity = identity
        self.journal = journal
        self.history = history
        self._log = log

    async def write(self, entry: Entry, *, finished: bool = False) -> Entry:
        """Make an entry durable, and return it as a later attempt would read it."""
        try:
            entry = replace(entry, value=as_read(entry.value))
        except TooBigError as error:
            what = printable(f"{entry.path or 'the input'} of run {self.identity.run_id!r}")
            raise JournalError(f"Cannot record {what}: it is {error}. Pass large data as a flyte.io.File.") from error
        await self._log.append(entry, finished=finished)
        self.history.add(entry)
        return entry

    async def begin(self, data: dict[str, Json], *, generation: int = 0, value: Json = None) -> None:
        """Record the start of this attempt. Steps below `generation` no longer count."""
        data = {"format": FORMAT, **data}
        if self.identity.occurrence:
            data["occurrence"] = self.identity.occurrence
        if task := current_task():
            data["task"] = [task.run_name, task.action_name]
        if call := current_call.get():
            data["parent"] = [call.run_id, call.path]
        await self.write(Entry(kind="attempt", generation=generation, data=data, value=value))

    async def fail(self, error: BaseException) -> None:
        """Record that this attempt failed. Only the type is kept, since a provider's message may quote a key."""
        try:
            await self.write(Entry(kind="end", data={"error": type(error).__name__}))
        except JournalError:
            logger.debug("Could not record the failure of run %s.", self.identity.run_id, exc_info=True)


@contextlib.asynccontextmanager
async def recording(identity: Identity) -> AsyncIterator[Recorder]:
    journal = current_store(shared=identity.pinned) if identity.stored else MemoryJournal()
    async with journal.open(identity.run_id, identity.origin) as log:
        yield Recorder(identity, journal, log, History(identity.run_id, journal.location, await log.read()))


@functools.cache
def warn_unstored() -> None:
    logger.warning(
        "Steps are not being stored, because this code runs outside a Flyte task and has no run_id=. "
        "Pass run_id= to make the run resumable, or durable=False to silence this."
    )


async def explain_start(recorder: Recorder, name: str) -> None:
    """Tell the user what a stored run's identity means for them, where they could be surprised."""
    run_id, place, task = recorder.identity.run_id, recorder.identity.place, current_task()
    if recorder.history.finished:
        logger.warning("Run %r of %r has already finished: replaying its recorded steps.", run_id, name)
    if place is None:
        return
    if task and task.unnamed and not current_call.get():
        _explain_resume(task.run_name)
    if recorder.history.attempts or name in place.warned:
        return
    left = [other for other in await recorder.journal.unfinished(recorder.identity.origin) if other not in place.opened]
    if left:
        place.warned.add(name)
        logger.warning(
            "Starting %r afresh, although an earlier attempt left its run %s unfinished. The input must differ "
            "between attempts (a timestamp in it?). Keep the input the same, or pin the run with run_id=.",
            name,
            left[0],
        )


@functools.lru_cache(maxsize=64)
def _explain_resume(run_name: str) -> None:
    logger.warning(
        "If this run is interrupted, resume it with the same task and inputs: flyte run --local --name %s ... "
        "(in Python: flyte.with_runcontext(name=...)).",
        printable(shlex.quote(run_name)),
    )
