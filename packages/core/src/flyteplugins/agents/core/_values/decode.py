"""Rebuilds a value that `encode` wrote. Classes are only looked up, and their constructors do not run."""

import dataclasses
import enum
import json
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import pydantic

from .._codec import Json, from_json
from . import classes, scalars
from .encode import FACTORIES, KIND
from .missing import Missing, MissingIterator, MissingSecret

_MISSING = {"secret": MissingSecret, "iterator": MissingIterator, "object": Missing}
_BASES = {base.__name__: base for base in classes.BASES}
_SECTIONS = ("fields", "extra", "private")
_NO_DEFAULT = pydantic.PrivateAttr().default


@dataclass(frozen=True)
class Decoded:
    """A rebuilt value.

    Attributes:
        problems: A sentence for each part whose class is gone or has changed. Such a part is a `Missing`.
        lacks: For each kind of part that was never stored, as `Loss` names them, a sentence about the first one.
    """

    value: Any
    problems: list[str]
    lacks: dict[str, str]


def decode(written: Json, declared: Any = Any, *, keep_order: bool = False) -> Decoded:
    """Rebuild a value.

    Args:
        written: What `encode` gave.
        declared: The type that the value is expected to have. It tells classes of the same name apart.
        keep_order: Have each set list its members in the order in which it first did, because a model saw that.
    """
    decoder = Decoder(declared, keep_order=keep_order)
    return Decoded(decoder.read(written), decoder.problems, decoder.lacks)


class Decoder:
    def __init__(self, declared: Any, *, keep_order: bool) -> None:
        self.problems: list[str] = []
        self.lacks: dict[str, str] = {}
        self._declared = declared
        self._keep_order = keep_order
        self._classes: dict[str, type | None] = {}
        self._objects: dict[int, object] = {}

    def read(self, written: Json) -> Any:
        if type(written) is list:
            return [self.read(item) for item in written]
        if type(written) is not dict:
            return written
        if KIND not in written:
            return {key: self.read(item) for key, item in written.items()}
        try:
            return self._read_typed(written[KIND], written)
        except Exception as error:  # noqa: BLE001 - a class that has changed since may raise anything
            name = written.get("class", written[KIND])
            self.problems.append(f"A recorded `{name}` cannot be rebuilt ({type(error).__name__}: {error}).")
            return Missing(self.problems[-1])

    def _read_typed(self, kind: str, written: Json) -> object:
        content = written.get("value")
        if scalar := scalars.BY_NAME.get(kind):
            return scalar.read(content)
        if base := _BASES.get(kind):
            return self._read_builtin(base, written)
        match kind:
            case "text":
                return self.read(json.loads(content))
            case "missing":
                self.lacks.setdefault(written["kind"], written["problem"])
                missing = _MISSING[written["kind"]]
                # A digest counts a live object by the name of its type, and must be the same in a replay.
                return (type(written["type"], (missing,), {}) if "type" in written else missing)(written["problem"])
            case "same":
                return self._objects[written["id"]]
            case "namespace":
                return SimpleNamespace(**self.read(content))
            case "numpy":
                return sys.modules["numpy"].dtype(written["dtype"]).type(self.read(content))
            case "enum":
                cls = self._class(written, enum.Enum)
                return cls(content) if issubclass(cls, enum.Flag) else cls[content]
            case "secret":
                secret = object.__new__(self._class(written, classes.SECRETS))
                secret._secret_value = self.read(content)
                if isinstance(secret._secret_value, MissingSecret):
                    secret.get_secret_value = secret._secret_value.get_secret_value
                return secret
            case "reference":
                return self._class(written, pydantic.BaseModel).model_validate(content)
            case "subclass":
                return _as_subclass(self._class(written, classes.BASES), self.read(content))
            case "object":
                return self._read_object(written)
        raise ValueError("a later release wrote it")

    def _read_builtin(self, base: Any, written: Json) -> object:
        items = self.read(written["value"])
        if base is deque:
            return deque(items, written["maxlen"])
        if base is defaultdict:
            factory = self.read(written.get("factory"))
            return defaultdict(FACTORIES[factory] if isinstance(factory, str) else factory, items)
        made = base(items)
        if self._keep_order and base in (set, frozenset) and list(made) != items:
            return ordered_set(base, items)
        return made

    def _read_object(self, written: Json) -> object:
        try:
            cls = self._class(written, object)
        except LookupError:
            # Its parts may be shared with other objects, and any that they lack rules out using the plain JSON.
            self.read([list(written.get(section, {}).values()) for section in _SECTIONS])
            raise
        if not classes.has_fields(cls):
            raise TypeError("it is neither a pydantic model nor a dataclass")
        made = object.__new__(cls)
        if "id" in written:
            self._objects[written["id"]] = made
        twin = from_json(written["json"], cls) if "remade" in written else None
        fields, extra, private = (
            {
                name: getattr(twin, name) if name in written.get("remade", ()) else self.read(item)
                for name, item in written.get(section, {}).items()
            }
            for section in _SECTIONS
        )
        if isinstance(made, pydantic.BaseModel):
            _fill_model(made, fields, extra, private, written.get("unset", ()))
        else:
            _fill_dataclass(made, fields)
        return made

    def _class(self, written: Json, expected: type | tuple[type, ...]) -> Any:
        if (name := written["class"]) not in self._classes:
            self._classes[name] = classes.find(name, self._declared)
        if (cls := self._classes[name]) is None:
            raise LookupError("no such class is loaded; import it before the run starts")
        if not issubclass(cls, expected):
            raise TypeError("it is now another kind of class")
        return cls


