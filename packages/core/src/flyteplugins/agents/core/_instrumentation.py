"""Hooks that let an observability package change or wrap the call that starts each SDK's run."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

from ._text import logger

Instrumentor: TypeAlias = Callable[[Any], Any]
CallWrapper: TypeAlias = Callable[[Any], Any]

_instrumentors: dict[str, Instrumentor] = {}
_call_wrappers: dict[str, CallWrapper] = {}


def register_instrumentor(framework: str, instrumentor: Instrumentor) -> None:
    """Register a function that can change the SDK's run arguments before each run. It replaces any earlier one.

    Args:
        framework: The adapter's name: "openai", "claude", "pydantic_ai", "google", or "flyte" for the native agent.
        instrumentor: Gets a copy of the payload, and returns the payload to use, or `None` to keep the original.
    """
    _instrumentors[framework] = instrumentor


def unregister_instrumentor(framework: str) -> None:
    """Remove the instrumentor of the adapter named `framework`. Do nothing if it has none."""
    _instrumentors.pop(framework, None)


def register_call_wrapper(framework: str, wrapper: CallWrapper) -> None:
    """Register a function that wraps the SDK call which starts each run. It replaces any earlier one.

    Args:
        framework: The adapter's name: "openai", "claude", "pydantic_ai", "google", or "flyte" for the native agent.
        wrapper: Gets the SDK's function, and returns the function to call in its place.
    """
    _call_wrappers[framework] = wrapper


def unregister_call_wrapper(framework: str) -> None:
    """Remove the call wrapper of the adapter named `framework`. Do nothing if it has none."""
    _call_wrappers.pop(framework, None)


def instrumented_frameworks() -> frozenset[str]:
    """Return the names of the adapters that have an instrumentor."""
    return frozenset(_instrumentors)


def apply_instrumentation(framework: str, payload: Any) -> Any:
    """Pass a payload through the registered instrumentor, and return the result.

    The original is returned unchanged if there is no instrumentor, or if it returns `None` or raises. Its exception is
    logged, and never raised.

    Args:
        framework: The adapter's name: "openai", "claude", "pydantic_ai", "google", or "flyte" for the native agent.
        payload: The arguments of the SDK's run call, such as its run configuration.
    """
    if (instrumentor := _instrumentors.get(framework)) is None:
        return payload
    try:
        result = instrumentor(_editable_copy(payload))
    except Exception:  # noqa: BLE001 - watching a run must not break it
        logger.exception("The instrumentor for %s failed; the run goes on without it.", framework)
        return payload
    return payload if result is None else result


def apply_call_wrapper(framework: str, call: Any) -> Any:
    """Pass a function through the registered call wrapper, and return the function to call.

    The original is returned if there is no wrapper, or if it raises or returns something that is not callable. Its
    exception is logged, and never raised.

    Args:
        framework: The adapter's name: "openai", "claude", "pydantic_ai", "google", or "flyte" for the native agent.
        call: The SDK's function that starts a run.
    """
    if (wrapper := _call_wrappers.get(framework)) is None:
        return call
    try:
        wrapped = wrapper(call)
    except Exception:  # noqa: BLE001 - watching a run must not break it
        logger.exception("The call wrapper for %s failed; the run goes on without it.", framework)
        return call
    return wrapped if callable(wrapped) else call


def _editable_copy(payload: Any) -> Any:
    """Copy a payload, so that an instrumentor which fails half way leaves the original intact.

    Only dicts and lists are copied deeply. Clients and other objects in the payload stay shared.
    """
    if type(payload) in (dict, list):
        return _copy_containers(payload)
    scratch = copy.copy(payload)
    if scratch is not payload and hasattr(scratch, "__dict__"):
        vars(scratch).update(_copy_containers(vars(scratch)))
    return scratch


def _copy_containers(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    return list(map(_copy_containers, value)) if type(value) is list else value
