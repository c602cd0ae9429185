"""The nodes of a pipeline's tree. Users see a node only through the `STransform` that wraps it."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from .._digests import Digest
from .change import Change, State
from .target import Target

Keys: TypeAlias = frozenset[str] | None


def union(sets: Iterable[Keys]) -> Keys:
    """Return the union of sets of keys. `None` means that the keys are unknown, so it makes the result `None`."""
    parts = list(sets)
    return None if None in parts else frozenset(key for part in parts for key in part or ())


class Node:
    """A part of a pipeline. `reads` and `writes` are its state keys, or `None` where they are unknown."""

    def __init__(self, name: str, reads: Iterable[str] | None, writes: Iterable[str] | None) -> None:
        self.__name__ = name
        self.reads: Keys = None if reads is None else frozenset(reads)
        self.writes: Keys = None if writes is None else frozenset(writes)

    @property
    def is_repeatable(self) -> bool:
        """Whether it may run a second time: it is retry-safe, and needs no approval."""
        return True

    def target(self) -> Target:
        """Digests of the user's code that it calls."""
        return Target.of(None)

    def configuration(self, digest_of: Digest) -> str:
        """A digest of the settings that decide what the step does, apart from the state."""
        return ""

    def _change(self, state: State) -> Change:
        raise TypeError(f"`{self.__name__}` is a pipeline step. Run it with `await pipeline.run(...)`.")


class Leaf(Node):
    """A single transform, as made by a method of `S` or from a plain function.

    Attributes:
        calls_user: Whether it calls the user's code, in which case a pipeline records its result.
        optional: The keys in `reads` that may be absent.
        keys_after: Maps the keys that may exist before it to those that may exist after it. A transform that removes
            keys gives this, since `writes` cannot express a removal.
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
        keys_after: Callable[[Keys], Keys] | None = None,
    ) -> None:
        super().__init__("_".join(name), reads, writes)
        self._make_change = change
        self.calls_user = calls_user
        self.optional = frozenset(optional)
        self.keys_after = keys_after or (lambda known: union([known, self.writes]))

    def target(self) -> Target:
        return Target.of(self._make_change if self.calls_user else None)

    def _change(self, state: State) -> Change:
        return self._make_change(state)


class Capture(Leaf):
    """Writes the user's message to `key`. The pipeline's runner supplies the message."""

    def __init__(self, key: str) -> None:
        super().__init__(["capture", key], lambda _: Change(), writes=[key])
        self.key = key


class Group(Node):
    """Several nodes, combined. A nested group of the same kind is flattened, so brackets make no difference."""

    name_separator: str

    def __init__(self, *given: Node) -> None:
        self.parts: list[Node] = [p for one in given for p in (one.parts if isinstance(one, type(self)) else [one])]
        reads, writes = (union(getattr(part, side) for part in self.parts) for side in ("reads", "writes"))
        super().__init__(self.name_separator.join(part.__name__ for part in self.parts), reads, writes)


class Chain(Group):
    """`a >> b`: each part sees the state that the part before it left."""

    name_separator = "_then_"

    def _change(self, state: State) -> Change:
        net = Change()
        for part in self.parts:
            change = part._change(state)
            net, state = net.then(change), change.apply(state)
        return net


class Both(Group):
    """`a + b`: all parts see the same state, and their changes are merged."""

    name_separator = "_and_"

    def _change(self, state: State) -> Change:
        return functools.reduce(Change.beside, (part._change(state) for part in self.parts))


class Switch(Node):
    """Runs the route whose label `choose` returns, if there is one.

    `key` is the only state key that `choose` reads. It is `None` if `choose` calls the user's code.
    """

    def __init__(
        self, name: str, key: str | None, choose: Callable[[State], str | None], routes: Mapping[str, Node]
    ) -> None:
        self.key = key
        self.choose = choose
        self.routes = dict(routes)
        reads = union([None if key is None else frozenset([key]), *(route.reads for route in self.routes.values())])
        super().__init__(name, reads, union(route.writes for route in self.routes.values()))

    def target(self) -> Target:
        return Target.of(self.choose if self.key is None else None)

    def route(self, label: str | None) -> Node | None:
        return None if label is None else self.routes.get(label)

    def _change(self, state: State) -> Change:
        return route._change(state) if (route := self.route(self.choose(state))) else Change()
