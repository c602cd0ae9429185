"""Helpers for `S.flatten`, `S.unflatten` and `S.validate`."""

import dataclasses
import inspect
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic

from .change import Change, State, copied, is_scoped


def flattened(nested: Mapping[Any, Any], separator: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each innermost value of a nested dict, with the keys that lead to it joined by `separator`."""
    for key, value in nested.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, separator, f"{prefix}{key}{separator}")
        else:
            yield f"{prefix}{key}", value


def unflattened(state: State, separator: str) -> Change:
    """Return the change that turns each session key containing `separator` into nested dicts."""
    flat = [key for key in state if separator in key and not is_scoped(key)]
    roots = dict.fromkeys(key.partition(separator)[0] for key in flat)
    updates = {root: copied(state[root]) for root in roots if root in state}
    for key in flat:
        value = copied(state[key])
        for segment in reversed(key.split(separator)):
            value = {segment: value}
        _merge(updates, value, key)
    return Change(updates, frozenset(state), frozenset(flat))


def _merge(into: dict[str, Any], more: dict[str, Any], source: str) -> None:
    for key, value in more.items():
        if key not in into:
            into[key] = value
        elif type(into[key]) is dict and type(value) is dict:
            _merge(into[key], value, source)
        else:
            raise ValueError(f"Cannot unflatten {source!r}: {key!r} has another value already.")


def check(cls: type, state: dict[str, Any], *, strict: bool) -> None:
    """Raise an exception unless `cls` can be built from the state, with values of the declared types."""
    if issubclass(cls, pydantic.BaseModel):
        cls.model_validate(state, strict=strict or None)
        return
    parameters = inspect.signature(cls).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    given = {key: value for key, value in state.items() if takes_any or key in parameters}
    hints = typing.get_type_hints(cls if dataclasses.is_dataclass(cls) else cls.__init__, include_extras=True)
    fields: dict[str, Any] = {
        f"p{index}": (hints[key], pydantic.Field(alias=key)) for index, key in enumerate(given) if key in hints
    }
    config = pydantic.ConfigDict(arbitrary_types_allowed=True, strict=strict)
    checked = pydantic.create_model(cls.__name__, __config__=config, **fields).model_validate(given)
    cls(**given | {str(field.alias): getattr(checked, name) for name, field in type(checked).model_fields.items()})
