"""A snapshot of a context. No object of the user's is copied."""

import hashlib
import pickle
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .._text import logger
from . import kinds

# The attribute names, keys and indexes that lead from a context to one of its parts.
Path: TypeAlias = tuple[Hashable, ...]

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_DEEPEST = 50
_LARGE = 256


@dataclass(slots=True, eq=False)
class Node:
    """An object at one moment.

    Attributes:
        parts: What it held, by attribute name, key or index. An immutable built-in value stands for itself.
        checksum: What shows an edit to an object that has no `parts`, such as an array.
    """

    value: Any
    parts: dict[Any, Any] | None = None
    checksum: object = None


@dataclass
class _Large:
    """A large container, which later snapshots take over for as long as its `checksum` stays the same."""

    checksum: bytes
    nodes: dict[int, Node] = field(default_factory=dict)


class Snapshot:
    """What a context holds now. Given an `earlier` snapshot, it does not walk large parts that have not changed.

    Attributes:
        nodes: Its objects, by their ids.
        package: The top-level package of the context's class.
        size: How many parts it has walked.
        is_slow: Whether it has arrays or large containers, whose checksums take time.
    """

    def __init__(self, context: object, earlier: "Snapshot | None" = None) -> None:
        self.nodes: dict[int, Node] = {}
        self.size, self.is_slow = 0, False
        self.package = kinds.package_of(type(context))
        self._large: dict[int, _Large] = {}
        self._known = earlier._large if earlier else {}
        self.root: Node = self._take(context, 0)
        self._known = {}

    def _take(self, value: object, depth: int) -> Any:
        if type(value) in ATOMS:
            return value
        if node := self.nodes.get(id(value)):
            return node
        if isinstance(value, kinds.CONTAINERS) and len(value) > _LARGE:
            return self._take_large(value, depth)
        return self._walk(value, depth)

    def _walk(self, value: object, depth: int) -> Node:
        node = self.nodes[id(value)] = Node(value)
        if depth > _DEEPEST or (parts := self._parts_of(value)) is None:
            node.checksum = kinds.checksum(value)
            self.is_slow |= node.checksum is not None
            return node
        if (attributes := kinds.container_attributes(value, self.package)) is not None:
            parts[kinds.ATTRIBUTES] = attributes
        if not ATOMS.issuperset(map(type, parts.values())):
            parts = {key: self._take(part, depth + 1) for key, part in parts.items()}
        node.parts = parts
        self.size += len(parts) + 1
        return node

    def _take_large(self, value: object, depth: int) -> Node:
        self.is_slow = True
        try:
            # Only a checksum is kept. Pickling is some thirty times faster than a walk in Python.
            large = _Large(hashlib.sha256(pickle.dumps(value, pickle.HIGHEST_PROTOCOL)).digest())
        except Exception:  # noqa: BLE001 - an item's own code may raise anything
            logger.debug("A large part of a context has no checksum, so it is walked each time.", exc_info=True)
            return self._walk(value, depth)
        if (known := self._known.get(id(value))) and known.checksum == large.checksum:
            large = known
            self.nodes = large.nodes | self.nodes
        else:
            before = set(self.nodes)
            self._walk(value, depth)
            large.nodes = {key: node for key, node in self.nodes.items() if key not in before}
        self._large[id(value)] = large
        return self.nodes[id(value)]

    def _parts_of(self, value: Any) -> dict[Any, Any] | None:
        # Each container is copied in one step, because a tool's thread may be changing it.
        if isinstance(value, dict):
            return dict(OrderedDict.items(value) if isinstance(value, OrderedDict) else dict.items(value))
        if isinstance(value, list | tuple | deque):
            return dict(enumerate(tuple(value)))
        if isinstance(value, set):
            return dict.fromkeys(value)
        return kinds.attributes(value) if kinds.has_attributes(value, self.package) else None

    def walk(self, *, differing_from: "Snapshot | None" = None) -> Iterator[tuple[Path, Node]]:
        """Each path to each object. What is within an object is listed under the first of its paths."""
        same = differing_from.nodes if differing_from else {}
        pending, seen = deque[tuple[Path, Node]]([((), self.root)]), set()
        while pending:
            path, node = pending.popleft()
            yield path, node
            if node.parts and node not in seen and same.get(id(node.value)) is not node:
                seen.add(node)
                pending += [((*path, key), part) for key, part in node.parts.items() if isinstance(part, Node)]


def value_of(part: object) -> Any:
    return part.value if isinstance(part, Node) else part


def name_of(keyword: str, path: Path) -> str:
    """A path as a message shows it, such as `deps.orders[2].total`."""
    return keyword + "".join(f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path)
