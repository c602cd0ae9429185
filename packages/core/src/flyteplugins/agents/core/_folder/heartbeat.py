"""Tells the changes of a call that was running at a crash from those that somebody made afterwards.

While a call may write, a heartbeat in the store says so. A file that changed while the heartbeat lasted is the call's.
"""

import contextlib
import json
import threading
import time
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from .._errors import JournalError
from .._flyte.private import run_in_thread
from .._journal.protocol import Store
from .._text import logger
from . import git
from .history import Steps, decode_steps
from .scan import Snapshot, Stamp, stamp_of, tick_of
from .tree import HEAD, ancestors


@dataclass(frozen=True)
class Writing:
    """A time during which one step may have written to the folder with the given inode."""

    steps: Steps
    inode: int
    since: float
    until: float

    def changed(self, root: Path, found: Snapshot, paths: Collection[str]) -> set[str]:
        """Return those of `paths` that last changed within this time."""
        top = stamp_of(root.stat())
        is_copy = top[2] != self.inode  # A copy keeps only the modification times.
        stamps = filter(None, map(found.stamp, found.tree))
        if (is_copy or found.head) and all(stamp[3] / 1e9 >= self.since for stamp in stamps):
            return set()  # All its files are new, so this is another checkout.

        def is_within(stamp: Stamp | None) -> bool:
            times = stamp[3 : 4 if is_copy else 5] if stamp else ()
            return any(self.since - tick_of(moment) <= moment / 1e9 <= self.until for moment in times)

        # A file that has gone has no time, but its folder has. A later change beside it hides that time.
        later = {path.rpartition("/")[0] for path in paths if (stamp := found.stamp(path)) and not is_within(stamp)}

        def is_the_calls(path: str) -> bool:
            if path == HEAD:
                files = found.head.files if found.head else []
                return is_within(max((stamp_of(file.stat()) for file in files), key=lambda s: s[4], default=None))
            if path in found.tree:
                return is_within(found.stamp(path))
            folder = next((above for above in ancestors(path) if above in found.tree), "")
            stamp = found.stamp(folder) if folder else top
            return is_within(stamp) or (folder in later and not is_copy and not git.is_own_file(path))

        return set(filter(is_the_calls, paths))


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
        """Stop, now that the step's changes are captured. Unless it `goes_on`, its outcome is about to say so."""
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
