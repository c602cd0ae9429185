"""Values that a `default_factory` makes, such as ids and times, which differ each time the same JSON is validated."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import pydantic

from .._codec import Json, from_json, snapshot

_CONTAINERS = (list, dict, set)


class Difference(NamedTuple):
    """A part of a value that is not as recorded. If it was generated, `restore` puts the recorded one in its place."""

    path: str
    restore: Callable[[], None] | None = None


class _Part(NamedTuple):
    """`key` is where its owner's JSON has it. `assign` is set only for a generated part."""

    key: Any
    value: object
    declared: Any = Any
    assign: Callable[[object], None] | None = None


def differences(
    value: object, now: Json, recorded: Json, *, generated: Collection[str] = (), path: str = ""
) -> list[Difference]:
    """Compare a value, whose JSON is `now`, with its `recorded` JSON. A key that only one of them has is ignored.

    If the value is a dict, `generated` names those of its keys that a `default_factory` fills.
    """
    if now == recorded or (isinstance(value, set | frozenset) and _same_members(now, recorded)):
        return []
    if isinstance(value, pydantic.RootModel):
        return differences(value.root, now, recorded, path=path)
    if isinstance(value, list | tuple) and type(now) is type(recorded) is list and len(now) == len(recorded):
        now, recorded = dict(enumerate(now)), dict(enumerate(recorded))
    if not (type(now) is type(recorded) is dict):
        return [Difference(path)]
    found = []
    for part in _parts(value, now, generated):
        if part.key in now and part.key in recorded:
            where, before = f"{path}.{part.key}".lstrip("."), recorded[part.key]
            inner = differences(part.value, now[part.key], before, path=where)
            restore = None if all(one.restore for one in inner) else _restorer(part, now[part.key], before)
            found += [Difference(where, restore)] if restore else inner
    return found


def _same_members(now: Json, recorded: Json) -> bool:
    return type(now) is type(recorded) is list and sorted(map(repr, now)) == sorted(map(repr, recorded))


def _parts(value: Any, now: Json, generated: Collection[str]) -> Iterator[_Part]:
    def setter(name: str) -> Callable[[object], None]:
        return functools.partial(object.__setattr__, value, name)  # The class may be frozen.

    if isinstance(value, pydantic.BaseModel):
        for name, info in type(value).model_fields.items():
            is_generated = info.default_factory is not None and name not in value.model_fields_set
            key = info.serialization_alias or name
            yield _Part(key, getattr(value, name, None), info.annotation, setter(name) if is_generated else None)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            factory = getattr(field.default, "default_factory", None) or field.default_factory  # Pydantic's `Field`.
            assign = None if factory in (dataclasses.MISSING, *_CONTAINERS) else setter(field.name)
            yield _Part(field.name, getattr(value, field.name, None), field.type, assign)
    elif isinstance(value, dict) and len(value) == len(now):
        for key, (name, item) in zip(now, value.items(), strict=True):
            yield _Part(key, item, assign=functools.partial(value.__setitem__, name) if name in generated else None)
    elif isinstance(value, list | tuple):
        yield from (_Part(index, item) for index, item in enumerate(value))


def _restorer(part: _Part, now: Json, recorded: Json) -> Callable[[], None] | None:
    # With a serializer of its own, the field's JSON may not be its whole value.
    if part.assign is None or snapshot(part.value) != now:
        return None
    for declared in (type(part.value), part.declared):
        rebuilt = from_json(recorded, declared)
        if type(rebuilt) is type(part.value) and snapshot(rebuilt) == recorded and _same_kinds(rebuilt, part.value):
            return functools.partial(part.assign, rebuilt)
    return None


def _same_kinds(rebuilt: Any, value: Any) -> bool:
    """Whether a collection's items have the types that they should. Its JSON fits `list` as well as `list[UUID]`."""
    if isinstance(value, dict):
        return _same_kinds(list(rebuilt.values()), list(value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return set(map(type, rebuilt)) == set(map(type, value))
    return True
