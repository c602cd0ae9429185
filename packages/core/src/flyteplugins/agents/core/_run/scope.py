"""Where the current code stands: in a tool call of some run, in a Flyte task, or in neither."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from .._events import Listener
from .._flyte.context import TaskAttempt, current_task
from .._flyte.references import References
from .._usage import Tokens, Usage
from .options import RunOptions

if TYPE_CHECKING:
    from .approvers import Verdict
    from .attempt import Attempt

T = TypeVar("T")

_TASK_KEY = "flyteplugins.agents.place"


@dataclass(eq=False)
class Holder:
    """A live run's hold on one occurrence of an identity. A `rival` is another run that could not be told from it."""

    arguments: Mapping[str, object]
    live: bool = True
    rival: Exception | None = None


@dataclass
class Place:
    """What numbers the runs that one attempt of a task, or of a tool call, starts. `key` is the same in a retry.

    It is `pinned` under a run with a `run_id`, which another Flyte run may come back to.
    """

    key: tuple[str, ...]
    pinned: bool = False
    occurrences: dict[str, dict[int, Holder]] = field(default_factory=dict)
    opened: set[str] = field(default_factory=set)
    warned: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True, kw_only=True)
class CallScope:
    """A tool call in progress, as the runs that it starts see it. They report their usage and faults here.

    With an empty `path`, it is the part of a run that is in no call. Inside a tool's task it has no `attempt`.
    `uses` counts the tools that were invoked in it, and `references` are the files that they gave.
    """

    run_id: str
    path: str
    generation: int = 0
    place: Place | None
    options: RunOptions
    attempt: "Attempt | None" = None
    forked: bool = False
    depth: int = 0
    listeners: tuple[Listener, ...] = ()
    streaming: bool = False
    task: TaskAttempt | None = field(default_factory=current_task)
    spent: dict[str, Usage] = field(default_factory=dict)
    faults: dict[str, BaseException] = field(default_factory=dict)
    failed_tasks: list[str] = field(default_factory=list)
    uses: Counter[str] = field(default_factory=Counter)
    verdicts: "dict[str, Verdict]" = field(default_factory=dict)
    references: References = field(default_factory=dict)

    def known_references(self) -> References:
        return {**self.attempt.given, **self.attempt.returned, **self.references} if self.attempt else self.references

    def report_usage(self, run_id: str, usage: Usage) -> None:
        # A later attempt's totals already hold the earlier one's, but what each paid adds up.
        earlier = self.spent.get(run_id, Usage())
        self.spent[run_id] = replace(usage, paid=earlier.paid + usage.paid)

    def totals(self) -> tuple[Tokens, Tokens]:
        """What the runs under this call have used in all, and what they paid for in this attempt."""
        spent = list(self.spent.values())
        return sum(spent, Tokens()), sum((usage.paid for usage in spent), Tokens())


current_call: ContextVar[CallScope | None] = ContextVar("flyteplugins.agents.call", default=None)
# Set by `stream_agent` for the one run that it starts.
current_stream: ContextVar[Listener | None] = ContextVar("flyteplugins.agents.stream", default=None)


@contextlib.contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def current_place() -> Place | None:
    """The innermost place that a retry would come back to, if there is one."""
    call, task = current_call.get(), current_task()
    if call and call.place and _attempt_of(call.task) is _attempt_of(task):
        return call.place
    if task is None:
        return None
    place: Place = task.data.setdefault(_TASK_KEY, Place(("task", task.run_name, task.action_name)))
    return place


def _attempt_of(task: TaskAttempt | None) -> dict[str, Any] | None:
    return task.data if task else None
