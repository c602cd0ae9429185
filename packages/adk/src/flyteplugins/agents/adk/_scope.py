"""Track the run and the branch that each agent's steps belong to."""

import asyncio
import contextlib
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

import pydantic
from google.adk.agents import Context

from flyteplugins.agents.core import AgentError
from flyteplugins.agents.core.adapter import Branch, Prompt, Run, Sdk

from . import _sdk
from ._effects import StateWrites
from ._escalation import BranchProgress
from ._session import RecordedSession


class NoAnswerError(AgentError):
    """The model ended a turn without an answer that can be used."""


SDK = Sdk(name="google", bad_answer=(pydantic.ValidationError, NoAnswerError))


@dataclass
class Shared:
    """What all the agents, nodes and tools of one message have in common, those of its sub-runs included.

    Attributes:
        session: `None` if the run is not durable.
        is_users_runner: The run has come through `FlyteDurability`, and not through `run_agent`.
        pauses: A confirmation or a request for input ends the run, as in ADK. Otherwise the run waits for it.
        first_revision: The run's `revision` when this attempt began.
        is_over: The caller has had the last answer and has stopped reading, so the run ends where it is.
        is_aborted: Whether the caller's `abort_signal` has been set.
        contexts: The contexts of the calls and nodes that have started.
        model_errors: The exceptions that model calls have raised.
        background: Tasks that ADK does not know of, and so does not cancel.
        parallels: The latest run of each `ParallelAgent`, by its invocation's id and the start of its branches.
    """

    session: RecordedSession | None = None
    is_users_runner: bool = False
    pauses: bool = False
    first_revision: int = 0
    is_over: bool = False
    is_aborted: Callable[[], bool] = lambda: False
    contexts: weakref.WeakSet[Context] = field(default_factory=weakref.WeakSet)
    model_errors: list[Exception] = field(default_factory=list)
    background: set[asyncio.Task[object]] = field(default_factory=set)
    parallels: dict[tuple[str, str], BranchProgress] = field(default_factory=dict)

    @property
    def records_custom_agents(self) -> bool:
        """A run that an earlier release began has their sub-agents' turns at other paths, so it goes on as it was."""
        return self.session is not None and not self.session.is_from_earlier_release


@dataclass
class AgentTurns:
    """One agent's branch. Concurrent agents can finish in any order without changing each other's paths.

    `failed_turn` and `failed_calls` are steps that raised, for which a user's callback may still give a result.
    """

    scope: "Scope"
    names: tuple[str, ...]
    agent: str
    count: int = 0
    model: str = ""
    in_model_call: bool = False
    failed_turn: Prompt | None = None
    failed_calls: dict[Context, Callable[[object], Awaitable[None]]] = field(default_factory=dict)
    earlier_events: set[str] = field(default_factory=set)
    seen: Counter[str] = field(default_factory=Counter)

    @property
    def branch(self) -> Branch:
        return self.scope.run.branch(*self.names)

    def new_branch_names(self, name: str) -> tuple[str, ...]:
        """Return the names for a new branch under the latest turn. Each call returns different names."""
        key = f"turn-{self.count}.{name}"
        self.seen[key] += 1
        return (*self.names, f"{key}.{self.seen[key]}")


@dataclass
class Scope:
    """The agents of one run or, with a `prefix`, those that one of its steps runs.

    Attributes:
        root: The agent that is on the main branch.
        has_started_work: An agent or a node has started in this scope.
    """

    run: Run
    shared: Shared
    root: str = ""
    prefix: tuple[str, ...] = ()
    has_started_work: bool = False
    writes: StateWrites = field(default_factory=StateWrites)
    rounds: Counter[str] = field(default_factory=Counter)
    _turns_by_agent: dict[tuple[str, ...], AgentTurns] = field(default_factory=dict)

    def within(self, prefix: tuple[str, ...]) -> "Scope":
        """Return the scope of a node or a custom agent, which works in the same session."""
        return Scope(self.run, self.shared, prefix=prefix, writes=self.writes)

    def unique_names(self, name: str) -> tuple[str, ...]:
        """Return branch names for the next occurrence of something that belongs to no agent."""
        self.rounds[f"/{name}"] += 1
        return (*self.prefix, f"{name}.{self.rounds[f'/{name}']}")

    def agent_turns(self, context: Context) -> AgentTurns:
        return self.turns_of(context.agent_name, _sdk.invocation(context).branch)

    def turns_of(self, agent: str, branch: str | None) -> AgentTurns:
        own: tuple[str, ...]
        self.has_started_work = True
        if branch:
            own = (branch,) if branch.endswith(f".{agent}") else (branch, agent)
        else:
            own = () if agent == self.root else (agent,)
        if own not in self._turns_by_agent:
            self._turns_by_agent[own] = AgentTurns(self, (*self.prefix, *own), agent)
        return self._turns_by_agent[own]

    def positions(self, agents: set[str]) -> list[str]:
        """Identify the latest turn of each of these agents."""
        return sorted(
            turns.branch.position for turns in self._turns_by_agent.values() if turns.agent in agents and turns.count
        )

    def check_not_cut_short(self) -> None:
        """At an abort, ADK's agents and nodes return as if they had finished. The step that ran them has not."""
        if self.has_started_work and self.shared.is_aborted():
            raise asyncio.CancelledError

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def is_cancelling() -> bool:
    """Whether the current task has been asked to cancel."""
    return bool((task := asyncio.current_task()) and task.cancelling())


_current: ContextVar[Scope] = ContextVar("flyteplugins.agents.adk.scope")
current_scope = _current.get
