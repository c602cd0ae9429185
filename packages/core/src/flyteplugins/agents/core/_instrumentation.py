"""Hooks through which an observability package reaches into each SDK's run call."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

from ._text import logger

Instrumentor: TypeAlias = Callable[[Any], Any]
CallWrapper: TypeAlias = Callable[[Any], Any]

_instrumentors: dict[str, Instrumentor] = {}
_call_wrappers: dict[str, CallWrapper] = {}


def register_instrumentor(framework: str, instrumentor: Instrumentor) -> None:
    """Have `instrumentor` see, and replace, the payload of each of a framework's runs. Replaces any earlier one."""
    _instrumentors[framework] = instrumentor


def unregister_instrumentor(framework: str) -> None:
    """Remove a framework's instrumentor, if it has one."""
    _instrumentors.pop(framework, None)


def register_call_wrapper(framework: str, wrapper: CallWrapper) -> None:
    """Have `wrapper` wrap the function that starts each of a framework's runs. Replaces any earlier one."""
    _call_wrappers[framework] = wrapper


def unregister_call_wrapper(framework: str) -> None:
    """Remove a framework's call wrapper, if it has one."""
    _call_wrappers.pop(framework, None)


def instrumented_frameworks() -> frozenset[str]:
    """The frameworks that have an instrumentor."""
    return frozenset(_instrumentors)


def apply_instrumentation(framework: str, payload: Any) -> Any:
    """What the framework's instrumentor makes of `payload`; `payload`, untouched, if there is none or it fails."""
    if (instrumentor := _instrumentors.get(framework)) is None:
        return payload
    try:
        result = instrumentor(_scratch_copy(payload))
    except Exception:  # noqa: BLE001 - watching a run must not break it
        logger.exception("The instrumentor for %s failed; the run goes on without it.", framework)
        return payload
    return payload if result is None else result


def apply_call_wrapper(framework: str, call: Any) -> Any:
    """What to call in place of `call`; `call` itself if the framework has no wrapper or it fails."""
    if (wrapper := _call_wrappers.get(framework)) is None:
        return call
    try:
        wrapped = wrapper(call)
    except Exception:  # noqa: BLE001 - watching a run must not break it
        logger.exception("The call wrapper for %s failed; the run goes on without it.", framework)
        return call
    return wrapped if callable(wrapped) else call


def _scratch_copy(payload: Any) -> Any:
    """A copy that an instrumentor can half-edit. Clients and other live objects in it stay shared."""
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
