"""How a tool's signature says who supplies each parameter."""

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


class _Hidden(Marker):
    def __get_pydantic_json_schema__(self, *_: object) -> NoReturn:
        """We take the marker off first. Whoever else makes a schema of it would let the model fill the parameter."""
        raise ConfigError(
            f"{self.name}[...] hides a whole parameter of a tool that `tool` or tools= has made. Here the model would "
            "be asked for it. Wrap the function with your adapter's `tool`, and keep the marker outermost."
        )


INPUT, PARAM, CONTEXT = Marker("Input"), _Hidden("Param"), _Hidden("Context")

Input: TypeAlias = Annotated[T, INPUT]
"""Supplied by the model, as a parameter without a marker is."""
Param: TypeAlias = Annotated[T, PARAM]
"""Supplied by the developer, with `tool(fn, params={...})`. The model never sees it."""
Context: TypeAlias = Annotated[T, CONTEXT]
"""Supplied by the run's `tool_context=`, or by a fan-out's element. The model never sees it."""


@dataclass(frozen=True)
class Task:
    """A whole call, read-only. A tool that takes one accepts any arguments from the model, unchecked."""

    id: str = ""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    context: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("inputs", "params", "context"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> NoReturn:
        raise ConfigError("A `Task` is a whole parameter of a tool that your adapter's `tool` or tools= has made.")


class ExecutionContext:
    """What a running tool knows of its call. It is thread-safe, and cancellation is cooperative."""

    def __init__(self, idempotency_key: str | None = None) -> None:
        self._key = idempotency_key or uuid.uuid4().hex
        self._callbacks: list[Callable[[], object]] | None = []
        self._lock = threading.Lock()

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt of this call, and different for every other call."""
        return self._key

    @property
    def is_cancelled(self) -> bool:
        return self._callbacks is None

    def cancel(self) -> None:
        """Set the flag, and run the callbacks in the order given. A cancelled call's result is not recorded."""
        with self._lock:
            callbacks, self._callbacks = self._callbacks, None
        for callback in callbacks or ():
            _notify(callback)

    def on_cancel(self, fn: Callable[[], object]) -> None:
        """Have `fn` called once on cancellation, or at once if that has happened."""
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(fn)
                return
        _notify(fn)


def _notify(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception:  # noqa: BLE001 - the other callbacks have their own things to release
        logger.exception("A cancellation callback failed.")
