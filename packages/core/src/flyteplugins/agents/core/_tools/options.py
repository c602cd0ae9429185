"""The options of `tool`, and how a wrapper carries them."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias, TypedDict

Predicate: TypeAlias = Callable[[dict[str, Any]], bool | Awaitable[bool]]

SOURCE = "__flyte_tool__"


class ToolOptions(TypedDict, total=False):
    """The options of `tool` that mean the same under every SDK.

    Attributes:
        name: By default, the function's.
        description: By default, from the docstring.
        params: The values of the function's `Param[T]` parameters.
        requires_approval: True, or a predicate on the dict of arguments. A call skips approval only if that is False.
        retry_safe: False for a tool that must not run again after an interruption, until an operator says so.
    """

    name: str | None
    description: str | None
    params: Mapping[str, Any] | None
    requires_approval: bool | Predicate
    retry_safe: bool


def take_options(options: dict[str, Any]) -> ToolOptions:
    """Remove our options from the keywords of an adapter's `tool`, which leaves the SDK's."""
    taken: Any = {key: options.pop(key) for key in ToolOptions.__annotations__ if key in options}
    return taken  # type: ignore[no-any-return]


def unwrapped(target: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    if unknown := sorted(options.keys() - ToolOptions.__annotations__.keys()):
        raise TypeError(f"tool() got an unexpected keyword argument {unknown[0]!r}")
    if wrapped := getattr(target, "__dict__", {}).get(SOURCE):
        wrapper, source, earlier = wrapped
        if wrapper is target:  # `functools.wraps` copies the mark to a decorator that must not be skipped.
            target, options = source, earlier | {key: value for key, value in options.items() if value is not None}
    optional = ("name", "description", "params")
    return target, {key: value for key, value in options.items() if value is not None or key not in optional}
