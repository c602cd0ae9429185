"""Which branch of which run an agent's steps belong to."""

import contextlib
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


class NoAnswerError(AgentError):
    """The model ended a turn without an answer that can be used."""


SDK = Sdk(name="google", bad_answer=(pydantic.ValidationError, NoAnswerError))


@dataclass
class Lane:
    """One agent's turns. Agents that run side by side can finish in any order without changing each other's paths.

    `failed_turn` and `failed_calls` are steps that raised, for which a callback of the user's may yet give a result.
    """

    scope: "Scope"
    names: tuple[str, ...]
    turns: int = 0
    model: str = ""
    asking: bool = False
    failed_turn: Prompt | None = None
    failed_calls: dict[Context, Callable[[object], Awaitable[None]]] = field(default_factory=dict)
    earlier_events: set[str] = field(default_factory=set)
    seen: Counter[str] = field(default_factory=Counter)

    @property
    def branch(self) -> Branch:
        return self.scope.run.branch(*self.names)

    def beside(self, name: str) -> tuple[str, ...]:
        """Names for another branch that belongs to the latest turn, different each time."""
        key = f"turn-{self.turns}.{name}"
        self.seen[key] += 1
        return (*self.names, f"{key}.{self.seen[key]}")


@dataclass
class Scope:
    """The agents of one run or, with a `prefix`, those that one of its tools runs. `root` has the main branch."""

    run: Run
    root: str = ""
    prefix: tuple[str, ...] = ()
    writes: StateWrites = field(default_factory=StateWrites)
    rounds: Counter[str] = field(default_factory=Counter)
    _lanes: dict[tuple[str, ...], Lane] = field(default_factory=dict)

    def lane(self, context: Context) -> Lane:
        agent, branch = context.agent_name, _sdk.invocation(context).branch
        own: tuple[str, ...]
        if branch:
            own = (branch,) if branch.endswith(f".{agent}") else (branch, agent)
        else:
            own = () if agent == self.root else (agent,)
        if own not in self._lanes:
            self._lanes[own] = Lane(self, (*self.prefix, *own))
        return self._lanes[own]

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Scope] = ContextVar("flyteplugins.agents.adk.scope")
current_scope = _current.get
