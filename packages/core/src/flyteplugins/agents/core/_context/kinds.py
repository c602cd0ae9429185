"""Which objects in a context are state, and how their parts are read and written."""

import dataclasses
import functools
import inspect
import itertools
import re
import site
import sys
import sysconfig
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import AsyncGenerator, Generator, Iterator
from enum import Enum
from types import SimpleNamespace
from typing import Any

import pydantic

from .._digests import array_digest
from .._values import classes, scalars

CONTAINERS = (dict, list, deque, set)
# The key under which a container of the user's own class has its attributes, beside its items.
ATTRIBUTES = "__dict__"

_STANDARD_HOLDERS = (UserDict, UserList, ChainMap)
_CLOSERS = ("close", "aclose", "__enter__", "__aenter__")
_ARRAYS = ("__array__", "__array_interface__", "__arrow_c_stream__")
_CLIENT_CLASS = re.compile(r"(Client|Connection|Conn|Pool|Engine|Cursor|Logger|Credentials|Token)$")
_PATHS = sysconfig.get_paths()
_LIBRARIES = (_PATHS["stdlib"], _PATHS["purelib"], _PATHS["platlib"], *site.getsitepackages())


@dataclasses.dataclass(frozen=True)
class _Traits:
    """What a class says about its objects.

    Attributes:
        is_client: They are a way to reach something, such as a connection or a lock, and hold no state of a run.
        is_record: It is a model, a dataclass or a namespace.
        is_ordinary: It is any other class that keeps its state in attributes.
    """

    is_client: bool
    has_client_name: bool
    can_be_closed: bool
    is_array: bool
    is_record: bool
    is_ordinary: bool
    is_installed: bool
    slots: list[str]
    cached_properties: set[str]


def _traits_of(value: object) -> _Traits:
    cls: Any = type(value)
    return _traits(cls)


@functools.lru_cache(maxsize=1024)
def _traits(cls: type) -> _Traits:
    members = [member for base in cls.__mro__ for member in vars(base).items()]
    is_array, is_record = any(hasattr(cls, name) for name in _ARRAYS), classes.has_fields(cls) or cls is SimpleNamespace
    is_data = is_array or issubclass(cls, (*CONTAINERS, tuple, Generator, AsyncGenerator)) or cls in scalars.BY_CLASS
    is_standard = package_of(cls) in sys.stdlib_module_names and not issubclass(cls, _STANDARD_HOLDERS)
    is_installed = (getattr(sys.modules.get(cls.__module__), "__file__", None) or "").startswith(_LIBRARIES)
    can_be_closed = not is_data and any(hasattr(cls, name) for name in _CLOSERS)
    is_special = issubclass(cls, (*classes.BASES, *classes.SECRETS, type, Enum, Iterator)) or cls in scalars.BY_CLASS
    has_client_name = bool(_CLIENT_CLASS.search(cls.__name__)) and not is_record
    return _Traits(
        is_client=(has_client_name and not is_data) or (can_be_closed and (is_installed or is_standard)),
        has_client_name=has_client_name,
        can_be_closed=can_be_closed,
        is_array=is_array,
        is_record=is_record and not is_special,
        is_ordinary=not (is_record or is_special or is_array or is_standard),
        is_installed=is_installed and not issubclass(cls, _STANDARD_HOLDERS),
        slots=[name for name, member in members if inspect.ismemberdescriptor(member)],
        cached_properties={name for name, member in members if isinstance(member, functools.cached_property)},
    )


def is_client(value: object, package: str) -> bool:
    """Whether an object is a connection, a lock or the like, which holds no state of a run.

    A `close` method alone does not make a client of a class in the context's own `package`, even if that is installed.
    """
    traits = _traits_of(value)
    return traits.is_client and (traits.has_client_name or not _is_own(value, package))


def _is_own(value: object, package: str) -> bool:
    cls = type(value)
    if package_of(cls) in sys.stdlib_module_names:
        return False
    return not _traits_of(value).is_installed or package_of(cls) == package


def container_attributes(value: object, package: str) -> dict[str, object] | None:
    """The attributes of a container of the user's own class, unless they are its items."""
    found = getattr(value, "__dict__", None) if isinstance(value, CONTAINERS) else None
    return found if found is not None and found is not value and _is_own(value, package) else None


def can_be_closed(value: object) -> bool:
    return _traits_of(value).can_be_closed


def is_ordinary(value: object, package: str) -> bool:
    """Whether an object is of the user's own class, and is no model or dataclass.

    `package` is that of the context's class, since the user's own code may be installed like a library.
    """
    traits = _traits_of(value)
    return traits.is_ordinary and (not traits.is_installed or package_of(type(value)) == package)


def has_attributes(value: object, package: str) -> bool:
    """Whether an object's attributes are watched. The insides of a library's client or ordinary object are not."""
    traits = _traits_of(value)
    if traits.is_installed and is_client(value, package):
        return False
    return traits.is_record or is_ordinary(value, package)


def has_parts(context: object) -> bool:
    """Whether a run's `context=` or `deps=` is an object that tools could keep state in."""
    traits = _traits_of(context)
    if traits.is_client and traits.is_installed:  # It may well be a library's client, given as it is.
        return traits.is_record
    return isinstance(context, (*CONTAINERS, tuple)) or has_attributes(context, package_of(type(context)))


def package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def attributes(value: Any) -> dict[str, object]:
    """All that an object holds, apart from cached properties."""
    traits = _traits_of(value)
    found = {name: getattr(value, name) for name in traits.slots if hasattr(value, name)}
    found |= getattr(value, "__dict__", {})
    if isinstance(value, pydantic.BaseModel):
        found |= (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    return {name: part for name, part in found.items() if name not in traits.cached_properties and name[:2] != "__"}


def set_attribute(owner: Any, name: str, value: object) -> None:
    """Set an attribute where `attributes` finds it. No validator or property runs, since it ran the first time."""
    if name in _traits_of(owner).slots:
        object.__setattr__(owner, name, value)
        return
    _storage(owner, name)[name] = value
    if isinstance(owner, pydantic.BaseModel) and not name.startswith("_"):
        owner.__pydantic_fields_set__.add(name)


def delete_attribute(owner: Any, name: str) -> None:
    if name not in _traits_of(owner).slots:
        _storage(owner, name).pop(name, None)
    elif hasattr(owner, name):
        object.__delattr__(owner, name)


def _storage(owner: Any, name: str) -> dict[str, object]:
    if isinstance(owner, pydantic.BaseModel) and name not in type(owner).model_fields:
        storage = owner.__pydantic_private__ if name in owner.__private_attributes__ else owner.__pydantic_extra__
        if storage is not None:
            return storage
    return vars(owner)  # type: ignore[no-any-return]


def checksum(value: Any) -> object:
    """Something that changes when an array or a table is edited in place, or `None` for any other object."""
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, itertools.count):
        return repr(value)
    return (array_digest(value) or repr(getattr(value, "shape", None))) if _traits_of(value).is_array else None
