"""Writes a value with its types. Nothing in the value is consumed or changed."""

import dataclasses
import enum
import functools
import itertools
import sys
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal

import pydantic

from .._codec import HUGE_INTEGER, MAX_DEPTH, Json, dumps, from_json, is_too_deep, to_json
from .._text import logger, printable
from . import classes, scalars
from .shape import holds_iterator

KIND = "$"
_ASTERISKS = "*" * 10
FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str, bool)}


@dataclass(frozen=True)
class Loss:
    """A part of a value that its record does not hold exactly.

    Attributes:
        kind: An "object" is of a type that cannot be stored. For an "inexact" part, a replay gets something like it.
        problem: A sentence that names the part.
        reason: What is wrong with the part, such as "is an iterator".
    """

    kind: Literal["secret", "iterator", "object", "inexact"]
    problem: str
    reason: str


@dataclass
class Encoded:
    """A value as JSON, what that lacks, and the user's classes that rebuilding it needs."""

    json: Json = None
    losses: list[Loss] = field(default_factory=list)
    classes: set[type] = field(default_factory=set)

    def lacks(self, *kinds: str) -> bool:
        return any(loss.kind in kinds for loss in self.losses)

    def warn(self) -> None:
        """Say what the record lacks, while the run still has the whole value."""
        if self.losses:
            more = f" The same goes for {len(self.losses) - 5} more parts." if len(self.losses) > 5 else ""
            effect = " A replay that needs it cannot take it from the record."
            said = " ".join(loss.problem for loss in self.losses[:5])
            logger.warning("%s%s%s", printable(said), more, effect * self.lacks("secret", "iterator", "object"))


def encode(value: object, owner: str) -> Encoded:
    """Write a value. `owner` says what it is, for messages: "the result of `login`"."""
    encoder = Encoder(owner)
    json = encoder.write(value, "")
    # Types add levels. As text, the result fits in a record whenever the value's plain JSON does.
    encoder.result.json = {KIND: "text", "value": dumps(json)} if is_too_deep([[[json]]]) else json
    return encoder.result


