"""Helpers that read a callable's type annotations."""

import functools
import inspect
import operator
import sys
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, NotRequired, Required

import typing_extensions

from .._errors import ConfigError
from .markers import ExecutionContext, Marker, Task


def declaration(func: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function that has a callable's annotations and docstring, looking through partials and wrappers."""
    while isinstance(func, functools.partial):
        func = func.func
    func = inspect.unwrap(func)
    if inspect.isclass(func):
        return func.__init__
    return func if inspect.isroutine(func) else type(func).__call__


def type_hints(name: str, func: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotations of the tool called `name`. Raises `ConfigError` if one cannot be resolved."""
    try:
        return typing.get_type_hints(declaration(func), include_extras=True)
    except NameError as error:
        raise ConfigError(
            f"The annotations of the tool `{name}` cannot be read: {error}. Define or import that type at module level."
        ) from error


def return_type(func: Callable[..., Any]) -> Any:
    """Return the declared return type of `func`, or `Any` if it has none or the annotation cannot be resolved."""
    try:
        return for_pydantic(type_hints("", func).get("return", Any))
    except ConfigError:
        return Any


def is_union(hint: Any) -> bool:
    return typing.get_origin(hint) in (typing.Union, types.UnionType)


def members(hint: Any) -> list[Any]:
    """Return the members of a union, or a list of the one type, with any `Annotated` metadata removed."""
    if typing.get_origin(hint) is Annotated:
        return members(typing.get_args(hint)[0])
    return [member for part in typing.get_args(hint) for member in members(part)] if is_union(hint) else [hint]


def unmarked(hint: Any) -> tuple[Any, set[Marker]]:
    """Split a type hint into the hint without our markers, and the markers. Markers inside a union count too."""
    if typing.get_origin(hint) is Annotated:
        inner, *metadata = typing.get_args(hint)
        inner, markers = unmarked(inner)
        rest = [item for item in metadata if not isinstance(item, Marker)]
        return Annotated[inner, *rest] if rest else inner, markers | {m for m in metadata if isinstance(m, Marker)}
    if is_union(hint):
        parts, found = zip(*map(unmarked, typing.get_args(hint)), strict=True)
        if markers := set().union(*found):
            return functools.reduce(operator.or_, parts), markers
    return hint, set()


def is_one_of(hint: Any, kinds: tuple[type, ...]) -> bool:
    """Return whether the hint, or a member of its union, is a subclass of one of `kinds`."""
    origins = (typing.get_origin(member) or member for member in members(hint))
    return any(isinstance(origin, type) and issubclass(origin, kinds) for origin in origins)


def runtime_parameters(hints: dict[str, Any]) -> dict[str, type]:
    """Return the parameters whose type is `ExecutionContext` or `Task`, each with that class."""
    kinds = (ExecutionContext, Task)
    return {key: kind for key, hint in hints.items() for kind in kinds if key != "return" and is_one_of(hint, (kind,))}


def required_keys(hint: Any) -> frozenset[str] | None:
    """Return the keys that a `TypedDict` requires, or `None` for any other type."""
    if not typing_extensions.is_typeddict(hint):
        return None
    # With postponed annotations, `__required_keys__` misses `Required` and `NotRequired`.
    kinds = {key: typing.get_origin(kind) for key, kind in _field_types(hint).items()}
    marked = {key for key, kind in kinds.items() if kind is Required}
    return frozenset({key for key in hint.__required_keys__ if kinds.get(key) is not NotRequired} | marked)


def _field_types(hint: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(hint, include_extras=True)
    except NameError:
        return dict.fromkeys(hint.__annotations__, Any)


def for_pydantic(hint: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """Replace each `typing.TypedDict` in a hint with its `typing_extensions` equivalent.

    Before Python 3.12, pydantic accepts only that one. `enclosing` has the classes being converted, to stop a cycle.
    """
    if sys.version_info >= (3, 12):
        return hint
    if typing.is_typeddict(hint):
        if hint in enclosing:
            return dict[str, Any]
        fields = {key: for_pydantic(kind, (*enclosing, hint)) for key, kind in _field_types(hint).items()}
        required = required_keys(hint) or ()
        fields = {key: kind if key in required else NotRequired[kind] for key, kind in fields.items()}
        return typing.cast(Any, typing_extensions.TypedDict)(hint.__name__, fields)
    arguments = typing.get_args(hint)
    rebuilt = tuple(for_pydantic(argument, enclosing) for argument in arguments)
    if all(map(operator.is_, arguments, rebuilt)):
        return hint
    if is_union(hint):
        return functools.reduce(operator.or_, rebuilt)
    return typing.get_origin(hint)[rebuilt if len(rebuilt) > 1 else rebuilt[0]]
