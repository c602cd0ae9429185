"""What steps return and read, where that is more than plain JSON."""

import copy
import dataclasses
import typing
from collections.abc import Iterator
from typing import Any

import pydantic

from .._codec import Json, dumps, from_json, jsonable
from .._digests import values_digest
from .._errors import UnstorableResultError
from .._run.attempt import Attempt
from .._run.outcome import Outcome
from .._values.classes import has_fields, is_flyte_reference
from .._values.encode import encode
from .._values.packed import pack, unpack
from .._values.plain import is_plain
from .._values.sets import with_sorted_set
from .._values.shape import fit_for_json, replaced
from .change import State, StateDelta, StateReplacement, differs, lasting
from .edits import Snapshot


def to_outcome(attempt: Attempt, name: str, result: object, extra: Json = None) -> Outcome:
    """The outcome that records a result exactly. Even plain JSON is marked as exact, which format 1 never was."""
    if not attempt.options.durable:
        return dataclasses.replace(Outcome.unrecorded(result), extra=extra)
    outcome = Outcome.exact(name, result, extra=extra, warn=attempt.journal is not None)
    return dataclasses.replace(outcome, _exact=outcome._exact or {})


def from_outcome(outcome: Outcome, declared: Any) -> Any:
    """The result that `to_outcome` was given. The declared type serves for format 1, and if a class was renamed."""
    return outcome.value if outcome._exact == {} and not outcome._original else outcome._as_python(declared)


def as_declared(result: object, declared: Any) -> Any:
    """A result that is only the raw material of its declared type, such as a dict for a model, is converted to it."""
    cls = typing.get_origin(declared) or declared
    if is_plain(result):
        return result if is_plain(fitted := from_json(result, declared)) else fitted
    if type(result) is dict and isinstance(cls, type) and has_fields(cls):
        return from_json(result, declared)
    if isinstance(result, Iterator) and cls in (list, tuple, set, frozenset):
        return as_declared(cls(result), declared)
    return result


def as_changes(result: Any) -> object:
    """A step without `writes=` may return its changes as a model or a dataclass. The keys are those of its JSON."""
    if not has_fields(type(result)) or isinstance(result, StateDelta | StateReplacement):
        return result
    if isinstance(result, pydantic.RootModel):
        return result.root
    if not isinstance(result, pydantic.BaseModel):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    cls = type(result)
    keys = {name: field.serialization_alias or name for name, field in cls.model_fields.items()}
    keys |= {name: field.alias or name for name, field in cls.model_computed_fields.items()}
    return {key: getattr(result, name) for name, key in keys.items()} | (result.model_extra or {})


def as_text(value: object) -> str:
    """A value as a template shows it. Sets are sorted, so that a retry in another process sends the same prompt."""
    return value if isinstance(value, str) else dumps(jsonable(replaced(value, _for_template)))


def _for_template(part: object) -> object:
    return with_sorted_set(part) if isinstance(part, set | frozenset) else fit_for_json(part)


class SharedObjects:
    """The objects in a state. Steps share them, and so can edit them in place."""

    def __init__(self) -> None:
        self._known: dict[int, object] = {}  # Holding an object keeps its id from being used again.
        self._given: set[int] = set()

    def add(self, state: State) -> None:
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
        """A digest for each key that holds such an object. One that differs later shows an edit."""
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
    found: list[object] = []

    def note(part: object) -> object:
        if has_fields(type(part)):
            found.append(part)
        return part

    if not is_plain(value):
        replaced(value, note)
    return found


def unshared(updates: dict[str, Any], state: State) -> dict[str, Any]:
    """Copy the updates that share an object with another key, since a replay rebuilds the two apart."""
    objects = {key: _objects_in(value) for key, value in lasting(updates).items()}
    if not any(objects.values()):
        return updates
    references = {id(part): part for parts in objects.values() for part in parts if is_flyte_reference(type(part))}
    others = {id(part) for key, value in state.items() if key not in updates for part in _objects_in(value)}
    shared = {key: updates[key] for key, parts in objects.items() if (others - references.keys()) & set(map(id, parts))}
    storable = {key: value for key, value in shared.items() if not encode(value, key).losses}
    return updates | copy.deepcopy(storable, references)


def unpacked(stored: State) -> dict[str, Any]:
    return {key: unpack(value) for key, value in stored.items()}


def packed(state: State) -> dict[str, Json]:
    """A state in the form in which a memory keeps it."""
    stored = {}
    for key, value in state.items():
        with Outcome.reading(key, value):
            stored[key] = pack(value, f"the state key `{key}`")
    return stored


def has_changed(stored: object, value: object) -> bool:
    try:
        return differs(stored, value)
    except UnstorableResultError:  # The stored value had a secret, which is not there to compare.
        return True
