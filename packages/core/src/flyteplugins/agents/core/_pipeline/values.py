"""Converts values that are not plain JSON, for a step's record, for a prompt and for memory."""

import dataclasses
import typing
from collections.abc import Iterator
from typing import Any

import pydantic

from .._codec import Json, dumps, from_json, jsonable
from .._errors import UnstorableResultError
from .._run.attempt import Attempt
from .._run.outcome import Outcome
from .._values.classes import has_fields
from .._values.packed import pack, unpack
from .._values.plain import is_plain
from .._values.sets import with_sorted_set
from .._values.shape import fit_for_json, replaced
from .change import State, StateDelta, StateReplacement, differs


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


def unpacked(stored: State) -> dict[str, Any]:
    """The inverse of `packed`."""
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
