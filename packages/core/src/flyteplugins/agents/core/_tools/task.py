"""A tool call as a Flyte child action: the parent's side, the child's side, and what passes between them."""

import dataclasses
import functools
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

import flyte
import flyte.errors
from flyte.models import NativeInterface

from .. import _errors
from .._codec import Json, digest, dumps, to_json
from .._errors import AgentError, JournalError, ToolTaskError, UnstorableResultError
from .._flyte import references
from .._flyte.context import current_task
from .._flyte.private import AsyncFunctionTaskTemplate
from .._flyte.signals import cancelled_by_sigterm
from .._journal.choice import Stores, store_at
from .._journal.task_records import Permit
from .._run.failure import classify
from .._run.outcome import Outcome
from .._run.scope import CallScope, current_call, entering
from .._run.travel import Parcel
from .._text import logger, printable
from .._usage import Tokens, Usage, counts
from .._values.decode import decode
from .._values.encode import encode
from .body import Body, BodyError
from .hints import runtime_parameters, type_hints, unmarked
from .markers import Task

FunctionTask: TypeAlias = AsyncFunctionTaskTemplate[Any, Any, Any]

# Flyte's custom context reaches the child without becoming an input, so a task's cache key stays the same.
_CONTEXT_KEY = "flyteplugins.agents.call"
# Flyte reports a killed child and one that raised alike, but it keeps an error's code.
_BODY_RAISED = "ToolBodyRaised"
_FAULT = "AgentFault."
_STARTED_TWICE = "ToolStartedTwice"
# A task's cache would keep an error that is returned as a value. So a cached task fails with its report as the message.
_REPORTED = "ToolReportedError"
_LONGEST_MESSAGE = 1000  # A backend may cut a longer one.
# A `Task` is an input, since the result depends on it.
_WHOLE_CALL = "flyte_agents_call"
# Inputs go straight to storage, but a backend reads a task's outputs. So a large result is stored beside the journal.
_ANY_SIZE = 2**31 - 1
_LARGE_RESULT = 2**20
_RESULTS = "results"


class LostChildError(Exception):
    """A task that must not be repeated was started again, and its first start has left no outcome."""


def derive(task: FunctionTask, resolver: object) -> FunctionTask:
    """The task that runs in place of `task` when it is a tool: the same but for how it reports its outcome."""

    @functools.wraps(task.func)
    async def child(**kwargs: Any) -> str:
        return await _run_child(task, kwargs)

    runtime = runtime_parameters(type_hints(task.name, task.func))
    declared = task.interface.inputs.items()
    inputs = {name: (unmarked(hint)[0], default) for name, (hint, default) in declared if name not in runtime}
    if Task in runtime.values():
        inputs[_WHOLE_CALL] = str, "{}"
    interface = NativeInterface(inputs, {"o0": str}, task.interface.docstring)
    changes: dict[str, Any] = {"triggers": (), "max_inline_io_bytes": _ANY_SIZE, "_call_as_synchronous": False}
    return dataclasses.replace(task, func=child, interface=interface, task_resolver=resolver, **changes)


async def run_task(
    body: Body, task: FunctionTask, kwargs: Mapping[str, Any], whole: Task, permit: Permit | None = None
) -> Outcome:
    """Run a derived task as a child action. Raises as `Body.run` does, or `LostChildError`."""
    call, name = current_call.get(), body.name
    if _WHOLE_CALL in task.interface.inputs:
        parts = {part: to_json(dict(getattr(whole, part))) for part in ("inputs", "params", "context")}
        kwargs = {**kwargs, _WHOLE_CALL: dumps(parts)}
    try:
        with _addressed(body, call, whole.id, permit):
            report = json.loads(await task(**kwargs))
    except flyte.errors.BaseRuntimeError as error:
        if error.code == _BODY_RAISED:
            if call:
                call.totals.faults.clear()
            raise BodyError(str(error), error, deliberate=False) from error
        if error.code == _STARTED_TWICE:
            raise LostChildError from error
        if error.code != _REPORTED:
            raise fault_from(name, error, call) from error
        report = _report_in(name, error)
    if "stored" in report:
        report = await _fetch(name, *report["stored"])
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


def _report_in(tool: str, error: flyte.errors.BaseRuntimeError) -> Json:
    """A backend may put words of its own around a task's message."""
    try:
        return json.JSONDecoder().raw_decode(text := str(error), max(text.find("{"), 0))[0]
    except ValueError:
        raise fault_from(tool, error, None) from error


async def _fetch(tool: str, url: str, name: str) -> Json:
    if not (found := await store_at(url).records.read(_RESULTS, [name])):
        raise JournalError(f"The result of `{tool}` is gone from {url}/{_RESULTS}/{name}. Clear the task's cache.")
    return found[name]


async def _delivered(report: Json, longest: int) -> str:
    text, task = dumps(report), current_task()
    if len(text) <= longest or not (task and task.on_cluster):
        return text
    store, name = Stores().of_flyte_run, digest(text, 64)
    await store.records.create(_RESULTS, name, report)
    return dumps({"stored": [store.location, name]})


@contextmanager
def _addressed(body: Body, call: CallScope | None, key: str, permit: Permit | None) -> Iterator[None]:
    context: dict[str, Json] = {"tool": body.name, "model_errors": sorted(body.model_errors), "key": key}
    group = call.address.group if call else body.name
    if call:
        context["call"] = vars(call.packed())
        if (task := current_task()) and task.on_cluster:
            for meter in call.meters:
                meter.share()
    if permit:  # A call that an operator retries has a new permit, and so a new action.
        context["permit"], group = vars(permit), f"{group}-{permit.id}"
    with flyte.group(group), flyte.custom_context(**{_CONTEXT_KEY: dumps(context)}):
        yield


