"""The keywords that mean the same under every SDK."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from .._errors import ConfigError, require_extra
from .limits import CodeLimits

if TYPE_CHECKING:
    from flyte.ai.agents import AgentTool


@dataclass(frozen=True)
class Decision:
    """An approver's answer. The model is told the `reason` of a denial."""

    approved: bool
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.approved is True


OnDrift: TypeAlias = Literal["continue", "raise", "rerun"]
ApprovalCallback: TypeAlias = Callable[["AgentTool", dict[str, Any]], bool | Decision | Awaitable[bool | Decision]]


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The keywords of `run_agent` that mean the same under every SDK."""

    durable: bool = True
    observability: bool = True
    run_id: str | None = None
    on_drift: OnDrift = "continue"
    memory_key: str | None = None
    memory_window: int | None = None
    approval_callback: ApprovalCallback | None = None
    approval_timeout: float | timedelta | None = None
    tool_context: Mapping[str, Any] | None = field(default=None, repr=False)
    code_mode: bool | CodeLimits = False

    def __post_init__(self) -> None:
        for name in ("durable", "observability"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("on_drift", self.on_drift in get_args(OnDrift), '"continue", "raise" or "rerun"')
        run_id, window, seconds = self.run_id, self.memory_window, self._approval_seconds
        if run_id is not None:
            fits = isinstance(run_id, str) and run_id.strip() and run_id.isprintable()
            self._require("run_id", fits, 'printable text such as "order-42"')
            if not self.durable:
                raise ConfigError("run_id= names a recorded run, and durable=False records nothing. Drop one of them.")
        self._require("memory_key", isinstance(self.memory_key, str | None), "text")
        if window is not None:
            self._require("memory_window", type(window) is int and window >= 0, "a number of exchanges, from 0")
            if self.memory_key is None:
                raise ConfigError("memory_window= limits a conversation. Name one with memory_key=.")
        if self.approval_callback is not None:
            self._require("approval_callback", callable(self.approval_callback), "a function of (tool, args)")
        if seconds is not None:
            fits = type(seconds) in (int, float) and 0 <= seconds < math.inf
            self._require("approval_timeout", fits, "seconds or a timedelta, from 0")
        self._require("code_mode", isinstance(self.code_mode, bool | CodeLimits), "True, False or CodeLimits(...)")
        if self.code_mode:
            require_extra("code-mode", "pydantic_monty")
        context = {} if self.tool_context is None else self.tool_context
        if not (isinstance(context, Mapping) and all(isinstance(key, str) for key in context)):
            raise ConfigError("tool_context= takes a dict of values by the names of the tools' Context parameters.")

    def _require(self, name: str, fits: object, wanted: str) -> None:
        if not fits:
            raise ConfigError(f"{name}= takes {wanted}, not {getattr(self, name)!r}.")

    @property
    def _approval_seconds(self) -> float | None:
        timeout = self.approval_timeout
        return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout

    def for_sub_agent(self) -> "RunOptions":
        """The options of a run that the SDK starts within one of this run's tool calls."""
        return replace(self, run_id=None, memory_key=None, memory_window=None, code_mode=False)

    def within(self, outer: "RunOptions") -> "RunOptions":
        """These options for a run inside another, whose approver and tool context it has unless it names its own."""
        return replace(
            self,
            approval_callback=self.approval_callback or outer.approval_callback,
            approval_timeout=outer.approval_timeout if self.approval_timeout is None else self.approval_timeout,
            tool_context={**(outer.tool_context or {}), **(self.tool_context or {})} or None,
        )
