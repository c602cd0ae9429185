"""What identifies a run: its caller, its namespace and its id. `occurrences` chooses the id for a call."""

import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from .._codec import digest
from .._errors import RunConflictError, drift_error
from .._records.entries import AttemptStarted
from .._records.state import RunState
from .._text import printable
from .fields import Fields, differences
from .order import FinishOrder
from .trail import Spot, Trail

FOR_ANOTHER_CALLER = 'Give each caller its own run_id= or name=. If this is the same work, pass on_drift="continue".'
USE_A_SECRET = "A value that may change between attempts, such as a token, must be a pydantic.SecretStr from the start."
OTHER_BRANCH_SECONDS = 3  # How long another branch of a job or a task may take to come back to its own run.


@dataclass(frozen=True, kw_only=True)
class Caller:
    """What tells one call apart from another in the same task or tool call.

    Attributes:
        input_digests: The digest of its input, followed by the one that format 1 took, if that differs.
        arguments: Its other arguments. They are not stored, so they only tell apart calls that overlap.
        context: The digests of its `deps=` or `context=`.
        tool_context: A digest of each value, to name the one that has changed the input's digest.
        hint: Prefers one of several records that fit, and rules out none.
        trail: For a wait, the runs that its branch of the code has finished. Its `hint` is then a `Spot`'s.
        history_keyword: The keyword with which it supplied a history, if it did.
        has_default_id: The adapter chose its `run_id`, so the id alone does not show that the record is this caller's.
    """

    name: str
    input_digests: Sequence[str]
    arguments: Mapping[str, object] = field(default_factory=dict)
    context: Fields = field(default_factory=dict)
    tool_context: Fields = field(default_factory=dict)
    hint: str | None = None
    trail: Trail | None = None
    history_keyword: str | None = None
    has_default_id: bool = False

    def is_of_another_branch(self, recorded: AttemptStarted) -> bool:
        return self.trail is not None and Spot.of(recorded.hint).follows != self.trail.run_id

    def differences(self, recorded: AttemptStarted) -> list[str]:
        """The fields of the context that differ. Format 1 recorded none, so there any context fits."""
        return differences(recorded.context or {}, self.context) if recorded.format > 1 else []

    def tool_context_change(self, recorded: AttemptStarted) -> str | None:
        """Name the keys of `tool_context` whose values differ, if any do."""
        before, now = recorded.tool_context or {}, self.tool_context
        keys = sorted(key for key in before.keys() | now if before.get(key) != now.get(key))
        if not keys or recorded.format == 1:
            return None
        return printable(f"another {', '.join(map(repr, keys))} in tool_context=")


@dataclass(eq=False)
class RunClaim:
    """A run's claim on one occurrence of its name and input.

    Attributes:
        conflict: Set when another run overlapped with this one and a retry could not tell the two apart.
        recorded: Done once the run's start is in its log, or it has given up.
    """

    caller: Caller
    conflict: Exception | None = None
    on_conflict: Callable[[Exception], None] | None = None
    returned: bool = False
    recorded: Future[None] = field(default_factory=Future)

    def let_next_choose(self) -> None:
        if not self.recorded.done():
            self.recorded.set_result(None)


@dataclass
class Occurrences:
    """The runs with one name and input. `starts` caches how the unclaimed ones were recorded. `ids` were claimed."""

    claims: dict[int, RunClaim] = field(default_factory=dict)
    starts: dict[int, AttemptStarted | None] = field(default_factory=dict)
    ids: set[str] = field(default_factory=set)
    live: list[RunClaim] = field(default_factory=list)
    last_in_line: Future[None] | None = None
    branches_due: float | None = None


@dataclass
class RunNamespace:
    """Gives the runs that a task or a tool call starts ids that stay the same across retries.

    Attributes:
        key: Names the task or the call.
        pinned: It lies under a run with a `run_id`, which another Flyte run may come back to.
        find_key: Looks up a better `key`, before the first run gets its id.
        opened: The ids of the runs that this attempt has started here.
        started_afresh: The agents that this attempt has started a new run of.
        forked_at: When the task or call first forked a worker, which numbers its runs from a copy of this object.
        read: The ids of the runs whose logs this process has read.
        of_steps: In a job, the namespace of each `durable_step` that is running or has raised, by its id.
    """

    key: tuple[str, ...]
    pinned: bool = False
    find_key: Callable[[], Awaitable[tuple[str, ...]]] | None = None
    occurrences: dict[str, Occurrences] = field(default_factory=dict)
    opened: set[str] = field(default_factory=set)
    started_afresh: set[str] = field(default_factory=set)
    order: FinishOrder = field(default_factory=FinishOrder)
    lock: threading.Lock = field(default_factory=threading.Lock)
    forked_at: float | None = None
    read: set[str] = field(default_factory=set)
    of_steps: dict[str, "RunNamespace"] = field(default_factory=dict)

    def check_not_a_workers(self, name: str, state: RunState) -> None:
        """Refuse to replay a run that another process of this same attempt has finished. That was another call."""
        if self.forked_at and state.finished and state.updated >= self.forked_at and state.id not in self.read:
            raise RunConflictError(
                f"Forked workers have started the agent {name!r} twice with the same input, and a retry could not tell "
                "the two runs apart. Give each its own name= or run_id=."
            )
        self.read.add(state.id)

    @staticmethod
    def key_of_call(run_id: str, path: str) -> tuple[str, ...]:
        return "call", run_id, path


@dataclass(frozen=True, kw_only=True)
class Identity:
    """`origin` is shared by the runs that one namespace starts under one name, whatever their input."""

    run_id: str
    stored: bool
    origin: str = ""
    occurrence: int = 0
    namespace: RunNamespace | None = None
    claim: RunClaim | None = None

    @property
    def pinned(self) -> bool:
        """Whether the run's records must outlast the Flyte run."""
        return self.namespace.pinned if self.namespace else self.stored


def derived_ids(namespace_key: tuple[str, ...], name: str, input_digest: str, occurrence: int) -> tuple[str, str]:
    """The origin and the id of a run that has no `run_id`."""
    origin = digest([namespace_key, name], 20)
    return origin, digest([origin, input_digest, occurrence], 20)


def another_callers(name: str, fields: list[str]) -> Exception:
    return drift_error(
        printable(
            f"The agent {name!r} has a recorded run with this input, but with another {', '.join(fields)}. "
            "It may be another caller's."
        ),
        FOR_ANOTHER_CALLER,
    )
