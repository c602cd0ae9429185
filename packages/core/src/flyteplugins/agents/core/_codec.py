"""Values as JSON, and digests of them that hold across processes."""

import dataclasses
import decimal
import hashlib
import json
from collections.abc import Iterator, Mapping, Set
from types import SimpleNamespace
from typing import Any, NewType, TypeAlias, get_origin

import pydantic
import pydantic_core

from ._text import logger

# A recursive alias would be exact, but every reader of a record would need a cast.
Json: TypeAlias = Any

MAX_CHARACTERS = 256 * 2**20
MAX_DEPTH = 100
# Python refuses to write an integer of this size in decimal, or to read one.
HUGE_INTEGER = 10**4300
TOO_DEEP = f"nested deeper than the {MAX_DEPTH} levels that a record holds"

_SCALARS = (str, int, float)
_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_with_sorted_keys = json.JSONEncoder(sort_keys=True).encode


class NotJsonError(TypeError):
    """A value has no JSON form. The message is the type at fault."""


class TooBigError(ValueError):
    """A value is past a limit on records. The message says which, and reads on from "is"."""


def to_json(value: object) -> Json:
    """The JSON shape of a value. Bytes become base64; nothing is pickled or turned into a `repr`."""
    if type(value) is str:
        return value
    culprits = [type(value)]

    def refuse(part: object) -> None:
        culprits.append(type(part))
        raise TypeError

    try:
        return pydantic_core.to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings", fallback=refuse)
    except (TypeError, ValueError) as error:
        raise NotJsonError(culprits[-1].__qualname__) from error


def from_json(value: Json, declared: Any) -> Any:
    """What `to_json` was given, as far as the `declared` type tells. A value that does not fit stays as it is."""
    if declared in (Any, str) or not is_type(declared):
        return value
    try:
        # In a tuple, because a model or a dataclass takes no config from outside.
        adapter = pydantic.TypeAdapter[Any](tuple[declared], config=pydantic.ConfigDict(val_json_bytes="base64"))
        return adapter.validate_python((value,))[0]
    except (pydantic.ValidationError, pydantic.PydanticUserError):
        return value


def is_type(declared: object) -> bool:
    """SDKs also take functions and markers as output types. Pydantic would call the one and trip on the other."""
    is_alias = type(declared).__name__ == "TypeAliasType"
    return isinstance(declared, type | NewType) or is_alias or get_origin(declared) is not None


def is_too_deep(value: Json) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        holders = [part.values() if type(part) is dict else part for part in level if type(part) in (dict, list)]
        if not holders:
            return False
        level = [part for holder in holders for part in holder]
    return True


def serialise(value: Json) -> tuple[str, Json]:
    """A value as JSON text, and the copy of it that reading the text gives. Raises `TooBigError`."""
    try:
        text = dumps(value)
        if len(text) > MAX_CHARACTERS:
            raise TooBigError(f"{len(text):,} characters of JSON, and a record holds up to {MAX_CHARACTERS:,}")
        copy = json.loads(text)
        if text.count("[") + text.count("{") <= MAX_DEPTH or not is_too_deep(copy):
            return text, copy
    except RecursionError:
        pass
    raise TooBigError(TOO_DEEP)


def dumps(value: Json) -> str:
    """Compact JSON that UTF-8 can always hold: a lone surrogate is written as its JSON escape."""
    try:
        text = _compact(value)
    except ValueError:
        text = _compact(_with_huge_integers_as_text(value))
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def _sorted(value: Json) -> str:
    try:
        return _with_sorted_keys(value)
    except ValueError:
        return _with_sorted_keys(_with_huge_integers_as_text(value))


def digits(number: int) -> str:
    """An integer in decimal, however large it is."""
    return str(decimal.Decimal(number))


def _with_huge_integers_as_text(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _with_huge_integers_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_huge_integers_as_text(item) for item in value]
    return digits(value) if isinstance(value, int) and abs(value) >= HUGE_INTEGER else value


def jsonable(obj: Any) -> Any:
    """Convert an SDK object to something that `json.dumps` takes, falling back on `str` for parts that resist."""
    try:
        return pydantic_core.to_jsonable_python(obj, bytes_mode="base64", fallback=_plain)
    except Exception:  # noqa: BLE001 - best effort, and an object's own `to_dict` may raise anything
        logger.debug("A %s has no JSON form, so its text stands in.", type(obj).__qualname__, exc_info=True)
        return str(obj)


def snapshot(value: object) -> Json:
    """A JSON copy of any value, for people to read. A part with no JSON form, or an iterator, shows as its type."""
    try:
        if not _holds_iterator(value):
            return pydantic_core.to_jsonable_python(
                value, bytes_mode="base64", inf_nan_mode="strings", fallback=_type_name
            )
    except Exception:  # noqa: BLE001 - a model's own serialiser may raise anything
        logger.debug("A %s has no JSON form.", type(value).__qualname__, exc_info=True)
    return _type_name(value)


def _type_name(value: object) -> str:
    return f"<{type(value).__qualname__}>"


def _holds_iterator(value: object) -> bool:
    """Serialising an iterator would use it up."""
    if value is None or isinstance(value, _SCALARS):
        return False
    if isinstance(value, pydantic.BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_iterator, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Iterator)


def _plain(obj: object) -> object:
    for name in ("model_dump", "to_json_dict", "to_dict"):
        if callable(convert := getattr(obj, name, None)):
            return convert()
    return str(obj)


def fingerprint(payload: Mapping[str, Any]) -> str:
    """The sha256, in hex, of a request's identifying fields.

    The same in every process: the order of keys and of set members does not count, at any depth, in dataclasses and
    pydantic models too. Anything else that JSON lacks counts as its `str`.
    """
    return hashlib.sha256(_canonical(payload).encode()).hexdigest()


def digest(value: object, length: int = 12) -> str:
    return hashlib.sha256(_canonical(value).encode()).hexdigest()[:length]


def _canonical(value: object) -> str:
    if value is None:  # Each turn digests several empty values, and the encoder is slow to start.
        return "null"
    if type(value) in (list, dict) and not value:
        return str(value)
    return _sorted(_ordered(value))


def _ordered(value: object, inside: tuple[int, ...] = ()) -> Json:
    if value is None or isinstance(value, _SCALARS):
        return value
    if id(value) in inside:
        return "<cycle>"
    inside = (*inside, id(value))
    if type(value) is list:
        return [_ordered(item, inside) for item in value]
    if type(value) is dict or isinstance(value, Mapping):
        return {k if isinstance(k, str) else f"\0{_canonical(k)}": _ordered(v, inside) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_ordered(item, inside) for item in value]
    if isinstance(value, Set):
        return sorted((_ordered(item, inside) for item in value), key=_canonical)
    if isinstance(value, SimpleNamespace):
        return _ordered(vars(value), inside)
    if isinstance(value, pydantic.BaseModel):
        return _ordered(dict(value), inside)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: _ordered(getattr(value, f.name), inside) for f in dataclasses.fields(value)}
    text, address = str(value), f" at {id(value):#x}"
    if address not in text:
        return text
    # A default `repr` holds a memory address, which no other process shares, and hides what the object holds.
    public = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return [text.replace(address, ""), _ordered(public, inside)]
