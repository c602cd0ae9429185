"""A replay in which nothing may happen live."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

from .._errors import DriftError
from .._events import Listener
from .._text import printable
from .options import RunOptions


@dataclass
class Replay:
    """One is `active` for the whole process: a thread that missed a context variable would run tools for real."""

    active: ClassVar["Replay | None"] = None

    run_id: str
    turns: set[str] = field(default_factory=set)
    opened: bool = False
    errors: list[BaseException] = field(default_factory=list)

    @property
    def listeners(self) -> tuple[Listener, ...]:
        return (lambda event: self.turns.add(event.path) if event.type == "turn_end" and not event.depth else None,)

    def options(self, given: RunOptions, *, outermost: bool) -> RunOptions:
        self.opened = True
        return replace(given, durable=True, on_drift="raise", run_id=self.run_id if outermost else given.run_id)


def refuse_live(run_id: str, step: str) -> None:
    if Replay.active:
        Replay.active.errors.append(
            error := DriftError(printable(f"Run {run_id!r} goes beyond its record, to {step}."))
        )
        raise error
