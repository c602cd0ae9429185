"""Flyte's files, folders and data frames, which a model may pass on but never make up."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, TypeAlias

import pydantic

from .._codec import MAX_DEPTH, Json, NotJsonError, to_json
from .._errors import ToolError

# Each one's fields, by its kind and location.
References: TypeAlias = dict[str, Json]

_LOCATIONS = {"File": "path", "Dir": "path", "DataFrame": "uri"}


def collect(value: object) -> References:
    """The references in a value that the developer or a tool made. A data frame that is only in memory is stored."""
    found = {}
    for kind, item in _instances(value, set()):
        try:
            fields = to_json(item)
        except NotJsonError:  # Storing the result will say so.
            continue
        if kind == "DataFrame" and item.uri is None:  # Each dump of it would store it again, somewhere else.
            item.uri, item.format = fields["uri"], fields["format"]
        found[f"{kind}:{fields[_LOCATIONS[kind]]}"] = fields
    return found


def verify(value: object, known: Callable[[], References]) -> None:
    """Check the references in a model's arguments, and give each its true name, format and hash."""
    for kind, item in _instances(value, set()):
        location = getattr(item, _LOCATIONS[kind])
        if (fields := known().get(f"{kind}:{location}")) is None:
            raise ToolError(f"The {kind} {location!r} is unknown to this run. Pass one exactly as a tool returned it.")
        for name in ("name", "format", "hash"):
            if name in type(item).model_fields:
                setattr(item, name, fields.get(name))


def _instances(value: object, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Any]]:
    if value is None or isinstance(value, str | bytes | int | float) or id(value) in seen:
        return
    seen.add(id(value))
    parts: Any = ()
    if isinstance(value, pydantic.BaseModel):
        # By name, since importing `DataFrame` is slow.
        kinds = [c.__name__ for c in type(value).__mro__ if c.__module__.startswith("flyte.io")]
        if kind := next((name for name in kinds if name in _LOCATIONS), None):
            yield kind, value
            return
        parts = [part for _, part in value]
    elif isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple | Set | deque):
        parts = value
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    for part in parts if depth < MAX_DEPTH else ():
        yield from _instances(part, seen, depth + 1)
