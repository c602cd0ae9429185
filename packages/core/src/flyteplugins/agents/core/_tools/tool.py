"""A tool, as an adapter sees it."""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import flyte
from flyte.extend import AsyncFunctionTaskTemplate, TaskTemplate

from .._codec import Json
from .._errors import ConfigError
from .._run.outcome import Outcome
from .body import BodyError, class_path, run_body
from .resolver import as_tool_task, attach_tool_resolver
from .signature import ArgumentError, Signature
from .task import FunctionTask, run_task

_SAFE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
SOURCE = "__flyte_tool__"


class Tool:
    """A function, a callable object or a Flyte task, with the name and schema that a model is shown.

    Args:
        target: What to call. A wrapper made by core's `tool` stands for what it wraps, with its options.
        name: By default, the function's.
        description: By default, from the docstring.
        docstring: False to ignore the docstring, or its style ("google", "numpy", "sphinx") to skip detecting that.
        context_types: The SDK's run-context classes. A parameter of one is hidden, and filled by `invoke`.
        model_errors: The SDK's exceptions that are meant for the model. A task that raises one is not retried.
    """

    def __init__(
        self,
        target: Any,
        *,
        name: str | None = None,
        description: str | None = None,
        docstring: bool | str = True,
        context_types: tuple[type, ...] = (),
        model_errors: tuple[type[Exception], ...] = (),
    ) -> None:
        if wrapped := getattr(target, "__dict__", {}).get(SOURCE):
            wrapper, source, options = wrapped
            if wrapper is target:  # `functools.wraps` copies the mark to a decorator that must not be skipped.
                target, name, description = source, name or options["name"], description or options["description"]
        self.task: FunctionTask | None = target if isinstance(target, AsyncFunctionTaskTemplate) else None
        self._func = _function(target)
        self.name = _valid_name(name or _default_name(self._func))
        self._signature = Signature(self.name, self._func, context_types, docstring)
        self.description = self._signature.description if description is None else description
        self.parameters: dict[str, Json] = self._signature.schema
        self._model_errors = frozenset(map(class_path, model_errors))
        if self.task and self._signature.context_parameters:
            raise ConfigError(
                f"The task `{self.name}` takes the SDK's context as `{self._signature.context_parameters[0]}`, which "
                "cannot travel to a task's process. Make the tool a plain function, or drop the parameter."
            )

    @property
    def returns(self) -> Any:
        """The declared return type."""
        return self._signature.returns

    def expose(self, native: object) -> None:
        """Let a worker find this tool's task behind `native`, the SDK tool that takes its name in the module."""
        if self.task:
            attach_tool_resolver(self.task)
            vars(native)["__wrapped_task__"] = self.task

    def arguments(self, args: Json) -> dict[str, Any]:
        """The model's arguments as the function gets them. Raises `ToolError` if they do not fit."""
        return self._signature.bind(args)

    async def invoke(
        self,
        args: Json,
        *,
        context: object = None,
        on_error: Callable[[Exception], Awaitable[str | None]] | None = None,
    ) -> Outcome:
        """Validate the model's arguments and run the tool, as a child action if it is a task and we are in one.

        Bad arguments and an exception from the body become a failed outcome, worded by `on_error` if it gives text.
        """
        try:
            kwargs = self._signature.bind(args) | dict.fromkeys(self._signature.context_parameters, context)
            if self._child and flyte.ctx():
                return await run_task(self.name, self._child, kwargs, self._model_errors)
            return await run_body(self.name, self._func, kwargs, self._model_errors)
        except (ArgumentError, BodyError) as error:
            text, cause = str(error), error.cause if isinstance(error, BodyError) else error
        worded = await on_error(cause) if on_error else None
        return Outcome(value=text if worded is None else worded, failed=True)

    @functools.cached_property
    def _child(self) -> FunctionTask | None:
        return self.task and as_tool_task(self.task)


def check_names(names: Iterable[str]) -> None:
    """Refuse an agent whose tools cannot be told apart."""
    seen = set()
    for name in names:
        if name in seen:
            raise ConfigError(f"Two tools are called `{name}`. Rename one with tool(..., name=).")
        seen.add(name)


def _function(target: Any) -> Callable[..., Any]:
    if isinstance(target, AsyncFunctionTaskTemplate):
        return target.func  # type: ignore[no-any-return]
    if isinstance(target, TaskTemplate) or type(target).__name__ == "LazyEntity":
        raise ConfigError(
            f"A {type(target).__name__} cannot be a tool yet. Call it from a function or an @env.task, and pass that."
        )
    if not callable(target):
        raise ConfigError(f"A tool is a function, a callable object or a Flyte task, not {target!r}.")
    if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
        raise ConfigError(f"The tool `{target.__name__}` yields. Have it return its whole result.")
    return target  # type: ignore[no-any-return]


def _default_name(func: Callable[..., Any]) -> str:
    while isinstance(func, functools.partial) and not hasattr(func, "__name__"):
        func = func.func
    return getattr(func, "__name__", type(func).__name__)


def _valid_name(name: str) -> str:
    if not _SAFE_NAME.fullmatch(name):
        raise ConfigError(
            f"Providers refuse the tool name {name!r}. Pass tool(..., name=) with up to 64 letters, digits, `_` or "
            "`-`, starting with a letter or `_`."
        )
    return name
