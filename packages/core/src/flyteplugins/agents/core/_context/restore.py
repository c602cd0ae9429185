"""Makes recorded changes again, in place.

Doing so twice changes nothing more, because a retry may be given the object that the first attempt changed, and the
records of calls that ran side by side can hold the same change.
"""

import contextlib
import re
from collections import deque
from typing import Any

from .._codec import Json
from .._values.decode import decode
from . import kinds
from .record import name_of
from .snapshot import Edit, Path
from .values import ValueReader

_STEP = re.compile(r"\.([^.\[]+)|\[(\d+)\]")


class Restorer:
    """Applies records to one context. Each is `{"changes": ..., "since": ...}`, as `Tracker` made it."""

    def __init__(self, context: object) -> None:
        self._context = context
        # For each list, the items that records have put in it, by the tracker that saw them and their index then.
        self._placed: dict[Path, dict[tuple[int, int], object]] = {}

    def apply(self, keyword: str, record: Json) -> list[str]:
        """Make a record's changes. Return a sentence for each that cannot be made."""
        reader, problems = ValueReader(type(self._context), self._find), []
        for edit, stored_path, stored in record["changes"]:
            path = tuple(decode(stored_path, type(self._context)).value)
            name = name_of(keyword, path)
            reader.present = lambda inner, path=path, name=name: self._find_named(path, inner.removeprefix(name))  # type: ignore[misc]
            value = reader.read(stored)
            try:
                if not reader.problems:
                    self._edit(Edit(edit), path, value, record["since"])
            except (LookupError, TypeError, AttributeError):
                problems.append(f"The context that this attempt was given has no place for `{name}`.")
            problems += [f"`{name}` cannot be restored. {problem}" for problem in reader.problems]
            reader.problems.clear()
        return problems

    def note(self, record: Json) -> None:
        """Take note of a record whose changes were made live."""
        for edit, stored_path, _ in record["changes"]:
            if edit in (Edit.APPEND, Edit.FILL):
                path: Any = tuple(decode(stored_path, type(self._context)).value)
                if edit == Edit.FILL:
                    self._placed.pop(path, None)
                    continue
                with contextlib.suppress(LookupError):  # A call that is still running may have removed it.
                    self._placed.setdefault(path[:-1], {})[record["since"], path[-1]] = self._find(path)

    def _edit(self, edit: Edit, path: Any, value: Any, since: int) -> None:
        if edit is Edit.FILL:
            items = self._find(path)
            items.clear()
            items.extend(value)
            self._placed.pop(path, None)
            return
        owner, key = self._find(path[:-1]), path[-1]
        if edit is Edit.APPEND:
            _place(owner, self._placed.setdefault(path[:-1], {}), (since, key), value)
        elif isinstance(owner, set):
            owner.add(key) if edit is Edit.SET else owner.discard(key)
        elif isinstance(owner, dict):
            owner.__setitem__(key, value) if edit is Edit.SET else owner.pop(key, None)
        elif edit is Edit.SET:
            kinds.set_attribute(owner, key, value)
        else:
            kinds.delete_attribute(owner, key)

    def _find(self, path: Path) -> Any:
        found = self._context
        for key in path:
            found = _part(found, key)
        return found

    def _find_named(self, path: Path, inner: str) -> object:
        """What the context has at `path`, followed by steps such as `.logins[0].token`, or `None`."""
        try:
            return self._find((*path, *(name or int(index) for name, index in _STEP.findall(inner))))
        except (LookupError, TypeError):
            return None


def _part(owner: Any, key: Any) -> object:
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
