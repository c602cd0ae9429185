"""A run's `deps=` or `context=` as its caller gave it, without what tools have changed in it."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from .._digests import fields_of
from .fields import Fields, field_digests

CONTEXT_KEYWORDS = ("deps", "context", "user_id")
_REMEMBERED_OBJECTS = 128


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
def using(name: str, value: object, texts_before_call: Mapping[int, Fields] | None = None) -> Iterator[Fields]:
    """Give a run the digests of its context, without what runs' own tools have changed in it.

    A replayed tool changes nothing, so a retry would otherwise find that the next run's context differs. For a run
    within a tool call, a text that the call has set does count, since the call runs again in a retry.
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
        before = (texts_before_call or {}).get(id(value), {})
        set_by_call = (f"{name}.{field}" for field, text in texts_of(value).items() if before.get(field, text) != text)
        yield use.as_given | {field: now[field] for field in set_by_call if field in now}
    finally:
        left = field_digests(name, value)
        with _lock:
            use.runs, use.as_left = use.runs - 1, left
            if not use.runs and left == use.as_given:
                del _uses[key]
            for old in [old for old, other in _uses.items() if not other.runs][:-_REMEMBERED_OBJECTS]:
                del _uses[old]


def texts_of(value: object) -> dict[str, str]:
    """A context's own fields that hold text, or nothing yet."""
    fields = value if isinstance(value, Mapping) else fields_of(value) or getattr(value, "__dict__", {})
    return {name: part or "" for name, part in list(fields.items()) if part is None or type(part) is str}
