"""The keywords that mean the same under every SDK."""

import math
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import InitVar, dataclass, field, fields
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeAlias, get_args

from .._errors import ConfigError, require_extra
from .._folder.settings import Folder, as_folder
from .._records.labels import check_labels
from .._records.waits import Wait
from .budget import Budget, check_budget
from .limits import CodeLimits

if TYPE_CHECKING:
    from flyte.ai.agents import AgentTool


@dataclass(frozen=True)
class Decision:
    """An approver's answer. The model is told the `reason` of a denial, and `by` is recorded as who decided."""

    approved: bool
    reason: str | None = None
    by: str | None = None

    def __bool__(self) -> bool:
        return self.approved is True


OnDrift: TypeAlias = Literal["continue", "raise", "rerun"]
OnWait: TypeAlias = Literal["block", "suspend"]
_Answer: TypeAlias = bool | Decision | Awaitable[bool | Decision]


class _CallbackWithRequest(Protocol):
    def __call__(self, tool: "AgentTool", args: dict[str, Any], /, *, request: Wait) -> _Answer: ...


ApprovalCallback: TypeAlias = Callable[["AgentTool", dict[str, Any]], _Answer] | _CallbackWithRequest


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The keywords of `run_agent` that mean the same under every SDK.

    It remembers which options were passed to it, so that `with_defaults` can tell an option that was left out from one
    that was set to its default value. `None` means left out. Equality compares only the values.
    """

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
    labels: Mapping[str, str] | None = None
    budget: Budget | None = None
    on_wait: OnWait = "block"
    folder: Folder | str | os.PathLike[str] | None = None
    # The names of the options that were given. It is an argument so that `dataclasses.replace` copies it.
    _given: InitVar[frozenset[str] | None] = None

    def __new__(cls, **keywords: Any) -> Self:
        # The generated `__init__` cannot tell which of its arguments were passed.
        options = super().__new__(cls)
        vars(options)["_given"] = frozenset(name for name, value in keywords.items() if value is not None)
        return options

    def __post_init__(self, _given: frozenset[str] | None = None) -> None:  # noqa: RUF033
        if _given is not None:
            changed = {option.name for option in fields(self) if getattr(self, option.name) != option.default}
            vars(self)["_given"] = _given | changed
        self._validate()

    def _validate(self) -> None:
        for name in ("durable", "observability"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("on_drift", self.on_drift in get_args(OnDrift), '"continue", "raise" or "rerun"')
        self._require("on_wait", self.on_wait in get_args(OnWait), '"block" or "suspend"')
        check_labels(self.labels)
        check_budget(self.budget)
        if self.folder is not None:
            as_folder(self.folder)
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

    @property
    def _accepts_drift(self) -> bool:
        """Whether the caller has asked for `on_drift="continue"`, which then also settles what the default refuses."""
        return self.on_drift == "continue" and self._was_given("on_drift")

    def _was_given(self, name: str) -> bool:
        """Whether the caller set this option, on this run or on one that it inherits the option from."""
        return name in vars(self)["_given"]

    def _as_keywords(self) -> dict[str, Any]:
        """The options that were given, as keyword arguments."""
        return {option.name: getattr(self, option.name) for option in fields(self) if self._was_given(option.name)}

    def _only(self, *names: str) -> "RunOptions":
        """A copy in which every other option is left out."""
        return type(self)(**{name: value for name, value in self._as_keywords().items() if name in names})

    def with_defaults(self, defaults: "RunOptions") -> "RunOptions":
        """Return these options, with each one that was left out taken from `defaults`.

        An option that was given always wins, even if it equals the default value. A default that would contradict a
        given option is dropped: for example, `durable=False` drops a default `run_id`.
        """
        given, inherited = self._as_keywords(), defaults._as_keywords()
        if self.run_id is not None:
            inherited.pop("durable", None)
        if not self.durable:
            inherited.pop("run_id", None)
        return type(self)(**inherited | given)

    def for_sub_agent(self) -> "RunOptions":
        """Return the options for a run that the SDK starts inside one of this run's tool calls."""
        # It shares this run's meter and folder.
        not_inherited = ("run_id", "memory_key", "memory_window", "code_mode", "budget", "folder")
        return self._only(*(option.name for option in fields(self) if option.name not in not_inherited))

    def within(self, outer: "RunOptions") -> "RunOptions":
        """Return these options for a run that is nested in another.

        The run inherits the outer run's options for waits and approval, unless it was given its own. The tool
        contexts are merged, and so are the labels, of which it may change none.
        """
        merged = self.with_defaults(outer._only("approval_callback", "approval_timeout", "on_wait"))._as_keywords()
        if outer.labels:
            merged["labels"] = {**outer.labels, **(self.labels or {})}
            if changed := [key for key, value in outer.labels.items() if merged["labels"][key] != value]:
                raise ConfigError(f"A nested run cannot change its outer run's label {changed[0]!r}. Use another key.")
        if outer.tool_context or self.tool_context is not None:
            merged["tool_context"] = {**(outer.tool_context or {}), **(self.tool_context or {})} or None
        return type(self)(**merged)


def split_options(keywords: Mapping[str, Any]) -> tuple[RunOptions, dict[str, Any]]:
    """Separate a call's keywords into its run options and the rest."""
    rest = dict(keywords)
    return RunOptions(
        **{option.name: rest.pop(option.name) for option in fields(RunOptions) if option.name in rest}
    ), rest
