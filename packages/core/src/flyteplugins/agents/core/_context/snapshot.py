"""A snapshot of a context, and the changes between two of them. No object of the user's is copied."""

import enum
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from .._values import classes, scalars
from . import kinds

# The attribute names, keys and indexes that lead from a context to one of its parts.
Path: TypeAlias = tuple[Hashable, ...]

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_DEEPEST = 50


class Edit(enum.StrEnum):
    SET = "set"
    """An attribute or a key has another value, or a set has another member."""
    DELETE = "delete"
    APPEND = "append"
    """A list has one more item, at the index that ends the path."""
    FILL = "fill"
    """A list has changed in some other way."""
    INSIDE = "inside"
    """An object that cannot be looked into, such as a table, has been edited in place."""


@dataclass(slots=True, eq=False)
class Node:
    """An object at one moment.

    Attributes:
        parts: What it held, by attribute name, key or index. An immutable built-in value stands for itself.
        checksum: For an object that has no `parts`.
    """

    value: Any
    parts: dict[Any, Any] | None = None
    checksum: object = None


@dataclass(frozen=True)
class Change:
    """`old` and `new` are the objects at `path`, where there are any."""

    edit: Edit
    path: Path
    old: Any = None
    new: Any = None


class Snapshot:
    """What a context holds now.

    Attributes:
        size: How many parts it has in all.
        has_arrays: Whether it has parts whose checksums may be slow to take.
    """

    def __init__(self, context: object) -> None:
        self.size, self.has_arrays = 0, False
        self._package = kinds.package_of(type(context))
        self._nodes: dict[int, Node] = {}
        self.root: Node = self._take(context, 0)

    def _take(self, value: object, depth: int) -> Any:
        if type(value) in _ATOMS:
            return value
        if node := self._nodes.get(id(value)):
            return node
        node = self._nodes[id(value)] = Node(value)
        if depth > _DEEPEST or (parts := self._parts_of(value)) is None:
            node.checksum = kinds.checksum(value)
            self.has_arrays |= node.checksum is not None
            return node
        if not _ATOMS.issuperset(map(type, parts.values())):
            parts = {key: self._take(part, depth + 1) for key, part in parts.items()}
        node.parts = parts
        self.size += len(parts) + 1
        return node

    def _parts_of(self, value: Any) -> dict[Any, Any] | None:
        # Each container is copied in one step, because a tool's thread may be changing it.
        if isinstance(value, dict):
            return dict(dict.items(value))
        if isinstance(value, list | tuple | deque):
            return dict(enumerate(tuple(value)))
        if isinstance(value, set):
            return dict.fromkeys(value)
        return kinds.attributes(value) if kinds.has_attributes(value, self._package) else None

    def changes_since(self, earlier: "Snapshot") -> Iterator[Change]:
        """The changes from `earlier` to this snapshot. One in an object that has several paths is given once."""
        return _changes(earlier.root, self.root, (), set())

    def objects(self) -> Iterator[tuple[Path, object]]:
        """Each path to each object. What is within an object is listed under the first of its paths."""
        pending, seen = deque[tuple[Path, Node]]([((), self.root)]), set()
        while pending:
            path, node = pending.popleft()
            yield path, node.value
            if node.parts and node not in seen:
                seen.add(node)
                pending += [((*path, key), part) for key, part in node.parts.items() if isinstance(part, Node)]


def _changes(old: Node, new: Node, path: Path, seen: set[Node]) -> Iterator[Change]:
    """The changes within one object."""
    if new in seen:
        return
    seen.add(new)
    before, after = old.parts, new.parts
    if before is None or after is None:
        if old.checksum != new.checksum:
            yield Change(Edit.INSIDE, path, new.value, new.value)
        return
    is_list = isinstance(new.value, list | deque)
    if is_list and not all(index in after and _is_same(part, after[index]) for index, part in before.items()):
        yield Change(Edit.FILL, path, new=[_value(part) for part in after.values()])
        return
    for key, part in after.items():
        if key not in before:
            yield Change(Edit.APPEND if is_list else Edit.SET, (*path, key), new=_value(part))
        elif not _is_same(earlier := before[key], part):
            yield Change(Edit.SET, (*path, key), _value(earlier), _value(part))
        elif isinstance(part, Node):
            yield from _changes(earlier, part, (*path, key), seen)
    for key in before.keys() - after.keys():
        yield Change(Edit.DELETE, (*path, key), _value(before[key]))


def _value(part: object) -> Any:
    return part.value if isinstance(part, Node) else part


def _is_same(old: object, new: object) -> bool:
    """Whether two parts are one object, or equal and immutable."""
    if old is new or (old := _value(old)) is (new := _value(new)):
        return True
    cls = type(old)
    is_immutable = cls in _ATOMS or issubclass(cls, classes.SECRETS) or (cls in scalars.BY_CLASS and cls.__hash__)
    return cls is type(new) and bool(is_immutable) and repr(old) == repr(new) and old == new
