"""Running a tool's own code, and sorting its exceptions into the model's and the attempt's."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import flyte.errors

from .._errors import ToolError, find_fault
from .._flyte.sync import call_any
from .._run.outcome import Outcome
from .._run.scope import current_call


def class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


class BodyError(Exception):
    """A tool's body raised `cause`. The message is for the model. `deliberate` means that retrying is pointless."""

    def __init__(self, text: str, cause: Exception, *, deliberate: bool) -> None:
        super().__init__(text)
        self.cause = cause
        self.deliberate = deliberate


async def run_body(
    name: str, func: Callable[..., Any], kwargs: Mapping[str, Any], model_errors: Collection[str]
) -> Outcome:
    """Raises `BodyError` for an exception that the model should hear of, and any other as it is."""
    call = current_call.get()
    try:
        result = await call_any(func, **kwargs)
    except Exception as error:
        deliberate = isinstance(error, ToolError) or any(class_path(c) in model_errors for c in type(error).__mro__)
        fault = find_fault(error)
        if fault and (fault is error or not deliberate):
            raise fault from fault.__cause__
        if isinstance(error, flyte.errors.RuntimeSystemError):
            raise
        if call and call.faults and isinstance(error, flyte.errors.BaseRuntimeError):
            # A run failed in a task that the tool called, and Flyte kept only the text of its error.
            raise next(iter(call.faults.values())) from error
        _absolve()
        text = str(error) if deliberate else f"{type(error).__name__}: {error}"
        raise BodyError(text, error, deliberate=deliberate) from error
    _absolve()
    return Outcome.of(name, result)


def _absolve() -> None:
    """The tool's own code has dealt with whatever its nested runs raised."""
    if call := current_call.get():
        call.faults.clear()
