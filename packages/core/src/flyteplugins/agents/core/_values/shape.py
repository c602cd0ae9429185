"""The plain JSON of a value, which is what a model or a person is shown."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pydantic

from .._codec import HUGE_INTEGER, MAX_DEPTH, Json, digits, to_json
from .._text import logger
from .classes import SECRETS
from .plain import is_plain

_SEQUENCES = (list, tuple, set, frozenset, deque)


class ReadError(Exception):
    """An iterator in a value raised its `__cause__`."""


def read_shape(value: object) -> tuple[Json, object]:
    """The JSON for a model, which has to be shown the items of any iterator.

    Returns that, and the value with a list in place of each iterator. Raises `ReadError` or `NotJsonError`.
    """
    read: dict[int, list[Any]] = {}

    def items_of(part: object) -> object:
        if not isinstance(part, Iterator):
            return part
        if id(part) not in read:
            try:
                items = list(part)
            except Exception as error:
                raise ReadError from error
            read[id(part)] = replaced(items, items_of)
        return read[id(part)]

    def showable(part: object) -> object:
        # A field that is declared as an iterable expects an iterator again.
        return iter(replaced(items_of(part), fit_for_json)) if isinstance(part, Iterator) else fit_for_json(part)

    shape = to_json(replaced(value, showable))
    return shape, replaced(value, items_of) if read else value


def whole_shape(value: object) -> Any:
    """The JSON of a value, but the parts that JSON would lose stay as they are.

    Those are secrets, huge integers, and keys that are written alike. Raises `NotJsonError`.
    """
    if is_plain(value):
        return value
    if not parts_where(value, _is_lost_in_json):
        return to_json(value)
    return _json_around_losses(pydantic.TypeAdapter[Any](Any).dump_python(value, by_alias=True))


def excluded_fields(value: object) -> list[str]:
    """The fields that the models in a value keep out of their JSON, each as `Class.field`."""
    models = [type(part) for part in parts_where(value, lambda part: isinstance(part, pydantic.BaseModel))]
    found = (f"{cls.__name__}.{name}" for cls in models for name, field in cls.model_fields.items() if field.exclude)
    return list(dict.fromkeys(found))


def _is_lost_in_json(part: object) -> bool:
    return isinstance(part, SECRETS) or (type(part) is int and abs(part) >= HUGE_INTEGER) or _has_clashing_keys(part)


def _json_around_losses(part: Any) -> Any:
    if isinstance(part, dict):
        keeps_keys = _has_clashing_keys(part)
        return {key if keeps_keys else _key_text(key): _json_around_losses(item) for key, item in part.items()}
    if isinstance(part, (*_SEQUENCES, Iterator)):
        return [_json_around_losses(item) for item in part]
    return part if _is_lost_in_json(part) else to_json(part)


def unread_shape(value: object) -> Json:
    """The JSON of a value, in which a part that holds an iterator shows as its type. Raises `NotJsonError`."""
    if not holds_iterator(value):
        return to_json(replaced(value, fit_for_json))
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _type_of(item) if holds_iterator(item) else unread_shape(item) for key, item in value.items()}
    return _type_of(value)


def shown(value: object) -> Json:
    """As `unread_shape`, but a value with no JSON form shows as its type too."""
    if is_plain(value):
        return value
    try:
        return unread_shape(value)
    except Exception:  # noqa: BLE001 - the value's own code may raise anything when it is read
        logger.debug("A %s has no JSON form.", type(value).__qualname__, exc_info=True)
        return _type_of(value)


def _type_of(value: object) -> str:
    return f"<{type(value).__qualname__}>"


def holds_iterator(value: object) -> bool:
    return bool(parts_where(value, lambda part: isinstance(part, Iterator)))


def parts_where(value: object, is_wanted: Callable[[object], bool]) -> list[Any]:
    """Return the wanted parts of a value, innermost first. Text, floats, booleans and `None` are never looked at."""
    found = []

    def note(part: object) -> object:
        if is_wanted(part):
            found.append(part)
        return part

    replaced(value, note)
    return found


def fit_for_json(part: Any) -> object:
    """Change what JSON would refuse or lose: a huge integer, and keys that are written alike, such as 1 and "1"."""
    if type(part) is int and abs(part) >= HUGE_INTEGER:
        return digits(part)
    if isinstance(part, Mapping) and not isinstance(part, dict):
        part = dict(part)
    if not _has_clashing_keys(part):
        return part
    taken, renamed = {key for key in part if type(key) is str}, {}
    for key, item in part.items():
        if type(key) is not str:
            text = _key_text(key)
            while text in taken:
                key = text = f"{text} ({type(key).__name__})"
            taken.add(text)
        renamed[key] = item
    return renamed


def _has_clashing_keys(part: object) -> bool:
    if not isinstance(part, dict) or all(type(key) is str for key in part):
        return False
    return len(set(map(_key_text, part))) < len(part)


def _key_text(key: object) -> str:
    text: str = next(iter(to_json({key: None})))
    return text


def replaced(value: Any, change: Callable[[Any], Any], inside: tuple[int, ...] = ()) -> Any:
    """A value with `change` applied to every part that its JSON shows, innermost first.

    The value itself is left as it is: whatever holds a changed part is copied.
    """
    if value is None or type(value) in (str, float, bool) or id(value) in inside or len(inside) > MAX_DEPTH:
        return value
    parts = _parts(value)
    inside = (*inside, id(value)) if parts else inside
    new = {key: after for key, part in parts.items() if (after := replaced(part, change, inside)) is not part}
    if not new:
        return change(value)
    if isinstance(value, Mapping):
        return change(parts | new)
    if isinstance(value, _SEQUENCES):
        base: Any = next(base for base in _SEQUENCES if isinstance(value, base))
        return change((list if base in (set, frozenset) else base)((parts | new).values()))
    copied = copy.copy(value)
    for name, part in new.items():
        extra = getattr(copied, "__pydantic_extra__", None) or {}
        extra.update({name: part}) if name in extra else object.__setattr__(copied, name, part)
    return change(copied)


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, pydantic.BaseModel):
        names = [name for name, field in type(value).model_fields.items() if not field.exclude and name in vars(value)]
        return {name: vars(value)[name] for name in names} | (value.__pydantic_extra__ or {})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}
