"""Keeps a running call's work out of the record of a call beside it. If it is killed, it will do that work again."""

import enum
import numbers
from dataclasses import dataclass, field, replace
from typing import Any

from .changes import Change, Edit, is_within
from .snapshot import Path


@dataclass
class Separated:
    """A record's changes without another call's.

    Attributes:
        tangled: The fields to which both calls added, in a way that cannot be taken apart.
    """

    changes: list[Change]
    tangled: set[Path] = field(default_factory=set)


def without(changes: list[Change], *, theirs: list[Change], ours: list[Change]) -> Separated:
    """Take `theirs` out of `changes`. `ours` are those that the recorded call is known to have made."""
    by_path, tangled = {change.path: change for change in changes}, set()
    our_paths = {change.path for change in ours}
    for their in theirs:
        path = next((their.path[:end] for end in range(len(their.path) + 1) if their.path[:end] in by_path), None)
        if path is None:
            continue
        change = by_path[path]
        is_ours_too = is_within(path, our_paths) or any(is_within(other, {path}) for other in our_paths)
        is_set = change.edit is Edit.SET and path == their.path
        if is_set and all(map(_is_number, (change.new, their.old, their.new))):
            by_path[path] = replace(change, new=change.new - (their.new - their.old))
        elif not is_ours_too and (change.new is their.new or change.edit is Edit.FILL):
            del by_path[path]
        elif change.edit is Edit.FILL or (is_set and _has_grown(their.old, their.new)):
            tangled.add(path)
    return Separated(list(by_path.values()), tangled)


def field_of(change: Change) -> Path:
    """The field that a change is to. An appended item counts as its list."""
    return change.path[:-1] if change.edit is Edit.APPEND else change.path


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Number) and not isinstance(value, bool | enum.Enum)


def _has_grown(old: Any, new: Any) -> bool:
    return (
        isinstance(new, str | bytes | tuple | list) and type(old) is type(new) and new[: len(old)] == old and bool(old)
    )