class Encoder:
    def __init__(self, owner: str) -> None:
        self.result = Encoded()
        self._owner = owner
        self._inside: set[int] = set()
        self._ids = itertools.count()
        self._objects: dict[int, tuple[object, dict[str, Json]]] = {}

    def write(self, value: Any, path: str) -> Json:
        cls = type(value)
        if value is None or cls in (str, bool, float) or (cls is int and abs(value) < HUGE_INTEGER):
            return value
        if known := self._objects.get(id(value)):
            return {KIND: "same", "id": known[1].setdefault("id", next(self._ids))}
        if id(value) in self._inside or len(self._inside) > MAX_DEPTH:
            return self._missing("object", path, "contains itself or is nested too deep")
        self._inside.add(id(value))
        try:
            return self._write_typed(value, cls, path)
        except Exception as error:  # noqa: BLE001 - the value's own code may raise anything when it is read
            self._objects.pop(id(value), None)
            return self._missing("object", path, f"raised {type(error).__name__} when it was read")
        finally:
            self._inside.remove(id(value))

    def _write_typed(self, value: Any, cls: type, path: str) -> Json:
        if scalar := scalars.BY_CLASS.get(cls):
            return {KIND: cls.__name__, "value": scalar.write(value)}
        if cls in classes.BASES:
            return self._write_builtin(value, cls, path)
        if isinstance(value, enum.Enum):
            member = value.value if isinstance(value, enum.Flag) else value.name
            return {KIND: "enum", "class": self._name(cls), "value": member}
        if isinstance(value, classes.SECRETS):
            content = value._secret_value  # In a replay, `get_secret_value` may raise.
            is_empty = isinstance(content, str | bytes) and not content
            written = self.write(content, path) if is_empty else self._missing("secret", path, "is a secret")
            return {KIND: "secret", "class": classes.name_of(cls), "value": written}
        if isinstance(value, pydantic.BaseModel) and classes.is_flyte_reference(cls):
            return {KIND: "reference", "class": self._name(cls), "value": to_json(value)}
        if classes.has_fields(cls):
            return self._write_object(value, cls, path)
        if isinstance(value, Iterator | AsyncIterator):
            return self._missing("iterator", path, "is an iterator")
        if cls is SimpleNamespace:
            return {KIND: "namespace", "value": self.write(vars(value), path)}
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic) and value.dtype.kind in "biufU":
            return {KIND: "numpy", "dtype": value.dtype.str, "value": self.write(value.item(), path)}
        return self._write_subclass(value, cls, path)

    def _write_builtin(self, value: Any, base: type, path: str) -> Json:
        if issubclass(base, dict):
            return self._write_dict(value, base, path)
        items = [self.write(item, f"{path}[{index}]") for index, item in enumerate(value)]
        if base is list:
            return items
        return {KIND: base.__name__, "value": items} | ({"maxlen": value.maxlen} if base is deque else {})

    def _write_dict(self, value: Any, base: type, path: str) -> Json:
        if base is dict and KIND not in value and all(type(key) is str for key in value):
            return {key: self.write(item, _inner(path, key)) for key, item in value.items()}
        pairs = [[self.write(key, path), self.write(item, _inner(path, key))] for key, item in value.items()]
        written: dict[str, Json] = {KIND: base.__name__, "value": pairs}
        if base is defaultdict and (factory := value.default_factory):
            if factory in FACTORIES.values():
                written["factory"] = factory.__name__
            else:
                written["factory"] = self._missing("object", _inner(path, "default_factory"), "is code")
        return written

    def _write_subclass(self, value: Any, cls: type, path: str) -> Json:
        base = next((base for base in cls.__mro__ if base in classes.BASES or base in scalars.BY_CLASS), None)
        if base is None:
            return self._missing("object", path, f"is a `{cls.__qualname__}`") | {"type": cls.__qualname__}
        if base in (str, int, float):
            content = self.write({str: str.__str__, int: int.__int__, float: float.__float__}[base](value), path)
        elif scalar := scalars.BY_CLASS.get(base):
            content = {KIND: base.__name__, "value": scalar.write(value)}
        else:
            content = self._write_builtin(value, base, path)
        if base in (set, frozenset) and cls.__name__ == base.__name__:  # One that `decode` made to keep an order.
            return content
        # Its attributes are not stored, since a client library's objects keep their credentials there.
        if base in classes.BASES and not getattr(value, "__dict__", None) and _can_make(cls, base):
            return {KIND: "subclass", "class": self._name(cls), "value": content}
        self._lose("inexact", path, f"is a `{cls.__qualname__}`, and a replay gets it as a `{base.__name__}`")
        return content

    def _write_object(self, value: Any, cls: type, path: str) -> Json:
        written: dict[str, Json] = {KIND: "object", "class": self._name(cls)}
        self._objects[id(value)] = value, written  # Holding the value keeps its id from being used again.
        remade: list[str] = []
        for section, attributes in attributes_of(value).items():
            if not attributes:
                continue
            written[section] = {}
            for name, item in attributes.items():
                before = len(self.result.losses)
                written[section][name] = self.write(item, _inner(path, name))
                kinds = {loss.kind for loss in self.result.losses[before:]}
                if kinds and (how := self._remade_by_class(value, name, item, is_secret="secret" in kinds)):
                    del self.result.losses[before:]
                    remade.append(name)
                    if how == "anew":
                        self._lose("inexact", _inner(path, name), "cannot be stored, and a replay makes a new one")
        if remade:
            written |= {"remade": remade, "json": to_json(value)}
        if isinstance(value, pydantic.BaseModel) and (unset := vars(value).keys() - value.model_fields_set):
            written["unset"] = sorted(unset)
        return written

    def _remade_by_class(self, value: Any, name: str, item: object, *, is_secret: bool) -> str | None:
        return _remade_by_class(value, name, item, is_secret=is_secret)

    def _name(self, cls: type) -> str:
        self.result.classes.add(cls)
        return classes.name_of(cls)

    def _missing(self, kind: Any, path: str, why: str) -> Json:
        return {KIND: "missing", "kind": kind, "problem": self._lose(kind, path, why, ", so it is not stored")}

    def _lose(self, kind: Any, path: str, what: str, effect: str = "") -> str:
        part = f"`{path}` in {self._owner}" if path else self._owner[0].upper() + self._owner[1:]
        self.result.losses.append(Loss(kind, f"{part} {what}{effect}.", what))
        return self.result.losses[-1].problem


def attributes_of(value: Any) -> dict[str, dict[str, Any]]:
    """All that a model or a dataclass holds, apart from cached properties."""
    cls = type(value)
    own = {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if not name.startswith("__") and not isinstance(getattr(cls, name, None), functools.cached_property)
    }
    if isinstance(value, pydantic.BaseModel):
        return {"fields": own, "extra": value.__pydantic_extra__ or {}, "private": value.__pydantic_private__ or {}}
    names = [one.name for one in dataclasses.fields(value) if hasattr(value, one.name)]
    return {"fields": {name: getattr(value, name) for name in names} | own}


def _remade_by_class(value: Any, name: str, item: object, *, is_secret: bool) -> Literal["equal", "anew"] | None:
    """Whether validating the object's JSON gives this attribute back, as a custom type's own validator does.

    That holds for a secret only if the class has a serializer that reveals it.
    """
    try:
        if holds_iterator(value) or isinstance(item, Iterator):
            return None
        shape = to_json(value)
        if is_secret and _ASTERISKS in dumps(shape):
            return None
        twin = from_json(shape, type(value))
        if type(twin) is not type(value) or type(again := getattr(twin, name, None)) is not type(item):
            return None
        if isinstance(is_equal := again == item, bool):
            return "equal" if is_equal else None if is_secret else "anew"
        return "equal" if to_json(twin) == shape else "anew"  # An array has no plain answer.
    except Exception:  # noqa: BLE001 - the class's own serializers and validators may raise anything
        return None


def _can_make(cls: type, base: Any) -> bool:
    """A subclass that is written in C may need more than its base's constructor."""
    try:
        base.__new__(cls)
    except TypeError:
        return False
    return True


def _inner(path: str, key: object) -> str:
    if type(key) is not str:
        return f"{path}[{key if type(key) is int and key.bit_length() < 64 else '...'}]"
    return f"{path}.{key}" if path else key