def _fill_model(
    model: pydantic.BaseModel,
    fields: dict[str, Any],
    extra: dict[str, Any],
    private: dict[str, Any],
    unset: Iterable[str],
) -> None:
    cls = type(model)
    given = (fields.keys() & cls.model_fields.keys()) - set(unset) | extra.keys()
    for name, field in cls.model_fields.items():  # The class may have gained a field since.
        if name not in fields and not field.is_required():
            fields[name] = field.get_default(call_default_factory=True, validated_data=fields)
        elif name not in fields:
            raise ValueError(f"it has no value for `{name}`")
    for name, attribute in cls.__private_attributes__.items():
        if name not in private and attribute.default_factory is None and attribute.default is not _NO_DEFAULT:
            private[name] = attribute.get_default()
    state = {
        "__dict__": fields,
        "__pydantic_fields_set__": given,
        "__pydantic_extra__": extra if cls.model_config.get("extra") == "allow" else None,
        "__pydantic_private__": private if cls.__private_attributes__ else None,
    }
    for name, value in state.items():
        object.__setattr__(model, name, value)


def _fill_dataclass(made: Any, fields: dict[str, Any]) -> None:
    for field in dataclasses.fields(made):  # The class may have gained a field since.
        if field.name in fields:
            continue
        if field.default_factory is not dataclasses.MISSING:
            fields[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            fields[field.name] = field.default
        elif field.init:
            raise ValueError(f"it has no value for `{field.name}`")
    for name, value in fields.items():
        object.__setattr__(made, name, value)


def _as_subclass(cls: type, content: Any) -> object:
    base: Any = next(base for base in cls.__mro__ if base in classes.BASES)
    if base in (str, int, float, bytes, tuple, frozenset):
        return base.__new__(cls, content)
    made = base.__new__(cls)
    if base is defaultdict:
        base.__init__(made, content.default_factory, content)
    elif base is deque:
        base.__init__(made, content, content.maxlen)
    elif base is OrderedDict:
        for key, item in content.items():
            base.__setitem__(made, key, item)
    else:
        base.__init__(made, content)
    return made


def ordered_set(base: Any, items: list[Any]) -> object:
    """A set that lists `items` first and in this order. The order of an ordinary set differs between processes."""
    places = {item: place for place, item in enumerate(items)}

    def members(self: Any) -> Iterator[Any]:
        return iter(sorted(base.__iter__(self), key=lambda item: places.get(item, len(places))))

    def text(self: Any) -> str:
        listed = f"{{{repr(list(self))[1:-1]}}}"
        return (listed if base is set else f"frozenset({listed})") if self else repr(base())

    return type(base.__name__, (base,), {"__iter__": members, "__repr__": text, "__slots__": ()})(items)
