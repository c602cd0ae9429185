"""Where the current code is running: in a tool call of some run, in a Flyte task, or in neither."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from contextvars import ContextVar, Token
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol, TypeVar

from .._codec import digest
from .._events import Listener
from .._flyte.context import TaskAttempt, current_task
from .._flyte.references import References
from .._journal.choice import Stores
from .._records.paths import ROOT, StepPath
from . import called_tasks, travel
from .attempt import Attempt
from .budget import Budget
from .context import texts_of
from .identity import RunNamespace
from .meter import Meter
from .options import RunOptions
from .supervisor import Activity
from .totals import CallTotals

T = TypeVar("T")

_TASK_KEY = "flyteplugins.agents.namespace"
_INHERITED_KEY = "flyteplugins.agents.inherited"


@dataclass(frozen=True, kw_only=True)
class CallAddress:
    """Which call of which run this is. It is plain JSON, so it can travel to a task in another process.

    Attributes:
        path: Empty for the code between a run's steps, such as a hook.
        key_path: The path of the failed call that this one repeats, whose idempotency key and nested runs it keeps.
        outermost: The id of the outermost run around it.
        stored: Whether the run's steps are stored. It is `pinned` if they must outlast the Flyte run.
    """

    run_id: str
    path: StepPath
    outermost: str = ""
    key_path: str = ""
    generation: int = 0
    depth: int = 0
    forked: bool = False
    stored: bool = False
    pinned: bool = False

    @property
    def group(self) -> str:
        """For this call's tasks. Flyte tells identical children apart by counting, and a replay would count wrong."""
        return f"{self.path.replace('/', '-')[-48:]}-{digest([self.run_id, self.path, self.generation], 12)}"

    def new_namespace(self) -> RunNamespace | None:
        """A namespace for the runs that one execution of this call starts."""
        key = RunNamespace.key_of_call(self.run_id, self.key_path or self.path)
        return RunNamespace(key, self.pinned) if self.stored else None


@dataclass(frozen=True, kw_only=True)
class CallScope:
    """A tool call in progress, as the code within it sees it.

    Attributes:
        attempt: `None` inside a tool's task, which cannot write to the run's log.
        texts: The text in the run's context objects as the call began, by the objects' ids.
        is_remote: The call's run is in another pod.
    """

    address: CallAddress
    options: RunOptions
    namespace: RunNamespace | None
    activity: Activity
    meters: tuple[Meter, ...] = ()
    attempt: Attempt | None = None
    listeners: tuple[Listener, ...] = ()
    streaming: bool = False
    task: TaskAttempt | None = field(default_factory=current_task)
    totals: CallTotals = field(default_factory=CallTotals)
    texts: dict[int, dict[str, str]] = field(default_factory=dict)
    is_remote: bool = False

    @classmethod
    def of(cls, attempt: Attempt, path: StepPath = ROOT, generation: int = 0, key_path: str = "") -> "CallScope":
        address = CallAddress(
            run_id=attempt.run_id,
            path=path,
            outermost=attempt.outermost_id,
            key_path=key_path,
            generation=generation,
            depth=attempt.depth,
            forked=attempt.forked,
            stored=attempt.identity.stored,
            pinned=attempt.identity.pinned,
        )
        return cls(
            address=address,
            options=attempt.options,
            namespace=address.new_namespace(),
            activity=attempt.activity.at(path),
            meters=attempt.meters,
            attempt=attempt,
            listeners=attempt.listeners,
            streaming=attempt.streaming,
            totals=CallTotals() if path else attempt.between_steps,
            texts={id(value): texts_of(value) for value in attempt.contexts if path},
        )

    def packed(self) -> travel.PackedScope:
        options = self.options
        given = {
            "on_drift": options.on_drift if options._was_given("on_drift") else None,
            "approval_timeout": options._approval_seconds,
            "labels": dict(options.labels or {}) or None,
        }
        return travel.PackedScope(
            address=asdict(self.address),
            namespace=list(self.namespace.key) if self.namespace else None,
            options={name: value for name, value in given.items() if value is not None},
            budgets=[{"run": one.run_id, "budget": vars(one.budget), "stored": one.is_stored} for one in self.meters],
        )

    @classmethod
    def unpacked(cls, packed: travel.PackedScope, *within: str) -> "CallScope":
        """The call as a task in another process sees it. `within` tells apart the tasks of one call."""
        address = replace(CallAddress(**packed.address), path=StepPath(packed.address["path"]))
        activity, stores = Activity(), Stores()
        meters = tuple(
            Meter(
                budget=Budget(**one["budget"]),
                run_id=one["run"],
                stores=stores,
                activity=activity,
                is_stored=one["stored"],
                is_copy=True,
            )
            for one in packed.budgets
        )
        return cls(
            address=address,
            options=RunOptions(**packed.options),
            namespace=RunNamespace((*packed.namespace, *within), address.pinned) if packed.namespace else None,
            activity=activity,
            meters=meters,
            is_remote=True,
        )

    def known_references(self) -> References:
        """The Flyte files that the model may name in this call."""
        own = self.totals.references
        return {**self.attempt.given, **self.attempt.returned, **own} if self.attempt else own


