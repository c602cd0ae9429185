"""Running a tool's own code, and sorting its exceptions into the model's and the attempt's."""

import asyncio
import sys
from collections.abc import Callable, Collection, Coroutine, Mapping
from typing import Any

from .._errors import AgentError, ToolError, ToolOutputError
from .._flyte import references
from .._flyte.sync import call_any, is_async
from .._run.failure import classify
from .._run.lingering import watched
from .._run.outcome import Outcome
from .._run.scope import current_call
from .._values.plain import is_plain
from .hints import required_keys, runtime_parameters, type_hints
from .markers import ExecutionContext, Task


def class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


class BodyError(Exception):
    """A tool's body raised `cause`. The message is for the model. `deliberate` means that retrying is pointless."""

    def __init__(self, text: str, cause: Exception, *, deliberate: bool) -> None:
        super().__init__(text)
        self.cause = cause
        self.deliberate = deliberate


class Body:
    """Runs a tool's function.

    Attributes:
        model_errors: The paths of the SDK's exception classes that are meant for the model.
        for_python: The result goes to Python code and not to a model, so it is handed on as it is, without being read.
    """

    def __init__(self, name: str, func: Callable[..., Any], model_errors: Collection[str]) -> None:
        self.name = name
        self.model_errors = model_errors
        self.for_python = False
        self._func = func
        hints = type_hints(name, func)
        self._runtime = runtime_parameters(hints)
        self.returns = hints.get("return", Any)
        self._required = required_keys(hints.get("return"))

    @property
    def hears_cancellation(self) -> bool:
        return is_async(self._func) or ExecutionContext in self._runtime.values()

    async def run(self, kwargs: Mapping[str, Any], task: Task) -> Outcome:
        """Raises `BodyError` for an exception that the model should hear of, and any other as it is."""
        call, handled = current_call.get(), sys.exception()
        try:
            result = await self._call(kwargs, task)
            self._check(result)
        except Exception as error:
            classes = map(class_path, type(error).__mro__)
            deliberate = isinstance(error, ToolError) or any(path in self.model_errors for path in classes)
            failure = classify(error, handled=handled, nested=call.totals.faults.values() if call else ())
            if failure.error is error and failure.ends_attempt:
                raise
            if failure.ends_attempt and not deliberate:
                raise failure.error from failure.error.__cause__
            if call:  # The tool's own code has dealt with whatever its nested runs raised.
                call.totals.faults.clear()
            text = str(error) if deliberate else f"{type(error).__name__}: {error}"
            raise BodyError(text, error, deliberate=deliberate) from error
        if call:
            call.totals.faults.clear()
        return outcome_of(self.name, result, for_python=self.for_python)

    async def _call(self, kwargs: Mapping[str, Any], task: Task) -> object:
        func = self._func if is_async(self._func) else watched(self._func)
        if ExecutionContext not in self._runtime.values():
            return await call_any(func, **kwargs, **dict.fromkeys(self._runtime, task))
        context = ExecutionContext(task.id)
        runtime = {name: task if kind is Task else context for name, kind in self._runtime.items()}
        return await _await_with_cancel(self.name, context, call_any(func, **kwargs, **runtime))

    def _check(self, result: object) -> None:
        if self._required is None:
            return
        if missing := sorted(self._required - (result.keys() if isinstance(result, Mapping) else set())):
            raise ToolOutputError(
                f"ToolOutputError: `{self.name}` ran, but its result lacks `{'`, `'.join(missing)}`. "
                "The fault is the tool's own."
            )


def outcome_of(name: str, result: object, *, for_python: bool) -> Outcome:
    """The outcome for what a tool returned. The Flyte files in it become known to the run."""
    if is_plain(result):
        return Outcome(value=result)
    with Outcome.reading(name, result):
        found = references.collect(result)
    if call := current_call.get():
        call.totals.references.update(found)
    return Outcome(value=None, _original=(result,)) if for_python else Outcome.of(name, result)


async def _await_with_cancel(name: str, context: ExecutionContext, work: Coroutine[Any, Any, object]) -> object:
    """Await `work`. If that is cancelled, `context` hears of it first, which is all that a thread can hear."""
    running = asyncio.ensure_future(work)
    try:
        await asyncio.wait([running])
    except asyncio.CancelledError:
        context.cancel()
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
        raise
    if context.is_cancelled:
        raise AgentError(f"The call to `{name}` was cancelled, so it has no outcome.") from running.exception()
    return running.result()
