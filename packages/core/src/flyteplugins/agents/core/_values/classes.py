"""Names for classes, and finding a class by its name among those that are loaded. A record never causes an import."""

import dataclasses
import functools
import sys
import typing
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import pydantic

SECRETS = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)
# The built-in types whose subclasses can be rebuilt without running any of their code. The most specific comes first.
BASES: tuple[type, ...] = (OrderedDict, defaultdict, dict, list, tuple, set, frozenset, deque, str, int, float, bytes)
# A script has one of these names when it is run, and its file's name when Flyte imports it.
_SCRIPTS = ("__main__", "__mp_main__")


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def has_fields(cls: type) -> bool:
    """Whether a class is a pydantic model or a dataclass."""
    return issubclass(cls, pydantic.BaseModel) or dataclasses.is_dataclass(cls)


def is_flyte_reference(cls: type) -> bool:
    """Whether a class is Flyte's `File`, `Dir` or `DataFrame`, whose JSON says where its content is stored."""
    return any(base.__module__.startswith("flyte.io") for base in cls.__mro__)


def classes_in(declared: Any, found: set[type] | None = None) -> set[type]:
    """The classes that a type mentions, with those of their fields."""
    found = set() if found is None else found
    parts = list(typing.get_args(declared))
    cls = typing.get_origin(declared) or declared
    if isinstance(cls, type) and cls not in found:
        found.add(cls)
        if issubclass(cls, pydantic.BaseModel):
            parts += [field.annotation for field in cls.model_fields.values()]
        elif dataclasses.is_dataclass(cls):
            parts += [field.type for field in dataclasses.fields(cls)]
    for part in parts:
        classes_in(part, found)
    return found


def find(name: str, declared: Any) -> type | None:
    """The loaded class with this name. Of several, one that `declared` mentions wins, and then the newest."""
    module, _, path = name.partition(":")
    mentioned = [cls for cls in classes_in(declared) if cls.__qualname__ == path]
    if found := next((cls for cls in mentioned if cls.__module__ == module), None):
        return found
    attribute = functools.reduce(_own_attribute, path.split("."), sys.modules.get(module))
    if isinstance(attribute, type):
        return attribute
    # A class that was made in a function, or by giving a generic model its arguments, is in no module's namespace.
    loaded = [cls for cls in _loaded() if type.__getattribute__(cls, "__qualname__") == path]
    if same := [cls for cls in loaded if cls.__module__ == module]:
        return same[-1]
    moved = mentioned or [cls for cls in loaded if module in _SCRIPTS or cls.__module__ in _SCRIPTS]
    return moved[0] if len(moved) == 1 else None


def _own_attribute(owner: object, name: str) -> Any:
    """Not `getattr`, with which a module may import something."""
    return getattr(owner, "__dict__", {}).get(name)


def _loaded() -> Iterator[type]:
    pending, seen = deque[type]([object]), set()
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.popleft())
        for cls in subclasses:
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                yield cls
