"""A run's log, as its one writer holds it."""

import os
import threading
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import TypeVar

from .._codec import Json
from .._errors import JournalError
from .._records.encoding import Encoded, encode
from .._records.entries import FORMAT, AttemptStarted, CallStarted, Entry
from .._records.state import RunState
from .._records.summary import restore, summarise

E = TypeVar("E", bound=Entry)


@dataclass(frozen=True)
class Listing:
    """What a store's index holds about a run.

    Attributes:
        finished: The run is finished or cancelled.
        ended: Its latest attempt has ended.
        summary: Valid until the run's next entry.
    """

    started: float
    parent: str | None
    finished: bool = False
    asking: bool = False
    ended: bool = False
    summary: Json = None
    labels: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, state: RunState) -> "Listing":
        return cls(
            started=state.started,
            parent=state.parent[0] if state.parent else None,
            finished=state.has_ended,
            asking=bool(state.questions),
            ended=state.ending is not None,
            summary=summary_of(state),
            labels=dict(state.labels),
        )


def summary_of(state: RunState) -> Json:
    """A run's summary, if it can have one, with the format that its latest attempt wrote."""
    summary, last = summarise(state), state.last_attempt
    return summary and summary | {"format": last.format if last else FORMAT}


def state_from(summary: Json) -> RunState | None:
    """The inverse of `summary_of`. A newer release's summary gives `None`, so that the log is read and refused."""
    return restore(summary) if summary and summary.get("format", FORMAT) <= FORMAT else None


@dataclass(frozen=True)
class Append:
    """An entry on its way to a store.

    Attributes:
        position: Counts from 1.
        listing: The run's new listing, if it has changed.
        urgent: Whether the entry must survive a power cut before the run goes on.
    """

    entry: Encoded
    position: int
    listing: Listing | None
    urgent: bool


class Log:
    """Keeps `state` up to date with the entries. Each store overrides `_write`; this class alone stores nothing."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.closed = False
        self._pid = os.getpid()
        self._listed: tuple[bool, bool] | None = None
        self._lock = threading.Lock()  # A tool may write from an event loop of its own.

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked from the run's writer."""
        return os.getpid() != self._pid

    async def append(self, entry: E) -> E:
        """Make an entry durable, and return it as a later attempt will read it.

        Cancelling the wait does not stop the write. Raises `TooBigError` if the entry is past a limit on records.
        """
        if self.closed:
            raise JournalError(f"This attempt of run {self.state.id!r} has ended, so it can record nothing more.")
        if self.is_inherited:
            raise JournalError(f"Run {self.state.id!r} belongs to this forked process's parent. Start a new run here.")
        encoded, entry = encode(entry)
        # If a power cut loses a call's start, the call runs again, as it would with the start recorded.
        urgent = not isinstance(entry, CallStarted)
        with self._lock:
            self.state.add(entry)
            written = self._write(Append(encoded, self.state.length, self._new_listing(entry), urgent))
        if written is not None:
            await written
        return entry

    def _new_listing(self, entry: Entry) -> Listing | None:
        listed = self.state.finished, bool(self.state.questions)
        if listed == self._listed and self.state.ending is None and not isinstance(entry, AttemptStarted):
            return None
        self._listed = listed
        return Listing.of(self.state)

    def _write(self, append: Append) -> Awaitable[None] | None:
        """Queue an entry at once, behind the earlier ones. The result says when it is durable."""
        return None