class _Variable(Protocol[T]):
    def set(self, value: T, /) -> Token[T]: ...

    def reset(self, token: Token[T], /) -> None: ...


class _CurrentCall:
    """A context variable. In a task on a cluster, its default is the call or the job whose code has called the task."""

    def __init__(self) -> None:
        self._variable = ContextVar[CallScope | None]("flyteplugins.agents.call", default=None)
        self.set, self.reset = self._variable.set, self._variable.reset

    def get(self) -> CallScope | None:
        if (call := self._variable.get()) or not ((task := current_task()) and task.on_cluster):
            return call
        if _INHERITED_KEY not in task.data and (packed := travel.received(task)):
            with contextlib.suppress(RuntimeError):  # This thread has no event loop, so no run starts on it.
                task.data.setdefault(_INHERITED_KEY, _inherited(packed, task))
        return task.data.get(_INHERITED_KEY)


def _inherited(packed: travel.PackedScope, task: TaskAttempt) -> CallScope:
    call = CallScope.unpacked(packed, task.action_name)
    if packed.namespace and call.namespace and call.namespace.pinned:  # Another deployment may come back to it.
        caller = tuple(packed.namespace)
        call.namespace.find_key = functools.partial(called_tasks.lasting_key, call.address.run_id, caller, task)
    return call


current_call = _CurrentCall()
# Set by `stream_agent` for the one run that it starts.
current_stream: ContextVar[Listener | None] = ContextVar("flyteplugins.agents.stream", default=None)
_current_step: ContextVar[tuple[RunNamespace | None, str]] = ContextVar("flyteplugins.agents.step", default=(None, ""))


@contextlib.contextmanager
def holding(variable: _Variable[T], value: T) -> Iterator[None]:
    """Set a context variable for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def entering(call: CallScope, group: str | None = None) -> Iterator[None]:
    """Make a call the current one, here and in the tasks that its code calls on a cluster. Those get a group."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(holding(current_call, call))
        if (task := call.task) and task.on_cluster and (call.namespace or call.meters):
            group = group or (call.address.group if call.address.path and call.namespace else None)
            stack.enter_context(travel.sending(call.packed(), task, group))
        yield


def current_namespace() -> RunNamespace | None:
    """The namespace of the innermost call or task that a retry would come back to, if there is one."""
    call, task = current_call.get(), current_task()
    if call and call.namespace and _attempt_of(call.task) is _attempt_of(task):
        return call.namespace
    if task is None:
        return None

    async def find_key() -> tuple[str, ...]:  # This asks the backend, which a run with a `run_id` does not need.
        return "task", task.original_run_name, task.action_name

    own = RunNamespace(("task", task.run_name, task.action_name), find_key=find_key)
    namespace: RunNamespace = task.data.setdefault(_TASK_KEY, own)
    return namespace


@contextlib.contextmanager
def within_step(step: Attempt) -> Iterator[None]:
    """Number what a `durable_step` starts apart from the rest, since a replay of the step starts none of it.

    Outside a job, agent runs and steps keep the ids under which released versions recorded them.
    """
    call = current_call.get()
    unfinished = call.namespace.of_steps if call and call.namespace else {}
    inside: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if call and call.namespace and step.is_in_job:
        own = unfinished.setdefault(step.run_id, RunNamespace(("step", step.run_id), call.namespace.pinned))
        inside = entering(replace(call, namespace=own), f"step-{step.run_id}")
    with inside, holding(_current_step, (current_namespace(), step.run_id)):
        yield
    unfinished.pop(step.run_id, None)


def step_around() -> list[str]:
    """The id of the `durable_step` that this code is directly within, if any. Add it to what identifies a wait."""
    namespace, step_id = _current_step.get()
    return [step_id] if namespace and namespace is current_namespace() else []


def new_activity() -> Activity:
    """The place of a run that starts here. An outermost run gets a supervisor of its own."""
    return call.activity.new_run() if (call := current_call.get()) else Activity()


def _note_fork() -> None:
    if namespace := current_namespace():
        namespace.forked_at = namespace.forked_at or round(time.time(), 3)  # As an entry's time is rounded.


os.register_at_fork(before=_note_fork)


def _attempt_of(task: TaskAttempt | None) -> dict[str, Any] | None:
    return task.data if task else None
