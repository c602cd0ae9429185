"""The types of the keywords that every adapter's entry points share."""

import inspect
import os
import typing
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, TypedDict

from ._folder.settings import Folder
from ._run.budget import Budget
from ._run.limits import CodeLimits
from ._run.options import ApprovalCallback, OnDrift, OnWait


class RecordingKeywords(TypedDict, total=False):
    """The keywords of any durable run: an agent, a pipeline or a fan-out.

    Attributes:
        durable: Record each step, and replay recorded ones. True by default.
        observability: Write the "Agent" tab of the task's report. True by default.
        run_id: The run's identity, in place of the one that a Flyte task gives it.
        on_drift: What to do when a retry differs from the record: "continue" (the default), "raise" or "rerun".
        approval_callback: Decides on calls that need approval, in place of a person: `(tool, args) -> bool | Decision`.
        approval_timeout: Seconds after which a call that nobody has approved is denied. By default, the run waits.
        tool_context: Values for the tools' `Context[T]` parameters.
        labels: Texts by which `Runs` finds the run, such as `{"customer": "c7"}`. Nested runs get them too.
        budget: The most that the run and its nested runs may spend, over all attempts.
        on_wait: "block" (the default) waits for a person in this process. "suspend" raises `RunSuspended` instead.
        folder: A folder that the tools work in. Its files are recorded, and a resume puts them back.
    """

    durable: bool
    observability: bool
    run_id: str | None
    on_drift: OnDrift
    approval_callback: ApprovalCallback | None
    approval_timeout: float | timedelta | None
    tool_context: Mapping[str, Any] | None
    labels: Mapping[str, str] | None
    budget: Budget | None
    on_wait: OnWait
    folder: Folder | str | os.PathLike[str] | None


class AgentKeywords(RecordingKeywords, total=False):
    """The keywords of `run_agent` that have the same type under every SDK.

    An adapter extends this with `model`, `instructions` and its SDK's own keywords.

    Attributes:
        tools: Functions, Flyte tasks or the SDK's own tools. With `agent`, they are added to its own.
        name: The agent's name, which is part of the run's identity.
        max_turns: The most model turns that the run may take. By default, the SDK's own limit.
        memory_key: The conversation to continue.
        memory_window: How many of the conversation's latest exchanges the model sees. By default, all.
        code_mode: Offer the tools through one sandboxed `run_code` tool.
    """

    tools: Iterable[Any] | None
    name: str | None
    max_turns: int | None
    memory_key: str | None
    memory_window: int | None
    code_mode: bool | CodeLimits


SHARED_KEYWORDS = ("agent", "model", "instructions", "output_type", *AgentKeywords.__annotations__)


def declared_keywords(function: Callable[..., Any]) -> set[str]:
    """The names of a function's parameters, including the keys of its `**keywords: Unpack[SomeTypedDict]`."""
    names: set[str] = set()
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is not parameter.VAR_KEYWORD:
            names.add(parameter.name)
            continue
        annotation = parameter.annotation
        if isinstance(annotation, str):
            annotation = typing.get_type_hints(function)[parameter.name]
        for unpacked in typing.get_args(annotation):
            names.update(getattr(unpacked, "__annotations__", ()))
    return names
