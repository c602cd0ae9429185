"""Convert what a hook returned or raised to a decision that can be recorded, and back."""

from collections.abc import Awaitable
from typing import Any

import pydantic
import pydantic_core
from pydantic_ai import ModelResponse, ModelRetry, ToolFailed
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.exceptions import ToolRetryError

from flyteplugins.agents.core import jsonable
from flyteplugins.agents.core.adapter import Decision

_RETRY, _FAIL, _INVALID = "ask for a retry", "fail the call", "reject the value"


def give(ending: Any) -> Any:
    """Return a hook's result, or raise its signal."""
    if isinstance(ending, Exception):
        raise ending
    return ending


def of_error(error: Exception) -> Decision:
    if isinstance(error, ToolRetryError):
        cause = error.__cause__
        return (
            of_error(cause)
            if isinstance(cause, pydantic.ValidationError | ModelRetry)
            else Decision(_RETRY, str(error))
        )
    if isinstance(error, pydantic.ValidationError):
        return Decision(_INVALID, jsonable(error.errors(include_url=False, include_context=False)))
    return Decision(_FAIL if isinstance(error, ToolFailed) else _RETRY, str(error))


def raise_if_error(decision: Decision) -> None:
    if decision.action == _INVALID:
        errors: list[Any] = [
            {**one, "type": pydantic_core.PydanticCustomError(one["type"], one["msg"]), "loc": tuple(one["loc"])}
            for one in decision.value
        ]
        raise pydantic.ValidationError.from_exception_data("value", errors)
    if decision.action in (_RETRY, _FAIL):
        raise (ModelRetry if decision.action == _RETRY else ToolFailed)(decision.value)


def of_response(response: ModelResponse | Exception, action: str) -> Decision:
    if isinstance(response, Exception):
        return of_error(response)
    dumped = JSON_CODEC.dump(ModelResponse, response)
    # A provider's URL and its error messages may hold a key.
    return Decision(
        action, {name: part for name, part in dumped.items() if name not in ("provider_url", "failed_attempts")}
    )


def to_response(decision: Decision) -> ModelResponse:
    raise_if_error(decision)
    response: ModelResponse = JSON_CODEC.load(ModelResponse, decision.value)
    return response


def of_result(result: object, action: str) -> Decision:
    return of_error(result) if isinstance(result, Exception) else Decision.giving(action, result)


def to_result(decision: Decision) -> object:
    raise_if_error(decision)
    return decision.result()


async def ending_of(work: Awaitable[Any], signals: tuple[type[Exception], ...]) -> Any:
    """Return what `work` returns, or the signal that it raises."""
    try:
        return await work
    except signals as signal:
        return signal
