"""Core's `tool`, for any adapter and for SDKs that take plain functions as tools."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, overload

import flyte

from .._context.state import ON_REPLAY
from .._errors import ConfigError, ToolError
from .._flyte.private import AsyncFunctionTaskTemplate
from .._flyte.sync import call_any, is_async
from .._run.context_state import note_on_replay
from .._run.lingering import as_part_of_call
from .child import FunctionTask
from .foreign import ForeignTask
from .hints import type_hints
from .options import SOURCE, OnReplay, Predicate, check_on_replay, unwrapped
from .resolver import attach_tool_resolver
from .task_inputs import coerce_tool_args
from .tool import Tool, function_of

_DEFAULTS = {"params": None, "requires_approval": False, "retry_safe": True}


@overload
def tool(
    func: Callable[..., Any],
    name: str | None = None,
    description: str | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    requires_approval: bool | Predicate = False,
    retry_safe: bool = True,
    on_replay: OnReplay | None = None,
) -> Callable[..., Any]: ...
@overload
def tool(
    func: None = None,
    name: str | None = None,
    description: str | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    requires_approval: bool | Predicate = False,
    retry_safe: bool = True,
    on_replay: OnReplay | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def tool(
    func: Callable[..., Any] | None = None,
    name: str | None = None,
    description: str | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    requires_approval: bool | Predicate = False,
    retry_safe: bool = True,
    on_replay: OnReplay | None = None,
) -> Callable[..., Any]:
    """Make a tool that any adapter takes, and any SDK that reads a plain function. Bare, with options, or as a call.

    A Flyte task becomes an async function with the task's signature, which runs the task. Any other callable is
    returned as it is, renamed if you ask. With `params`, `requires_approval` or `retry_safe`, the result is an async
    function of just the model's arguments, which keeps to those options however it is called.
    """
    given: dict[str, Any] = {"params": params, "requires_approval": requires_approval, "retry_safe": retry_safe}
    options = {key: value for key, value in given.items() if value is not _DEFAULTS[key]}
    plain = {"name": name, "description": description, "on_replay": on_replay}
    check_on_replay(on_replay)
    if func is None:
        return functools.partial(tool, **plain, **options)
    if options or ForeignTask.is_one(func):
        return _guarded(func, plain | options)
    source, merged = unwrapped(func, plain)
    if source is not func and any(plain.values()):
        return tool(source, **merged)
    if not callable(func):
        raise ConfigError(f"A tool is a function, a callable object or a Flyte task, not {func!r}.")
    if not (on_replay or isinstance(func, AsyncFunctionTaskTemplate)):
        try:
            return _rename(func, name, description)
        except (AttributeError, TypeError):  # A bound method, say, takes no attributes.
            pass
    wrapper = _wrap_task(func) if isinstance(func, AsyncFunctionTaskTemplate) else _wrap_callable(func, on_replay)
    _rename(wrapper, name, description)
    vars(wrapper).update({SOURCE: (wrapper, func, plain), ON_REPLAY: on_replay})
    return wrapper


def for_python(made: Tool) -> Tool:
    """Mark a tool that no model calls, so that its results are handed on as they are."""
    made._body.for_python = True
    if made._foreign:
        made._foreign.for_python = True
    return made


def _guarded(target: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    target, options = unwrapped(target, options)
    made = for_python(Tool(target, **options))
    func = function_of(made)
    if next(iter(made.parameters["properties"]), None) in ("self", "cls"):
        raise ConfigError(f"`{made.name}` is a method. Give these options to the bound one: tool(it.{made.name}, ...).")
    hints = type_hints(made.name, func)
    parameters = [
        parameter.replace(annotation=hints.get(key, parameter.empty))
        for key, parameter in inspect.signature(func).parameters.items()
        if key in made.parameters["properties"]
    ]
    signature = inspect.Signature(parameters, return_annotation=made.returns)

    async def run(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        with as_part_of_call():
            outcome = await made.invoke(
                {key: list(it) if isinstance(it, Iterator) else it for key, it in given.items()}
            )
        if outcome.failed:
            raise ToolError(outcome.text)
        return outcome._as_python(made.returns)

    run.__annotations__ = {key: hints[key] for key in signature.parameters if key in hints} | {"return": made.returns}
    run.__name__, run.__qualname__, run.__doc__ = made.name, made.name, made.description
    vars(run).update({"__signature__": signature, SOURCE: (run, target, options), ON_REPLAY: options.get("on_replay")})
    made.expose(run)
    return run


def _wrap_callable(target: Callable[..., Any], on_replay: OnReplay | None) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        note_on_replay(getattr(wrapper, "__name__", ""), on_replay)
        return target(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    wrapper = functools.wraps(target)(call_async if is_async(target) else call)
    return wrapper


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
