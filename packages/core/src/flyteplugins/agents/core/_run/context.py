"""Telling one caller's `deps=` or `context=` from another's. Only a digest of each field is stored."""

import contextlib
import datetime
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from .._codec import digest
from .._digests import SECRETS, fields_of, steady

Fields: TypeAlias = dict[str, str]

CONTEXT_KEYWORDS = ("deps", "context", "user_id")
# A field never counts if its name is one of these or ends in one, as `access_token` and `X-Request-Id` do.
IGNORED_NAMES = (
    *("token", "api_key", "apikey", "secret", "secret_key", "password", "authorization", "credentials"),
    *("request_id", "trace_id", "span_id", "correlation_id", "timestamp"),
)
_IGNORED = re.compile(rf"(^|_)({'|'.join(IGNORED_NAMES)})$")
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[-\s]")
_MOST_FIELDS = 64
_DEEPEST = 8
_REMEMBERED_OBJECTS = 128


def field_digests(name: str, value: object) -> Fields:
    """A digest for each field of a value that counts, under names such as `deps.customer.id`."""
    if type(value) is not str and steady(value) == type(value).__qualname__ and hasattr(value, "__dict__"):
        # A plain object inside the context is taken for a client. One that is the context is all there is to go by.
        public = {key: part for key, part in vars(value).items() if not key.startswith("_")}
        return {name: "", **dict(_parts(name, public, 0))}
    return dict(_flatten(name, value, 0))


def ids_digest(values: Mapping[str, object]) -> str | None:
    """A digest of the text and whole numbers among some values, which usually say for whom work is done."""
    ids = dict(_parts("", {name: value for name, value in values.items() if type(value) in (str, int)}, 0))
    return digest(ids) if ids else None


def _flatten(path: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, (*SECRETS, datetime.datetime)):
        return
    if depth > _DEEPEST:
        yield path, digest(steady(value))
    elif (fields := fields_of(value)) is not None:
        yield path, ""
        yield from _parts(path, fields, depth)
    elif isinstance(value, Mapping):
        parts = dict(_parts(path, value, depth))
        if len(parts) > _MOST_FIELDS:
            yield path, digest(parts)
        else:  # Unlike a class's fields, a dict's keys are data.
            yield path, digest(sorted(str(key) for key in value if f"{path}.{key}" in parts))
            yield from parts.items()
    elif isinstance(value, list | tuple):
        yield path, digest([dict(_flatten("", part, depth + 1)) for part in value])
    else:
        yield path, digest(steady(value))


def _parts(path: str, fields: Mapping[str, object], depth: int) -> Iterator[tuple[str, str]]:
    for name, part in list(fields.items()):
        if not _IGNORED.search(_WORD_BREAK.sub("_", str(name)).lower()):
            yield from _flatten(f"{path}.{name}", part, depth + 1)


def differences(recorded: Fields, current: Fields) -> list[str]:
    """The fields that differ. One that a deploy has added to a class, or removed from it, does not."""
    shared = [name for name in recorded.keys() | current.keys() if "." not in name or name in recorded.keys() & current]
    changed = [name for name in shared if recorded.get(name) != current.get(name)]
    return sorted(name for name in changed if not any(other.startswith(f"{name}.") for other in changed))


@dataclass
class _Use:
    """An object that runs are using, or have changed.

    Attributes:
        as_given: Its fields without the runs' changes.
        as_left: Its fields when the last run that used it ended.
    """

    value: object
    as_given: Fields
    as_left: Fields
    runs: int = 0


_uses: OrderedDict[tuple[str, int], _Use] = OrderedDict()
_lock = threading.Lock()


@contextlib.contextmanager
def using(name: str, value: object) -> Iterator[Fields]:
    """Give a run the digests of its context, without what runs' own tools have changed in it.

    A replayed tool changes nothing, so a retry would otherwise find that the next run's context differs.
    """
    key, now = (name, id(value)), field_digests(name, value)
    with _lock:
        use = _uses.setdefault(key, _Use(value, now, now))
        if not use.runs:
            by_caller = {field for field in now.keys() | use.as_left if now.get(field) != use.as_left.get(field)}
            kept = {field: part for field, part in use.as_given.items() if field not in by_caller}
            use.as_given = kept | {field: now[field] for field in by_caller & now.keys()}
        use.runs += 1
        _uses.move_to_end(key)
    try:
        yield use.as_given
    finally:
        left = field_digests(name, value)
        with _lock:
            use.runs, use.as_left = use.runs - 1, left
            if not use.runs and left == use.as_given:
                del _uses[key]
            for old in [old for old, other in _uses.items() if not other.runs][:-_REMEMBERED_OBJECTS]:
                del _uses[old]
