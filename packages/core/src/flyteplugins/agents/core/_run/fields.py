"""Digests of the fields of a caller's objects, which tell one caller from another. No value is stored."""

import datetime
import inspect
import itertools
import json
import re
import tempfile
import threading
import uuid
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath
from typing import TypeAlias

from .._codec import digest
from .._digests import CREDENTIALS, SECRETS, fields_of, snake_case, steady

Fields: TypeAlias = dict[str, str]

# A field never counts if its name is one of these or ends in one, as `access_token` and `X-Request-Id` do.
IGNORED_NAMES = (*CREDENTIALS, "request_id", "trace_id", "span_id", "correlation_id", "timestamp", "attempt")
_IGNORED = re.compile(rf"(^|_)({'|'.join(IGNORED_NAMES)})$")
_ID_NAME = re.compile(r"(^|_)(id|name|email|tenant|customer|user|account)$")
_ID_TYPES = (str, int, uuid.UUID, datetime.date)
_ANY = "*"
_MOST_ITEMS = 64
_MOST_OBJECTS = 256
_DEEPEST = 8
_REMEMBERED_LISTS = 128

_lengths: OrderedDict[int, tuple[object, int]] = OrderedDict()  # Holding a list keeps its id from being used again.
_lock = threading.Lock()


def field_digests(name: str, value: object) -> Fields:
    """A digest for each field of a value that counts, under names such as `deps.customer.id`."""
    if fields_of(value) is None and not isinstance(value, Collection) and steady(value) == type(value).__qualname__:
        # A plain object inside the context is taken for a client. One that is the context is all there is to go by.
        return {name: "", **dict(_parts(name, _attributes(value), 0, {id(value)}))}
    return dict(_flatten(name, value, 0, set()))


def differences(recorded: Fields, current: Fields) -> list[str]:
    """The fields that differ. One that a deploy has added to a class, or removed from it, does not."""
    shared = {name for name in recorded.keys() | current if "." not in name or (name in recorded and name in current)}
    changed = {name for name in shared if recorded.get(name) != current.get(name)}
    changed -= {name for name in changed if _ANY in (recorded.get(name), current.get(name))}
    # An object that has both lost and gained fields is of another class.
    changed |= _owners(recorded.keys() - current) & _owners(current.keys() - recorded) & shared
    return sorted(name for name in changed if not any(other.startswith(f"{name}.") for other in changed))


def ids_digest(values: Mapping[str, object]) -> str | None:
    """A digest of those values that usually say for whom work is done. Flags, logs and scratch folders do not."""
    ids = dict(_parts("", _ids_among(values), 0, set()))
    for name, value in values.items():
        if parts := value if isinstance(value, Mapping) else fields_of(value):
            named = {key: part for key, part in list(parts.items()) if _ID_NAME.search(str(key))}
            ids |= _parts(name, _ids_among(named), 1, set())
    return digest(ids) if ids else None


def object_ids_digest(value: object) -> str | None:
    """As `ids_digest`, for the object of a method. A number there is a counter, unless its name says otherwise."""
    attributes = (fields_of(value) or _attributes(value)).items()
    return ids_digest({name: part for name, part in attributes if type(part) is not int or _ID_NAME.search(name)})


def _owners(names: Collection[str]) -> set[str]:
    return {name.rpartition(".")[0] for name in names}


def _attributes(value: object) -> dict[str, object]:
    """An object's public attributes or, if it has none, the ids among its private ones."""
    members = (member for cls in type(value).__mro__ for member in vars(cls).items())
    found = {name: getattr(value, name, None) for name, member in members if inspect.ismemberdescriptor(member)}
    found |= getattr(value, "__dict__", {})
    return {name: part for name, part in found.items() if not name.startswith("_")} or _ids_among(found)


def _ids_among(values: Mapping[str, object]) -> dict[str, object]:
    scratch = str(PurePath(tempfile.gettempdir(), tempfile.gettempprefix()))
    ids = {name: value for name, value in values.items() if type(value) in _ID_TYPES or isinstance(value, PurePath)}
    return {name: value for name, value in ids.items() if type(value) is int or not str(value).startswith(scratch)}


def _flatten(path: str, value: object, depth: int, seen: set[int]) -> Iterator[tuple[str, str]]:
    """`seen` holds the objects that have been visited, so that the work is bounded for a large or cyclic graph."""
    if isinstance(value, (*SECRETS, datetime.datetime)):
        return
    fields = fields_of(value)
    if isinstance(value, list | set) and depth <= 2 and _has_grown(value):
        yield path, _ANY
    elif fields is None and not isinstance(value, Mapping | list | tuple):
        yield path, digest(steady(value))
    elif id(value) in seen or len(seen) > _MOST_OBJECTS or depth > _DEEPEST:
        yield path, ""
    else:
        seen.add(id(value))
        if fields is None:
            yield from _flatten_collection(path, value, depth, seen)  # type: ignore[arg-type]
        else:
            yield from [(path, ""), *_parts(path, fields, depth, seen)]


def _flatten_collection(path: str, value: Collection[object], depth: int, seen: set[int]) -> Iterator[tuple[str, str]]:
    is_large = len(value) > _MOST_ITEMS
    if is_large and (text := _as_plain_json(value)):
        yield path, digest(text)
    elif not isinstance(value, Mapping):
        items = [dict(_flatten("", part, depth + 1, seen)) for part in itertools.islice(value, _MOST_OBJECTS)]
        yield path, digest([len(value), items])
    elif is_large:
        first = dict(itertools.islice(value.items(), _MOST_OBJECTS))
        yield path, digest([len(value), dict(_parts(path, first, depth, seen))])
    else:  # Unlike a class's fields, a dict's keys are data.
        parts = dict(_parts(path, value, depth, seen))
        yield path, digest(sorted(str(key) for key in value if f"{path}.{key}" in parts))
        yield from parts.items()


def _as_plain_json(value: object) -> str | None:
    try:
        return json.dumps(value, sort_keys=True)
    except (TypeError, ValueError, RecursionError):
        return None


def _parts(path: str, fields: Mapping[str, object], depth: int, seen: set[int]) -> Iterator[tuple[str, str]]:
    for name, part in list(fields.items()):
        if not _IGNORED.search(snake_case(str(name))):
            # Each outermost field has its own allowance, so that a large one cannot hide its neighbours.
            yield from _flatten(f"{path}.{name}", part, depth + 1, seen if depth else set(seen))


def _has_grown(value: list[object] | set[object]) -> bool:
    """Whether a list has gained items since a run last had it. It is then a log, which a replay would not fill."""
    with _lock:
        _, length = _lengths.setdefault(id(value), (value, len(value)))
        _lengths.move_to_end(id(value))
        if len(_lengths) > _REMEMBERED_LISTS:
            _lengths.popitem(last=False)
    return len(value) > length
