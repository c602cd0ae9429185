"""A tool call as a Flyte child action: the parent's side. `child.py` has the other."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import flyte
import flyte.errors
from flyte.models import NativeInterface

from .. import _errors
from .._codec import Json, dumps, to_json
from .._errors import AgentError, JournalError, ToolTaskError, UnstorableResultError
from .._flyte.context import current_task
from .._journal.choice import store_at
from .._journal.task_records import Permit
from .._run.outcome import Outcome
from .._run.scope import CallScope, current_call
from .._text import logger, printable
from .._usage import Tokens, Usage
from .._values.decode import decode
from . import child_waits
from .body import Body, BodyError
from .child import (
    BODY_RAISED,
    CONTEXT_KEY,
    FAULT,
    REPORTED,
    RESULTS,
    STARTED_TWICE,
    WHOLE_CALL,
    FunctionTask,
    run_child,
)
from .hints import runtime_parameters, type_hints, unmarked
from .markers import Task

_ANY_SIZE = 2**31 - 1  # Inputs go straight to storage.


class LostChildError(Exception):
    """A task that must not be repeated was started again, and its first start has left no outcome."""


def derive(task: FunctionTask, resolver: object) -> FunctionTask:
    """The task that runs in place of `task` when it is a tool: the same but for how it reports its outcome."""

    @functools.wraps(task.func)
    async def child(**kwargs: Any) -> str:
        return await run_child(task, kwargs)

    runtime = runtime_parameters(type_hints(task.name, task.func))
    declared = task.interface.inputs.items()
    inputs = {name: (unmarked(hint)[0], default) for name, (hint, default) in declared if name not in runtime}
    if Task in runtime.values():
        inputs[WHOLE_CALL] = str, "{}"
    interface = NativeInterface(inputs, {"o0": str}, task.interface.docstring)
    changes: dict[str, Any] = {"triggers": (), "max_inline_io_bytes": _ANY_SIZE, "_call_as_synchronous": False}
    return dataclasses.replace(task, func=child, interface=interface, task_resolver=resolver, **changes)


async def run_task(
    body: Body, task: FunctionTask, kwargs: Mapping[str, Any], whole: Task, permit: Permit | None = None
) -> Outcome:
    """Run a derived task as a child action. Raises as `Body.run` does, or `LostChildError`."""
    call = current_call.get()
    if WHOLE_CALL in task.interface.inputs:
        parts = {part: to_json(dict(getattr(whole, part))) for part in ("inputs", "params", "context")}
        kwargs = {**kwargs, WHOLE_CALL: dumps(parts)}
    while "suspended" in (report := await _report_from(body, task, kwargs, whole.id, permit)):
        assert call is not None
        await child_waits.wait_for_any(call, report["suspended"])  # Flyte takes the next start for a new action.
    if call:
        call.totals.faults.clear()
        call.totals.references.update(report["references"])
        for run_id, (total, paid) in report["spent"].items():
            call.totals.spent[run_id] = Usage(**total, paid=Tokens(**paid))
    if "unstorable" in report:
        raise UnstorableResultError(report["unstorable"])
    if "error" in report:
        raise BodyError(report["error"], _errors.ToolError(report["error"]), deliberate=True)
    outcome = Outcome(value=report["result"], media_type=report["media_type"])
    if "exact" not in report:
        return outcome
    decoded = decode(report["exact"], body.returns)
    if body.for_python:
        if decoded.problems and not decoded.lacks:
            logger.warning("%s The task's result is handed on as JSON.", printable(decoded.problems[0]))
            return outcome
        return dataclasses.replace(outcome, _original=(decoded.value,))
    # Only the JSON is recorded for a model, but an adapter may need the types to show it a file or an image.
    return outcome if decoded.problems else dataclasses.replace(outcome, _original=(decoded.value,))


async def _report_from(
    body: Body, task: FunctionTask, kwargs: Mapping[str, Any], key: str, permit: Permit | None
) -> Json:
    call, name = current_call.get(), body.name
    try:
        with _addressed(body, call, key, permit):
            report = json.loads(await task(**kwargs))
    except flyte.errors.BaseRuntimeError as error:
        if error.code == BODY_RAISED:
            if call:
                call.totals.faults.clear()
            raise BodyError(str(error), error, deliberate=False) from error
        if error.code == STARTED_TWICE:
            raise LostChildError from error
        if error.code != REPORTED:
            raise fault_from(name, error, call) from error
        report = _report_in(name, error)
    return await _fetch(name, *report["stored"]) if "stored" in report else report


def _report_in(tool: str, error: flyte.errors.BaseRuntimeError) -> Json:
    """A backend may put words of its own around a task's message."""
    try:
        return json.JSONDecoder().raw_decode(text := str(error), max(text.find("{"), 0))[0]
    except ValueError:
        raise fault_from(tool, error, None) from error


async def _fetch(tool: str, url: str, name: str) -> Json:
    if not (found := await store_at(url).records.read(RESULTS, [name])):
        raise JournalError(f"The result of `{tool}` is gone from {url}/{RESULTS}/{name}. Clear the task's cache.")
    return found[name]


@contextmanager
def _addressed(body: Body, call: CallScope | None, key: str, permit: Permit | None) -> Iterator[None]:
    context: dict[str, Json] = {"tool": body.name, "model_errors": sorted(body.model_errors), "key": key}
    group = call.address.group if call else body.name
    if call:
        context["call"] = vars(call.packed())
        if (task := current_task()) and task.on_cluster:
            for meter in call.meters:
                meter.share()
            after = call.activity.supervisor.suspend_after
            if after is not None and call.namespace and not permit:
                context["suspend_after"] = str(after)  # As text, since JSON has no infinity.
    if permit:  # A call that an operator retries has a new permit, and so a new action.
        context["permit"], group = vars(permit), f"{group}-{permit.id}"
    with flyte.group(group), flyte.custom_context(**{CONTEXT_KEY: dumps(context)}):
        yield


def fault_from(name: str, error: flyte.errors.BaseRuntimeError, call: CallScope | None) -> BaseException:
    if error.code.startswith(FAULT):
        if call and call.totals.faults:  # The child ran in this process, so the exception itself is at hand.
            return next(iter(call.totals.faults.values()))
        kind = getattr(_errors, error.code.removeprefix(FAULT), None)
        if isinstance(kind, type) and issubclass(kind, AgentError):
            return kind(str(error))
    return ToolTaskError(f"The task behind the tool `{name}` failed ({error.code}): {error}\nA retry runs it again.")
