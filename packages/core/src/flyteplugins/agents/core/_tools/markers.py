"""The annotations that say who supplies each of a tool's parameters."""

import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Annotated, Any, NoReturn, TypeAlias, TypeVar

from .._errors import ConfigError
from .._text import logger

T = TypeVar("T")


@dataclass(frozen=True)
class Marker:
    name: str

    def __repr__(self) -> str:
        return self.name


class _HidingMarker(Marker):
    def __get_pydantic_json_schema__(self, *_: object) -> NoReturn:
        """Refuse to be part of a schema.

        Our `tool` removes the marker before it builds one. If other code gets here, it would offer the hidden parameter
        to the model.
        """
        raise ConfigError(
            f"{self.name}[...] cannot hide a value here, so the model would be asked for it. It works only on a whole "
            "parameter of our tools. Wrap the function with your adapter's `tool`, and keep the marker outermost."
        )


INPUT, PARAM, CONTEXT = Marker("Input"), _HidingMarker("Param"), _HidingMarker("Context")

Input: TypeAlias = Annotated[T, INPUT]
"""Supplied by the model. This is the default for a parameter that has no marker."""
Param: TypeAlias = Annotated[T, PARAM]
"""Supplied by the developer, with `tool(fn, params={...})`. The model never sees it."""
Context: TypeAlias = Annotated[T, CONTEXT]
"""Supplied by the run's `tool_context=`, or by a fan-out's element. The model never sees it."""


@dataclass(frozen=True)
class Task:
    """A read-only view of a whole tool call. A tool with a `Task` parameter accepts any arguments, unchecked.

    Attributes:
        id: The call's idempotency key.
        inputs: The arguments from the model.
        params: The values from `tool(fn, params={...})`.
        context: The values from the run's `tool_context=`.
    """

    id: str = ""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    context: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("inputs", "params", "context"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> NoReturn:
        raise ConfigError(
            "`Task` works only as the type of a whole parameter of our tools. Wrap the function with your adapter's "
            "`tool`, and do not nest `Task` in another type."
        )


class ExecutionContext:
    """Gives a running tool its idempotency key, and tells it when its call is cancelled.

    Add a parameter of this type to a tool to get one. It is thread-safe. Cancellation is cooperative: a sync tool
    stops only if it checks `is_cancelled` or registers a callback.

    Args:
        idempotency_key: By default, a random one. Pass it when you call a tool yourself, as in a test.
    """

    def __init__(self, idempotency_key: str | None = None) -> None:
        self._key = idempotency_key or uuid.uuid4().hex
        self._callbacks: list[Callable[[], object]] | None = []
        self._lock = threading.Lock()

    @property
    def idempotency_key(self) -> str:
        """A key that is the same in every attempt of this call, and different for every other call."""
        return self._key

    @property
    def is_cancelled(self) -> bool:
        """Whether the call has been cancelled."""
        return self._callbacks is None

    def cancel(self) -> None:
        """Cancel the call, and run the `on_cancel` callbacks in the order in which they were added.

        A cancelled call's result is not recorded. An exception from a callback is logged, and not raised.
        """
        with self._lock:
            callbacks, self._callbacks = self._callbacks, None
        for callback in callbacks or ():
            _run_callback(callback)

    def on_cancel(self, fn: Callable[[], object]) -> None:
        """Call `fn` once, with no arguments, when the call is cancelled. If it already is, call `fn` now."""
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(fn)
                return
        _run_callback(fn)


def _run_callback(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception:  # noqa: BLE001 - the remaining callbacks must still run
        logger.exception("A cancellation callback failed.")
