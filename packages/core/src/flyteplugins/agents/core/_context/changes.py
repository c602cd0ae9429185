"""The changes between snapshots of a context, in two forms.

`by_object` follows objects as they move, and is right only for a context that is as it first was. `by_path` says what
each place holds in the end, so it can be applied in any order and more than once.
"""

import enum
from collections import deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .._values import classes, scalars
from .kinds import ATTRIBUTES
from .snapshot import ATOMS, Node, Path, Snapshot, value_of


class Edit(enum.StrEnum):
    SET = "set"
    """An attribute or a key has another value, or a set has another member."""
    DELETE = "delete"
    APPEND = "append"
    """A list has one more item, at the index that ends the path."""
    FILL = "fill"
    """A list has other items."""
    SPLICE = "splice"
    """A part of a list has other items. The value is `[start, stop, the list's length, items]`."""
    ORDER = "order"
    """A dict has its keys in another order. The value lists them, and the path ends in `__order__`."""
    INSIDE = "inside"
    """An object that cannot be looked into, such as a table, has been edited in place."""


@dataclass(frozen=True)
class Change:
    """`old` and `new` are the objects at `path`, where there are any."""

    edit: Edit
    path: Path
    old: Any = None
    new: Any = None


def by_object(earlier: Snapshot, now: Snapshot) -> list[Change]:
    """The changes to each object that is in both snapshots, under the path that it had in the earlier one."""
    changes: list[Change] = []
    seen = set()
    for path, old in earlier.walk(differing_from=now):
        if old not in seen and (new := now.nodes.get(id(old.value), old)) is not old:
            seen.add(old)
            changes += [_as_splice(one, old) if one.edit is Edit.FILL else one for one in _own_changes(old, new, path)]
    return changes


def by_path(baselines: Iterable[Snapshot], now: Snapshot) -> list[Change]:
    """The changes that lead to `now` from any of the `baselines`."""
    found: dict[Path, Change] = {}
    for earlier in baselines:
        for change in _deep_changes(earlier.root, now.root, (), set()):
            if change.path not in found or change.edit in (Edit.SET, Edit.APPEND):  # A new object covers an edited one.
                found[change.path] = change
    replaced = {path for path, change in found.items() if change.edit is not Edit.FILL}

    def is_covered(path: Path) -> bool:
        """A list's new items cover all that is within it, apart from its own attributes."""
        return any(path[:end] in (replaced if key == ATTRIBUTES else found) for end, key in enumerate(path))

    return [change for path, change in found.items() if not is_covered(path)]


def is_within(path: Path, others: Container[Path]) -> bool:
    return any(path[:length] in others for length in range(len(path) + 1))


def _deep_changes(old: Node, new: Node, path: Path, seen: set[Node]) -> Iterator[Change]:
    if new is old or new in seen:
        return
    seen.add(new)
    own = list(_own_changes(old, new, path))
    yield from own
    if old.parts and new.parts:
        is_filled = own and own[0].edit is Edit.FILL
        for key, part in [(ATTRIBUTES, new.parts.get(ATTRIBUTES))] if is_filled else new.parts.items():
            if isinstance(part, Node) and value_of(old.parts.get(key)) is part.value:
                yield from _deep_changes(old.parts[key], part, (*path, key), seen)


def _own_changes(old: Node, new: Node, path: Path) -> Iterator[Change]:
    """The changes to one object, without those within its parts."""
    before, after = old.parts, new.parts
    if before is None or after is None:
        if old.checksum != new.checksum:
            yield Change(Edit.INSIDE, path, new.value, new.value)
        return
    is_list = isinstance(new.value, list | deque)
    if is_list and not all(index in after and _is_same(part, after[index]) for index, part in before.items()):
        yield Change(Edit.FILL, path, new=[value_of(part) for part in _items(new)])
        return
    for key, part in after.items():
        if key not in before:
            yield Change(Edit.APPEND if is_list else Edit.SET, (*path, key), new=value_of(part))
        elif not _is_same(before[key], part):
            yield Change(Edit.SET, (*path, key), value_of(before[key]), value_of(part))
    for key in before.keys() - after.keys():
        yield Change(Edit.DELETE, (*path, key), value_of(before[key]))
    if isinstance(new.value, dict) and _is_reordered(before, after):
        yield Change(Edit.ORDER, (*path, "__order__"), new=[key for key in after if key != ATTRIBUTES])


def _is_reordered(before: dict[Any, Any], after: dict[Any, Any]) -> bool:
    """Whether setting and deleting keys alone would give another order."""
    expected = [key for key in before | after if key in after and key != ATTRIBUTES]
    return expected != [key for key in after if key != ATTRIBUTES]


def _items(sequence: Node) -> list[object]:
    return [part for index, part in (sequence.parts or {}).items() if index != ATTRIBUTES]


def _as_splice(fill: Change, old: Node) -> Change:
    before, after = _items(old), fill.new

    def common(pairs: Iterable[tuple[object, object]], most: int) -> int:
        return min(next((count for count, pair in enumerate(pairs) if not _is_same(*pair)), most), most)

    start = common(zip(before, after, strict=False), shorter := min(len(before), len(after)))
    kept = common(zip(reversed(before), reversed(after), strict=False), shorter - start)
    return Change(
        Edit.SPLICE, fill.path, new=[start, len(before) - kept, len(before), after[start : len(after) - kept]]
    )


def _is_same(old: object, new: object) -> bool:
    """Whether two parts are one object, or equal and immutable."""
    if old is new or (old := value_of(old)) is (new := value_of(new)):
        return True
    cls = type(old)
    is_immutable = cls in ATOMS or issubclass(cls, classes.SECRETS) or (cls in scalars.BY_CLASS and cls.__hash__)
    return cls is type(new) and bool(is_immutable) and old == new and repr(old) == repr(new)