def fault_from(name: str, error: flyte.errors.BaseRuntimeError, call: CallScope | None) -> BaseException:
    if error.code.startswith(_FAULT):
        if call and call.totals.faults:  # The child ran in this process, so the exception itself is at hand.
            return next(iter(call.totals.faults.values()))
        kind = getattr(_errors, error.code.removeprefix(_FAULT), None)
        if isinstance(kind, type) and issubclass(kind, AgentError):
            return kind(str(error))
    return ToolTaskError(f"The task behind the tool `{name}` failed ({error.code}): {error}\nA retry runs it again.")


async def _run_child(task: FunctionTask, kwargs: dict[str, Any]) -> str:
    context = json.loads(flyte.get_custom_context()[_CONTEXT_KEY])
    permit = Permit(**context["permit"]) if "permit" in context else None
    if permit and not await permit.use(store_at(permit.url).records):
        report = await _earlier_report(context["tool"], permit)
    else:
        report = await _run_body(task, kwargs, context, permit)
    if _is_cached(task) and ("error" in report or "unstorable" in report):
        raise flyte.errors.NonRecoverableError(await _delivered(report, _LONGEST_MESSAGE), _REPORTED)
    return await _delivered(report, _LARGE_RESULT)


def _is_cached(task: FunctionTask) -> bool:
    return task.cache.is_enabled() if isinstance(task.cache, flyte.Cache) else task.cache != "disable"


async def _earlier_report(tool: str, permit: Permit) -> Json:
    report = await permit.report(store_at(permit.url).records)
    if report is None:
        message = f"`{tool}` is not retry-safe, and has been started before. Its outcome is unknown."
        raise flyte.errors.NonRecoverableError(message, _STARTED_TWICE)
    if "raised" in report:
        raise flyte.errors.NonRecoverableError(report["raised"], _BODY_RAISED)
    return report


async def _keep(report: Json, permit: Permit | None) -> None:
    """Store the outcome for a second start. If that fails, the parent can still have it from this one."""
    try:
        if permit:
            await permit.keep_report(store_at(permit.url).records, report)
    except JournalError as error:
        logger.warning("Could not keep this task's outcome, so it is unknown if Flyte starts it again. %s", error)


async def _run_body(task: FunctionTask, kwargs: dict[str, Any], context: Json, permit: Permit | None) -> Json:
    whole = Task(context["key"], **json.loads(kwargs.pop(_WHOLE_CALL, "{}")))
    given = references.collect(kwargs)
    scope = _child_scope(context.get("call"), dict(given))
    report: dict[str, Json]
    try:
        with entering(scope) if scope else nullcontext(), cancelled_by_sigterm():
            outcome = await Body(context["tool"], task.func, context["model_errors"]).run(kwargs, whole)
        report = _report_of(context["tool"], outcome)
    except BodyError as error:
        if not error.deliberate:
            await _keep({"raised": str(error)}, permit)
        if isinstance(error.cause, flyte.errors.NonRecoverableError):
            raise flyte.errors.NonRecoverableError(str(error), _BODY_RAISED) from error.cause
        if not error.deliberate:
            raise flyte.errors.RuntimeUserError(_BODY_RAISED, str(error)) from error.cause
        report = {"error": str(error)}  # A value, so that Flyte does not retry it.
    except Exception as error:
        if isinstance(error, UnstorableResultError) and not (scope and error in scope.totals.faults.values()):
            report = {"unstorable": str(error)}
        elif classify(error).ends_attempt and not isinstance(error, flyte.errors.RuntimeSystemError):
            raise flyte.errors.RuntimeUserError(_FAULT + type(error).__name__, str(error)) from error
        else:
            raise
    spent, known = (scope.totals.spent, scope.totals.references) if scope else ({}, {})
    report["references"] = {name: fields for name, fields in known.items() if name not in given}
    report["spent"] = {key: [counts(usage), counts(usage.paid)] for key, usage in spent.items()}
    await _keep(report, permit)
    return report


def _report_of(tool: str, outcome: Outcome) -> dict[str, Json]:
    if outcome.failed:
        return {"error": outcome.value}
    report = {"result": outcome.value, "media_type": outcome.media_type}
    if outcome._original and not outcome.media_type:  # For every caller, since a cached report may serve any of them.
        report["exact"] = encode(outcome._original[0], f"the result of the task `{tool}`").json
    return report


def _child_scope(call: dict[str, Json] | None, given: references.References) -> CallScope | None:
    """The call as this attempt of the child sees it. Its namespace is new, so that a retry counts its runs anew."""
    if call is None:
        return None
    scope = CallScope.unpacked(Parcel(**call))
    scope.totals.references.update(given)
    if (shared := current_call.get()) is None or shared.is_remote or shared.address != scope.address:
        return scope
    # As in another process, a task has only the files and the context that are among its arguments.
    return dataclasses.replace(
        shared,
        attempt=None,
        options=dataclasses.replace(shared.options, tool_context=None),
        namespace=scope.address.new_namespace(),
        task=current_task(),
        totals=dataclasses.replace(shared.totals, references=given, uses=Counter()),
    )
