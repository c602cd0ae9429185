"""What the steps of one attempt share."""

from dataclasses import dataclass, field
from typing import Any

from .._events import AgentEvent, EventType, Listener, publish
from .._flyte.references import References
from .._journal.protocol import Entry
from .._usage import Tokens, Usage, counts
from .options import RunOptions
from .recorder import Recorder
from .scope import CallScope, Place


@dataclass(kw_only=True)
class Attempt:
    """`stopped_by` is a fault that ends the attempt whatever the SDK makes of it.

    The model may name the files that the run was `given`, and those that its tools have `returned`.
    """

    name: str
    options: RunOptions
    recorder: Recorder
    listeners: tuple[Listener, ...]
    depth: int
    streaming: bool
    outer: "Attempt | None"
    forked: bool
    given: References
    returned: References = field(default_factory=dict)
    paid: Tokens = field(default_factory=Tokens)
    stopped_by: BaseException | None = None
    drift_seen: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        # For the user's code between steps: a guardrail's own run, or a `durable_step` in a hook.
        self.between_steps = self.scope("")

    def scope(self, path: str, generation: int = 0) -> CallScope:
        identity = self.recorder.identity
        return CallScope(
            run_id=self.run_id,
            path=path,
            generation=generation,
            place=Place(("call", self.run_id, path), identity.pinned) if identity.stored else None,
            options=self.options,
            attempt=self,
            forked=self.forked,
            depth=self.depth,
            listeners=self.listeners,
            streaming=self.streaming,
        )

    @property
    def run_id(self) -> str:
        return self.recorder.identity.run_id

    @property
    def usage(self) -> Usage:
        total, paid = self.between_steps.totals()
        return Usage(**counts(self.recorder.history.tokens + total), paid=self.paid + paid)

    def emit(self, type: EventType, path: str = "", *, replayed: bool = False, **data: Any) -> None:
        event = AgentEvent(
            type=type,
            data=data,
            agent=self.name,
            run_id=self.run_id,
            path=path,
            attempt=self.recorder.history.attempts,
            replayed=replayed,
            depth=self.depth,
        )
        publish(event, self.listeners)

    async def drifted(self, path: str, changes: list[str]) -> None:
        data = {"changes": changes, "policy": self.options.on_drift}
        await self.recorder.write(Entry(kind="drift", path=path, data=data))
        self.emit("drift", path, changes=changes, policy=self.options.on_drift)

    def stop(self, fault: BaseException) -> None:
        self.stopped_by = self.stopped_by or fault

    def check(self) -> None:
        """Raise whatever has stopped this attempt."""
        if (holder := self.recorder.identity.holder) and holder.rival:
            self.stop(holder.rival)
        if self.stopped_by:
            raise self.stopped_by

    def check_all(self) -> None:
        """Raise whatever has stopped this attempt, or one around it."""
        self.check()
        if self.outer:
            self.outer.check_all()
