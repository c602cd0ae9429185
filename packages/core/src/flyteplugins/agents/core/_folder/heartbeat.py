"""While a call may write, a heartbeat in the store says so. After a crash, `blame` goes by its last beat."""

import contextlib
import json
import threading
import time
from dataclasses import asdict, dataclass, replace

from .._errors import JournalError
from .._flyte.private import run_in_thread
from .._journal.protocol import Store
from .._text import logger
from .history import Steps, decode_steps


@dataclass(frozen=True)
class Writing:
    """A time during which one step may have written to a folder. `inode` is that folder's `identity_of`."""

    steps: Steps
    inode: int
    since: float
    until: float


async def last_writing(store: Store, run_id: str) -> Writing | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):  # It is not synced, so a power cut can garble it.
        fields = json.loads(await store.chunks.last_beat(run_id) or b"")
        return Writing(**fields | {"steps": decode_steps(fields["steps"])})
    return None


class Heartbeat:
    """Beats on a thread, because a tool may block the event loop."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store = store
        self._run_id = run_id
        # A beat also vouches for the time until the next one, which may come late.
        self._period, self._slack = (1.0, 3.0) if "://" in (store.url or "") else (0.1, 1.0)
        self._writing: Writing | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    async def begin(self, steps: Steps, inode: int) -> None:
        self._writing = Writing(steps, inode, time.time(), 0)
        await run_in_thread(lambda: self._beat(self._slack))
        if self._thread is None:
            self._thread = threading.Thread(target=self._keep_beating, name="flyte-agents-folder", daemon=True)
            self._thread.start()

    async def end(self, *, goes_on: bool) -> None:
        """Stop beating, now that the step's changes are captured.

        If the step `goes_on`, a last beat records the time. Otherwise the record of its outcome is about to do that.
        """
        if goes_on:
            await run_in_thread(lambda: self._beat(0))
        self._writing = None

    async def close(self) -> None:
        """If a step was interrupted, record exactly when its attempt ended."""
        self._closed.set()
        if self._writing:
            await run_in_thread(lambda: self._try_to_beat(0))

    def _keep_beating(self) -> None:
        while not self._closed.wait(self._period):
            self._try_to_beat(self._slack)

    def _try_to_beat(self, slack: float) -> None:
        try:
            self._beat(slack)
        except JournalError:
            logger.debug("The heartbeat of run %r could not be written.", self._run_id, exc_info=True)

    def _beat(self, slack: float) -> None:
        with self._lock:
            if writing := self._writing:
                fields = asdict(replace(writing, until=time.time() + slack))
                self._store.chunks.beat(self._run_id, json.dumps(fields).encode())
                if not slack:
                    self._writing = None
