"""Digests of the values that tell one caller from another: a tool's `params`, a pipeline's state, `deps=`."""

import dataclasses
import hashlib
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Set
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import pydantic

from ._codec import NotJsonError, digest, to_json

T = TypeVar("T")
Digest: TypeAlias = Callable[[Mapping[str, object]], str]

SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)
CREDENTIALS = ("token", "api_key", "apikey", "secret", "secret_key", "password", "authorization", "credentials")
_CREDENTIAL = re.compile(rf"(^|_)({'|'.join(CREDENTIALS)})$")
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[-\s]")


def is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(snake_case(name)))


def snake_case(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower()


def values_digest(values: Mapping[str, object]) -> str:
    """A digest in which a live object, such as a client, counts by its type, and its neighbours by value."""
    return digest({name: steady(value) for name, value in values.items()}, 20)


def format_1_digest(values: Mapping[str, object]) -> str:
    """The digest that format 1 took, in which one live object made the whole value around it count by its type."""

    def whole(value: object) -> object:
        try:
            to_json(steady(value) if _holds_iterator(value) else value)
        except NotJsonError:
            return type(value).__qualname__
        return steady(value)

    return digest({name: whole(value) for name, value in values.items()}, 20)


def in_each_format(spell: Callable[[Digest], T]) -> list[T]:
    """What `spell` makes with `values_digest`, followed by what it made in format 1, if that differs."""
    current, former = spell(values_digest), spell(format_1_digest)
    return [current] if former == current else [current, former]


def steady(value: object, inside: tuple[int, ...] = ()) -> object:
    """A stand-in for a value that is the same in every process, and does not change as a live object is used."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Iterator):  # It has a JSON form, but giving it would use the iterator up.
        return None
    if id(value) in inside:
        return "<cycle>"
    inside = (*inside, id(value))
    if isinstance(value, Mapping):
        return {key: steady(part, inside) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [steady(part, inside) for part in value]
    if (fields := fields_of(value)) is not None:
        return steady(fields, inside)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic):
        return steady(value.item(), inside)
    if _has_json_form(value):
        return value
    if isinstance(value, Set):
        return sorted(digest(steady(part, inside)) for part in value)
    return type(value).__qualname__


def fields_of(value: object) -> dict[str, object] | None:
    """The fields of a pydantic model, a dataclass, an attrs class or a namespace, or `None` for anything else."""
    if isinstance(value, pydantic.BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if attributes := getattr(type(value), "__attrs_attrs__", None):
        return {attribute.name: getattr(value, attribute.name, None) for attribute in attributes}
    return dict(vars(value)) if isinstance(value, SimpleNamespace) else None


def array_digest(value: Any) -> str | None:
    """A digest of a NumPy array, or of a pandas frame or series. `None` for anything else."""
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return digest([value.shape, str(value.dtype), hashlib.sha256(content).hexdigest()])
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        return digest([array_digest(part.to_numpy()) for part in (*value.axes, *columns)])
    return None


def _has_json_form(value: object) -> bool:
    try:
        to_json(value)
    except NotJsonError:
        return False
    return True


def _holds_iterator(value: object, inside: tuple[int, ...] = ()) -> bool:
    parts = value if isinstance(value, Mapping | list | tuple) else fields_of(value)
    if parts is None or id(value) in inside:
        return isinstance(value, Iterator)
    inner = parts.values() if isinstance(parts, Mapping) else parts
    return any(_holds_iterator(part, (*inside, id(value))) for part in inner)
