"""Helpers for SDKs that take plain functions as tools."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any, overload

import flyte
import pydantic
from flyte.extend import AsyncFunctionTaskTemplate

from .._errors import ConfigError
from .._flyte.sync import call_any, is_async
from .resolver import attach_tool_resolver
from .task import FunctionTask
from .tool import SOURCE


@overload
def tool(func: Callable[..., Any], name: str | None = None, description: str | None = None) -> Callable[..., Any]: ...
@overload
def tool(
    func: None = None, name: str | None = None, description: str | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def tool(
    func: Callable[..., Any] | None = None, name: str | None = None, description: str | None = None
) -> Callable[..., Any]:
    """Make a tool that any adapter takes, and any SDK that reads a plain function. Bare, with options, or as a call.

    A Flyte task becomes an async function with the task's signature, which runs the task. Any other callable is
    returned as it is, renamed if you ask.
    """
    if func is None:
        return functools.partial(tool, name=name, description=description)
    if not callable(func):
        raise ConfigError(f"A tool is a function, a callable object or a Flyte task, not {func!r}.")
    if not isinstance(func, AsyncFunctionTaskTemplate):
        try:
            return _rename(func, name, description)
        except (AttributeError, TypeError):  # A bound method, say, takes no attributes.
            pass
    wrapper = _wrap_task(func) if isinstance(func, AsyncFunctionTaskTemplate) else _wrap_callable(func)
    _rename(wrapper, name, description)
    vars(wrapper)[SOURCE] = wrapper, func, {"name": name, "description": description}
    return wrapper


def _wrap_callable(target: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await target(*args, **kwargs)

    return functools.wraps(target)(call_async if is_async(target) else call)


def _wrap_task(target: FunctionTask) -> Callable[..., Any]:
    @functools.wraps(target.func)
    async def run(*args: Any, **kwargs: Any) -> Any:
        kwargs = coerce_tool_args(target, target.interface.convert_to_kwargs(*args, **kwargs))
        return await (target.aio(**kwargs) if flyte.ctx() else call_any(target.func, **kwargs))

    attach_tool_resolver(target)
    vars(run)["__wrapped_task__"] = target
    return run


def _rename(func: Callable[..., Any], name: str | None, description: str | None) -> Callable[..., Any]:
    if name:
        func.__name__ = name
    if description:
        func.__doc__ = description
    return func


def coerce_tool_args(task: FunctionTask, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A model's arguments in the types that `task` declares, at any depth, since Flyte refuses `42` for a float.

    Best effort: a bool, a value that does not fit and an argument whose type cannot be read are left as they are.
    """
    try:
        hints = typing.get_type_hints(task.func, include_extras=True)
    except (AttributeError, NameError, TypeError):
        return kwargs
    return {key: _coerce(value, hints[key]) if key in hints else value for key, value in kwargs.items()}


def _coerce(value: Any, hint: Any) -> Any:
    try:
        coerced = pydantic.TypeAdapter(hint).validate_python(value)
    except (pydantic.ValidationError, pydantic.PydanticUserError):
        return value
    return _keep_bools(value, coerced)


def _keep_bools(given: Any, coerced: Any) -> Any:
    if isinstance(given, bool):
        return given
    if isinstance(given, list) and type(coerced) in (list, tuple) and len(given) == len(coerced):
        return type(coerced)(map(_keep_bools, given, coerced))
    if isinstance(given, dict) and isinstance(coerced, dict):
        return {key: _keep_bools(given.get(key), value) for key, value in coerced.items()}
    if isinstance(given, dict) and (isinstance(coerced, pydantic.BaseModel) or dataclasses.is_dataclass(coerced)):
        fields = getattr(coerced, "__dict__", {})
        fields.update(_keep_bools(given, fields))
    return coerced


def task_json_schema(task: FunctionTask) -> dict[str, Any]:
    """The JSON schema of a task's inputs, as Flyte's type engine sees them."""
    return task.json_schema
