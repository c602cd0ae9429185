"""The tree that a pipeline is made of. Users hold it through an `Node`."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from .change import Change, State

Keys: TypeAlias = frozenset[str] | None


def union(sets: Iterable[Keys]) -> Keys:
    """`None` is unknown, and absorbs everything."""
    parts = list(sets)
    return None if None in parts else frozenset(key for part in parts for key in part or ())


class Node:
    """A part of a pipeline. `reads` and `writes` are its state keys, or `None` where they are unknown."""

    def __init__(self, name: str, reads: Iterable[str] | None, writes: Iterable[str] | None) -> None:
        self.__name__ = name
        self.reads: Keys = None if reads is None else frozenset(reads)
        self.writes: Keys = None if writes is None else frozenset(writes)

    def _change(self, state: State) -> Change:
        raise TypeError(f"`{self.__name__}` is a pipeline step. Run it with `await pipeline.run(...)`.")


class Leaf(Node):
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


class Group(Node):
    """Nested groups of one kind are flat, so that brackets change nothing."""

    joint: str

    def __init__(self, *given: Node) -> None:
        self.parts: list[Node] = [p for one in given for p in (one.parts if isinstance(one, type(self)) else [one])]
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


class Switch(Node):
    """Runs the route that `choose` names, if any. `key` is all that `choose` reads, or `None` if it is the user's."""

    def __init__(
        self, name: str, key: str | None, choose: Callable[[State], str | None], routes: Mapping[str, Node]
    ) -> None:
        self.key = key
        self.choose = choose
        self.routes = dict(routes)
        reads = union([None if key is None else frozenset([key]), *(route.reads for route in self.routes.values())])
        super().__init__(name, reads, union(route.writes for route in self.routes.values()))

    def route(self, label: str | None) -> Node | None:
        return None if label is None else self.routes.get(label)

    def _change(self, state: State) -> Change:
        return route._change(state) if (route := self.route(self.choose(state))) else Change()
