"""Know whether a session has lost its items, so that a replay writes them again although it has changed.

A session that lacks a run's items may have lost them in a restart, or may have been compacted or edited since.
"""

import contextlib
import weakref
from dataclasses import dataclass, field

from agents import Session, SQLiteSession


@dataclass
class Refill:
    """What this process knows of a session.

    Attributes:
        is_needed: Whether the session is in memory, or a replay has found it to be back at an earlier state.
        written: Since then, the run and the number of each note whose items the session has been given.
    """

    is_needed: bool
    written: set[tuple[str, int]] = field(default_factory=set)


_by_id: dict[int, Refill] = {}  # A session need not be hashable.


def refill_of(session: Session) -> Refill:
    while (inner := getattr(session, "__dict__", {}).get("underlying_session")) is not None:
        session = inner
    if known := _by_id.get(id(session)):
        return known
    refill = Refill(isinstance(session, SQLiteSession) and str(session.db_path) == ":memory:")
    with contextlib.suppress(TypeError):  # It has slots, and so cannot be watched.
        weakref.finalize(session, _by_id.pop, id(session))
        _by_id[id(session)] = refill
    return refill
