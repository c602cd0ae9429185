"""The options of `tool`, and how to recover them from a function that is already wrapped."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, TypeAlias, TypedDict, get_args

from .._errors import ConfigError

Predicate: TypeAlias = Callable[[dict[str, Any]], bool | Awaitable[bool]]
OnReplay: TypeAlias = Literal["rerun", "skip"]

# The attribute in which a wrapper keeps itself, the function that it wraps, and its options.
SOURCE = "__flyte_tool__"


class ToolOptions(TypedDict, total=False):
    """The options of `tool` that mean the same under every SDK.

    Attributes:
        name: The name that the model sees. By default, the function's name.
        description: The description that the model sees. By default, it comes from the docstring.
        params: The values of the function's `Param[T]` parameters.
        requires_approval: `True` to ask before every call, or a function that gets the dict of arguments. A call skips
            approval only if that function returns `False`.
        retry_safe: `False` if an interrupted call must not run again until an operator has resolved it.
        on_replay: For a tool that puts something in `context=` or `deps=` that cannot be stored. "rerun" says that it
            only loads things, so a replay runs it again. "skip" says that a replay may go on without that change.
    """

    name: str | None
    description: str | None
    params: Mapping[str, Any] | None
    requires_approval: bool | Predicate
    retry_safe: bool
    on_replay: OnReplay | None


def check_on_replay(option: object) -> None:
    if option not in (None, *get_args(OnReplay)):
        raise ConfigError(f'on_replay= takes "rerun" or "skip", not {option!r}.')


def take_options(options: dict[str, Any]) -> ToolOptions:
    """Remove the `ToolOptions` from a dict of keywords, and return them.

    Args:
        options: The keywords given to an adapter's `tool`. Afterwards it holds only those that are meant for the SDK.
    """
    taken: Any = {key: options.pop(key) for key in ToolOptions.__annotations__ if key in options}
    return taken  # type: ignore[no-any-return]


def unwrapped(target: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the original function behind one of our wrappers, with its earlier options merged under the new ones.

    Any other target is returned as it is. Raises `TypeError` for an unknown option.
    """
    if unknown := sorted(options.keys() - ToolOptions.__annotations__.keys()):
        raise TypeError(f"tool() got an unexpected keyword argument {unknown[0]!r}")
    if wrapped := getattr(target, "__dict__", {}).get(SOURCE):
        wrapper, source, earlier = wrapped
        # `functools.wraps` copies the attribute to a user's own decorator, which must not be skipped.
        if wrapper is target:
            target, options = source, earlier | {key: value for key, value in options.items() if value is not None}
    optional = ("name", "description", "params", "on_replay")
    return target, {key: value for key, value in options.items() if value is not None or key not in optional}
