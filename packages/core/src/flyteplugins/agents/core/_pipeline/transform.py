"""`STransform`, and the ways in which transforms compose."""

import functools
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from typing import Any, TypeAlias

from .._events import AgentEvent
from .change import Change, State, StateDelta, StateReplacement, copied

Keys: TypeAlias = frozenset[str] | None


def union(sets: Iterable[Keys]) -> Keys:
    """`None` is unknown, and absorbs everything."""
    parts = list(sets)
    return None if None in parts else frozenset(key for part in parts for key in part or ())


class STransform:
    """A reusable change of state. `S` and `step` make them; `>>` chains them, and `+` puts them side by side.

    Attributes:
        reads: The keys that it reads, or `None` if that is unknown.
        writes: Likewise, those that it writes.
    """

    def __init__(self, name: str, reads: Iterable[str] | None, writes: Iterable[str] | None) -> None:
        self.__name__ = name
        self.reads: Keys = None if reads is None else frozenset(reads)
        self.writes: Keys = None if writes is None else frozenset(writes)

    def __repr__(self) -> str:
        return f"STransform({self.__name__})"

    def _change(self, state: State) -> Change:
        raise TypeError(f"`{self.__name__}` is a pipeline step. Run it with `await pipeline.run(...)`.")

    def __call__(self, state: State) -> StateDelta | StateReplacement:
        """A description of the change to `state`."""
        return self._change(state).described(state)

    def apply(self, state: State) -> dict[str, Any]:
        """The new state. `state` stays as it is."""
        return self._change(state).apply(state)

    def __rshift__(self, other: Any) -> "STransform":
        return Chain(self, as_transform(other))

    __or__ = __rshift__

    def __add__(self, other: Any) -> "STransform":
        return Both(self, as_transform(other))

    async def run(self, message: str | State | None = None, **options: Any) -> dict[str, Any]:
        """Run this as a durable pipeline, and return the final state.

        Args:
            message: The user's message, for `S.capture`; or the initial state.
            options: `state`, the initial state; `ui`, an A2UI client's data model; `name`, under which `app:` keys
                persist; and the keywords of `run_agent` that do not build an agent, such as `run_id`, `on_drift` and
                `memory_key`.
        """
        from .runner import entrypoints

        state: dict[str, Any] = await entrypoints.run_agent(message, agent=self, **options)
        return state

    def stream(self, message: str | State | None = None, **options: Any) -> AsyncGenerator[AgentEvent, None]:
        """As `run`, but yield the events of the pipeline and its agents. The last has the result in `data`."""
        from .runner import entrypoints

        return entrypoints.stream_agent(message, agent=self, **options)


class Leaf(STransform):
    """One factory's transform.

    `calls_user` says that a pipeline must record it. `optional` are reads that it can do without. `leaves` tells the
    contract check which keys there may be after it, given those before, where `writes` does not.
    """

    def __init__(
        self,
        name: Iterable[str],
        change: Callable[[State], Change],
        *,
        reads: Iterable[str] | None = (),
        writes: Iterable[str] | None = (),
        calls_user: bool = False,
        optional: Iterable[str] = (),
        leaves: Callable[[Keys], Keys] | None = None,
    ) -> None:
        super().__init__("_".join(name), reads, writes)
        self._make = change
        self.calls_user = calls_user
        self.optional = frozenset(optional)
        self.leaves = leaves or (lambda known: union([known, self.writes]))

    def _change(self, state: State) -> Change:
        return self._make(state)


class Capture(Leaf):
    def __init__(self, key: str) -> None:
        super().__init__(["capture", key], lambda _: Change(), writes=[key])
        self.key = key


class Group(STransform):
    """Nested groups of one kind are flat, so that brackets change nothing."""

    joint: str

    def __init__(self, *given: STransform) -> None:
        self.parts: list[STransform] = [
            p for one in given for p in (one.parts if isinstance(one, type(self)) else [one])
        ]
        reads, writes = (union(getattr(part, side) for part in self.parts) for side in ("reads", "writes"))
        super().__init__(self.joint.join(part.__name__ for part in self.parts), reads, writes)


class Chain(Group):
    joint = "_then_"

    def _change(self, state: State) -> Change:
        net = Change()
        for part in self.parts:
            change = part._change(state)
            net, state = net.then(change), change.apply(state)
        return net


class Both(Group):
    joint = "_and_"

    def _change(self, state: State) -> Change:
        return functools.reduce(Change.beside, (part._change(state) for part in self.parts))


class Switch(STransform):
    """Runs the route that `choose` names, if any. `key` is all that `choose` reads, or `None` if it is the user's."""

    def __init__(
        self, name: str, key: str | None, choose: Callable[[State], str | None], routes: Mapping[str, Any]
    ) -> None:
        self.key = key
        self.choose = choose
        self.routes = {label: as_transform(route) for label, route in routes.items()}
        reads = union([None if key is None else frozenset([key]), *(route.reads for route in self.routes.values())])
        super().__init__(name, reads, union(route.writes for route in self.routes.values()))

    def route(self, label: str | None) -> STransform | None:
        return None if label is None else self.routes.get(label)

    def _change(self, state: State) -> Change:
        return route._change(state) if (route := self.route(self.choose(state))) else Change()


def as_transform(given: Any) -> STransform:
    from .step import needs_a_step, step

    if isinstance(given, STransform):
        return given
    if needs_a_step(given):
        return step(given)
    if not callable(given):
        raise TypeError(f"A pipeline is made of transforms, steps and functions of the state, not {given!r}.")
    name = getattr(given, "__name__", type(given).__name__)
    return Leaf(
        [name],
        lambda state: Change.of(given(copied(dict(state))), state, name),
        reads=None,
        writes=None,
        calls_user=True,
    )
