"""Makes recorded changes again, in place."""

import contextlib
from collections import deque
from collections.abc import Callable
from typing import Any

from .._codec import Json
from .._values.decode import decode
from . import kinds
from .changes import Edit
from .snapshot import Path, name_of
from .values import ValueReader


class Restorer:
    """Applies records, as `Tracker` made them, to one context."""

    def __init__(self, context: object) -> None:
        self._context = context
        # For each list, the items that records have put in it, by the tracker that saw them and their index then. The
        # records of calls that ran side by side can hold the same item.
        self._placed: dict[Path, dict[tuple[int, int], object]] = {}

    def apply(self, keyword: str, record: Json, stop: Callable[[Exception], None]) -> list[str]:
        """Make a record's changes. Return a sentence for each that cannot be made."""
        reader, problems, edits = ValueReader(type(self._context), self._find, stop), [], []
        for edit, path, stored in self._changes(record):  # Every path is followed before anything moves.
            value, name = reader.read(stored), name_of(keyword, path)
            problems += [f"`{name}` cannot be restored. {problem}" for problem in reader.problems]
            try:
                if not reader.problems:
                    edits.append((edit, path, self._owner(edit, path, value), value))
            except (LookupError, TypeError):
                problems.append(f"`{name}` cannot be restored, because this attempt was given an object that differs.")
            reader.problems.clear()
        for edit, path, owner, value in edits:
            self._edit(edit, path, owner, value, record["since"])
        return problems

    def note(self, record: Json) -> None:
        """Take note of a record whose changes were made live."""
        for edit, path, _ in self._changes(record):
            if edit in (Edit.FILL, Edit.SPLICE):
                self._placed.pop(path, None)
            elif edit is Edit.APPEND:
                with contextlib.suppress(LookupError):  # It may have moved since.
                    self._placed.setdefault(path[:-1], {})[record["since"], path[-1]] = self._find(path)

    def _changes(self, record: Json) -> list[tuple[Edit, Any, Json]]:
        declared = type(self._context)
        return [(Edit(edit), tuple(decode(path, declared).value), value) for edit, path, value in record["changes"]]

    def _owner(self, edit: Edit, path: Path, value: Any) -> Any:
        """The object that a change is made to. Raises `LookupError` unless it is as the change expects."""
        owner = self._find(path if edit in (Edit.FILL, Edit.SPLICE) else path[:-1])
        if edit in (Edit.SET, Edit.DELETE):
            fits = isinstance(owner, dict | set) or bool(kinds.attributes(owner)) or hasattr(owner, "__dict__")
        elif edit is Edit.ORDER:
            fits = isinstance(owner, dict)
        else:
            fits = isinstance(owner, list | deque) and (edit is not Edit.SPLICE or len(owner) == value[2])
        if not fits:
            raise LookupError(path)
        return owner

    def _edit(self, edit: Edit, path: Any, owner: Any, value: Any, since: int) -> None:
        if edit in (Edit.FILL, Edit.SPLICE):
            items = value if edit is Edit.FILL else [*list(owner)[: value[0]], *value[3], *list(owner)[value[1] :]]
            owner.clear()
            owner.extend(items)
            self._placed.pop(path, None)
        elif edit is Edit.APPEND:
            _place(owner, self._placed.setdefault(path[:-1], {}), (since, path[-1]), value)
        elif edit is Edit.ORDER:
            for key in filter(owner.__contains__, value):
                owner[key] = owner.pop(key)
        elif isinstance(owner, set):
            owner.add(path[-1]) if edit is Edit.SET else owner.discard(path[-1])
        elif isinstance(owner, dict):
            owner.__setitem__(path[-1], value) if edit is Edit.SET else owner.pop(path[-1], None)
        elif edit is Edit.SET:
            kinds.set_attribute(owner, path[-1], value)
        else:
            kinds.delete_attribute(owner, path[-1])

    def _find(self, path: Path) -> Any:
        found = self._context
        for key in path:
            found = _part(found, key)
        return found


def _part(owner: Any, key: Any) -> object:
    if key == kinds.ATTRIBUTES and isinstance(owner, kinds.CONTAINERS) and hasattr(owner, "__dict__"):
        return vars(owner)
    if isinstance(owner, dict):
        if key not in owner:  # A `defaultdict` would add it.
            raise KeyError(key)
        return owner[key]
    return owner[key] if isinstance(owner, list | tuple | deque) else kinds.attributes(owner)[key]


def _place(items: Any, placed: dict[tuple[int, int], object], slot: tuple[int, int], item: object) -> None:
    """Put an item where it was appended, although the items before it may not have been restored yet."""
    index = slot[1]
    if slot in placed and (at := _position(items, placed[slot], index)) is not None:
        items[at] = item
    else:
        later = sum(other > slot for other in placed) if placed and slot < next(reversed(placed)) else 0
        end = max(len(items) - later, 0)
        if index < end and _is_equal(items[index], item):  # A hook has added it again, or an earlier attempt left it.
            item = items[index]
        elif index >= len(items) and not later:
            items.append(item)
        else:
            items.insert(min(index, end), item)
    is_last = not placed or slot >= next(reversed(placed))
    placed[slot] = item
    if not is_last:
        in_order = sorted(placed.items(), key=lambda pair: pair[0])
        placed.clear()
        placed.update(in_order)


def _position(items: Any, item: object, index: int) -> int | None:
    if index < len(items) and items[index] is item:
        return index
    return next((at for at, other in enumerate(items) if other is item), None)


def _is_equal(one: object, other: object) -> bool:
    if type(one) is not type(other):
        return False
    if type(one).__eq__ is object.__eq__:
        one, other = kinds.attributes(one), kinds.attributes(other)
    try:
        return bool(one == other)
    except (TypeError, ValueError):  # It holds an array, which has no plain answer.
        return False
