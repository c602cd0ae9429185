"""A tool call as a Flyte child action: the child's side, which runs the body and reports on it."""

import dataclasses
import json
from collections import Counter
from contextlib import nullcontext
from typing import Any, TypeAlias

import flyte
import flyte.errors

from .._codec import Json, digest, dumps
from .._errors import JournalError, UnstorableResultError
from .._flyte import references
from .._flyte.context import current_task
from .._flyte.private import AsyncFunctionTaskTemplate
from .._flyte.signals import cancelled_by_sigterm
from .._journal.choice import Stores, store_at
from .._journal.task_records import Permit
from .._run.failure import classify
from .._run.outcome import Outcome
from .._run.scope import CallScope, current_call, entering
from .._run.supervisor import RunSuspended
from .._run.travel import PackedScope
from .._text import logger
from .._usage import counts
from .._values.encode import encode
from . import child_waits
from .body import Body, BodyError
from .markers import Task

FunctionTask: TypeAlias = AsyncFunctionTaskTemplate[Any, Any, Any]

# Flyte's custom context reaches the child without becoming an input, so a task's cache key stays the same.
CONTEXT_KEY = "flyteplugins.agents.call"
# Flyte reports a killed child and one that raised alike, but it keeps an error's code.
BODY_RAISED = "ToolBodyRaised"
FAULT = "AgentFault."
STARTED_TWICE = "ToolStartedTwice"
# A task's cache would keep an error that is returned as a value. So a cached task fails with its report as the message.
REPORTED = "ToolReportedError"
_LONGEST_MESSAGE = 1000  # A backend may cut a longer one.
# A `Task` is an input, since the result depends on it.
WHOLE_CALL = "flyte_agents_call"
# A backend reads a task's outputs, so a large result is stored beside the journal.
_LARGE_RESULT = 2**20
RESULTS = "results"


async def run_child(task: FunctionTask, kwargs: dict[str, Any]) -> str:
    context = json.loads(flyte.get_custom_context()[CONTEXT_KEY])
    permit = Permit(**context["permit"]) if "permit" in context else None
    if permit and not await permit.use(store_at(permit.url).records):
        report = await _earlier_report(context["tool"], permit)
    else:
        report = await _run_body(task, kwargs, context, permit)
    if _is_cached(task) and "result" not in report:
        raise flyte.errors.NonRecoverableError(await _delivered(report, _LONGEST_MESSAGE), REPORTED)
    return await _delivered(report, _LARGE_RESULT)


def _is_cached(task: FunctionTask) -> bool:
    return task.cache.is_enabled() if isinstance(task.cache, flyte.Cache) else task.cache != "disable"


async def _earlier_report(tool: str, permit: Permit) -> Json:
    report = await permit.report(store_at(permit.url).records)
    if report is None:
        message = f"`{tool}` is not retry-safe, and has been started before. Its outcome is unknown."
        raise flyte.errors.NonRecoverableError(message, STARTED_TWICE)
    if "raised" in report:
        raise flyte.errors.NonRecoverableError(report["raised"], BODY_RAISED)
    return report


async def _keep(report: Json, permit: Permit | None) -> None:
    """Store the outcome for a second start. If that fails, the parent can still have it from this one."""
    try:
        if permit:
            await permit.keep_report(store_at(permit.url).records, report)
    except JournalError as error:
        logger.warning("Could not keep this task's outcome, so it is unknown if Flyte starts it again. %s", error)


async def _run_body(task: FunctionTask, kwargs: dict[str, Any], context: Json, permit: Permit | None) -> Json:
    whole = Task(context["key"], **json.loads(kwargs.pop(WHOLE_CALL, "{}")))
    given = references.collect(kwargs)
    scope = _child_scope(context.get("call"), dict(given))
    report: dict[str, Json]
    try:
        with entering(scope) if scope else nullcontext(), cancelled_by_sigterm():
            work = Body(context["tool"], task.func, context["model_errors"]).run(kwargs, whole)
            if scope and "suspend_after" in context:
                work = child_waits.suspendable(scope, float(context["suspend_after"]), work)
            outcome = await work
        report = _report_of(context["tool"], outcome)
    except RunSuspended as suspension:
        if "suspend_after" not in context:
            raise
        return {"suspended": child_waits.waits_as_json(suspension.waits)}
    except BodyError as error:
        if not error.deliberate:
            await _keep({"raised": str(error)}, permit)
        if isinstance(error.cause, flyte.errors.NonRecoverableError):
            raise flyte.errors.NonRecoverableError(str(error), BODY_RAISED) from error.cause
        if not error.deliberate:
            raise flyte.errors.RuntimeUserError(BODY_RAISED, str(error)) from error.cause
        report = {"error": str(error)}  # A value, so that Flyte does not retry it.
    except Exception as error:
        if isinstance(error, UnstorableResultError) and not (scope and error in scope.totals.faults.values()):
            report = {"unstorable": str(error)}
        elif classify(error).ends_attempt and not isinstance(error, flyte.errors.RuntimeSystemError):
            raise flyte.errors.RuntimeUserError(FAULT + type(error).__name__, str(error)) from error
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
    scope = CallScope.unpacked(PackedScope(**call))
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


async def _delivered(report: Json, longest: int) -> str:
    text, task = dumps(report), current_task()
    if len(text) <= longest or not (task and task.on_cluster):
        return text
    store, name = Stores().of_flyte_run, digest(text, 64)
    await store.records.create(RESULTS, name, report)
    return dumps({"stored": [store.location, name]})
