"""One attempt of a run: what its steps share."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .._codec import TooBigError
from .._context.state import ContextState
from .._errors import JournalError
from .._events import AgentEvent, EventType, Listener, publish
from .._flyte.references import References
from .._folder.hold import Hold
from .._folder.recorder import Recorder
from .._journal import signals
from .._journal.choice import Stores
from .._journal.log import Log
from .._journal.protocol import Store
from .._records.entries import ApprovalDecided, ApprovalRequested, CallFinished, Cancelled, Drifted, Entry, Turn
from .._records.state import RunState
from .._text import printable
from .._usage import NO_TOKENS, Tokens, Usage, counts
from .edits import EditedFiles
from .failure import Failure, classify
from .identity import Identity
from .lingering import RunningCalls
from .meter import Meter
from .options import RunOptions
from .results import event_from
from .streams import StreamlessModels
from .supervisor import Activity
from .totals import CallTotals

E = TypeVar("E", bound=Entry)


@dataclass(kw_only=True)
class Attempt:
    """An open log, and all that lasts only as long as this attempt.

    Attributes:
        journal: The store that has the log, or `None` if the run is not stored.
        outer: The attempt of the run that started this one, if it is in this process.
        activity: Its place among all the work of the outermost run, whose id is `outermost_id`.
        meters: The budgets of this run and of those around it, outermost first.
        streamless_models: The outermost attempt keeps these for the others.
        is_sub_agent: The SDK started this run for its outer run, so both work for the same caller.
        generation: Steps of a lower generation are not replayed.
        given: The Flyte files that the run was given. The model may name these, and those that tools have `returned`.
        paid: What this attempt's own steps have cost.
        between_steps: The totals of the runs that hooks and guardrails start.
        fault: The first exception that must end the attempt, whatever the SDK makes of it.
        cancellation: The request that has ended the attempt, if `Runs.cancel` has.
        withdraws: As in `AttemptEnded`.
        posted: The ids of the run's questions that may be posted in the shared store.
        previous_error: The type of the exception that ended the attempt before this one.
        contexts: The run's `deps=` or `context=`. `context` follows what its calls change in those.
        unsafe_tools: The names of the tools on offer that are not retry-safe.
        tool_params: Digests of the `params` of the tools on offer, by name. Two agents may have a tool of one name.
        resources: What is closed with the log, which may be after the caller has had its cancellation.
        folder: The folder of this run, or of one around it.
        holds: The hold on that folder of each step that is executing. `outer_hold` is that of the step around the run.
        relocates: The adapter puts the folder's new path in each call, if the folder has moved.
    """

    name: str
    options: RunOptions
    identity: Identity
    log: Log
    stores: Stores
    journal: Store | None
    activity: Activity
    outermost_id: str
    resources: contextlib.AsyncExitStack
    meters: tuple[Meter, ...] = ()
    listeners: tuple[Listener, ...] = ()
    depth: int = 0
    streaming: bool = False
    streamless_models: StreamlessModels = field(default_factory=StreamlessModels)
    outer: "Attempt | None" = None
    is_sub_agent: bool = False
    forked: bool = False
    generation: int = 0
    given: References = field(default_factory=dict)
    returned: References = field(default_factory=dict)
    paid: Tokens = NO_TOKENS
    between_steps: CallTotals = field(default_factory=CallTotals)
    running: RunningCalls = field(default_factory=RunningCalls)
    fault: BaseException | None = None
    cancellation: Cancelled | None = None
    withdraws: bool = False
    posted: set[str] = field(default_factory=set)
    previous_error: str | None = None
    contexts: tuple[object, ...] = ()
    context: ContextState = field(default_factory=ContextState)
    unsafe_tools: set[str] = field(default_factory=set)
    tool_params: dict[str, set[str]] = field(default_factory=dict)
    folder: Recorder | None = None
    holds: dict[str, Hold] = field(default_factory=dict)
    outer_hold: Hold | None = None
    relocates: bool = False
    edits: EditedFiles = field(default_factory=EditedFiles)
    decisions_reported: set[str] = field(default_factory=set)
    drift_reported: set[tuple[str, str]] = field(default_factory=set)

    @property
    def run_id(self) -> str:
        return self.identity.run_id

    @property
    def state(self) -> RunState:
        return self.log.state

    @property
    def is_outermost(self) -> bool:
        return self.depth == 0

    @property
    def is_in_job(self) -> bool:
        return self.activity.supervisor.suspend_after is not None

    def with_outer(self) -> Iterator["Attempt"]:
        """This attempt, and then those around it in this process."""
        yield self
        if self.outer:
            yield from self.outer.with_outer()

    @property
    def usage(self) -> Usage:
        nested = self.between_steps
        return Usage(**counts(self.state.tokens + nested.tokens), paid=self.paid + nested.paid)

    @property
    def shared_url(self) -> str | None:
        """Where memory and answers are kept, if this run's log is stored somewhere else."""
        return self.stores.shared.url if self.journal and self.journal is not self.stores.shared else None

    async def write(self, entry: E) -> E:
        """Make an entry durable, and return it as a later attempt will read it."""
        try:
            return await self.log.append(entry)
        except TooBigError as error:
            what = printable(f"{entry.path or 'the input'} of run {self.run_id!r}")
            raise JournalError(f"Cannot record {what}: it is {error}. Pass large data as a flyte.io.File.") from error
        except Exception as error:
            self.stop(error)
            raise

    def emit(self, type: EventType, path: str = "", *, replayed: bool = False, **data: Any) -> None:
        if not self.listeners:
            return
        event = AgentEvent(
            type=type,
            data=data,
            agent=self.name,
            run_id=self.run_id,
            path=str(path),
            attempt=self.state.attempts,
            replayed=replayed,
            depth=self.depth,
        )
        publish(event, self.listeners)

    def report(
        self,
        entry: Turn | CallFinished | ApprovalRequested | ApprovalDecided | Drifted,
        *,
        replayed: bool = False,
        model: str = "",
    ) -> None:
        """Emit the event for an entry."""
        if self.listeners:
            type, path, data = event_from(entry, model)
            self.emit(type, path, replayed=replayed, **data)

    def notice(self, error: BaseException) -> Failure:
        """Classify an exception that is leaving a step, and stop the attempt if it must."""
        if (failure := classify(error)).ends_attempt:
            self.stop(failure.error)
        return failure

    def stop(self, fault: BaseException) -> None:
        self.fault = self.fault or fault
        signals.ring(self.activity.supervisor)  # Its waits end too.

    def check(self) -> None:
        """Raise whatever has stopped this attempt."""
        if not self.fault and (claim := self.identity.claim) and claim.conflict:
            self.stop(claim.conflict)
        if self.fault:
            raise self.fault

    def check_with_outer(self) -> None:
        """Raise whatever has stopped this attempt, or one around it."""
        for attempt in self.with_outer():
            attempt.check()
        if self.activity.supervisor.is_stopped:
            raise asyncio.CancelledError
