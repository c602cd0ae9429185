"""The objects that a pipeline's steps share through the state, and how an edit in place to one is noticed."""

import copy
from typing import Any

from .._digests import values_digest
from .._values.classes import has_fields, is_flyte_reference
from .._values.encode import encode
from .._values.plain import is_plain
from .._values.shape import parts_where
from .change import State, lasting
from .edits import Snapshot


class SharedObjects:
    """The objects in a state. Steps share them, and so can edit them in place."""

    def __init__(self) -> None:
        self._known: dict[int, object] = {}  # Holding an object keeps its id from being used again.
        self._given: set[int] = set()

    def add(self, state: State) -> None:
        """Start to watch the values of a state that are not plain JSON."""
        self._known |= {id(value): value for value in lasting(state).values() if not is_plain(value)}

    def add_given(self, state: State) -> None:
        """Add the objects that the caller passed. A retry gets them from the caller again, as they were at first."""
        self._given |= {id(value) for value in state.values() if not is_plain(value)} - self._known.keys()
        self.add(state)

    def _edited(self, state: State, before: dict[str, str]) -> list[str]:
        """The keys whose objects have changed since `digests` gave `before`, and that are to be recorded."""
        changed = [key for key, now in self.digests(state).items() if now != before.get(key, now)]
        return [key for key in changed if id(state[key]) not in self._given or _is_storable(state[key])]

    def edits(self, state: State, read: State, before: dict[str, str]) -> dict[str, Any]:
        """Every key of the state that holds one of the objects in `read` that have been edited, with its value."""
        edited = {id(read[key]) for key in self._edited(read, before)}
        return {key: value for key, value in lasting(state).items() if id(value) in edited}

    def snapshots(self, state: State) -> dict[str, Snapshot]:
        """The caller's objects, each under one of its keys, as they are now."""
        given = {id(value): key for key, value in lasting(state).items() if id(value) in self._given}
        return {key: Snapshot(state[key]) for key in given.values()}

    def digests(self, state: State) -> dict[str, str]:
        """A digest for each key that holds a known object. If a digest differs later, its object was edited."""
        return {key: _contents(value) for key, value in lasting(state).items() if id(value) in self._known}


def _is_storable(value: object) -> bool:
    return not encode(value, "a state key").losses


def _contents(value: object) -> str:
    """A digest that also covers plain data in a model's private attributes, and in those of an ordinary object."""
    hidden = [getattr(part, "__pydantic_private__", None) or {} for part in _objects_in(value)]
    if not has_fields(type(value)):
        hidden.append({name: item for name, item in getattr(value, "__dict__", {}).items() if name[:1] != "_"})
    return values_digest(
        {"value": value, "hidden": [item for one in hidden for item in one.values() if is_plain(item)]}
    )


def _objects_in(value: object) -> list[object]:
    """The models and dataclasses in a value, at any depth."""
    return [] if is_plain(value) else parts_where(value, lambda part: has_fields(type(part)))


def unshared(updates: dict[str, Any], state: State) -> dict[str, Any]:
    """Copy the updates that share an object with another key, since a replay rebuilds the two apart."""
    objects = {key: _objects_in(value) for key, value in lasting(updates).items()}
    if not any(objects.values()):
        return updates
    references = {id(part): part for parts in objects.values() for part in parts if is_flyte_reference(type(part))}
    others = {id(part) for key, value in state.items() if key not in updates for part in _objects_in(value)}
    shared = {key: updates[key] for key, parts in objects.items() if (others - references.keys()) & set(map(id, parts))}
    storable = {key: value for key, value in shared.items() if _is_storable(value)}
    return updates | copy.deepcopy(storable, references)
