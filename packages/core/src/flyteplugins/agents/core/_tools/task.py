"""A tool call as a Flyte child action: the parent's side, the child's side, and what passes between them."""

import dataclasses
import functools
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import flyte
import flyte.errors
from flyte.extend import AsyncFunctionTaskTemplate
from flyte.models import NativeInterface

from .. import _errors
from .._codec import Json, digest, dumps
from .._errors import AgentError, ToolTaskError, UnstorableResultError, find_fault
from .._flyte.context import current_task
from .._run.options import RunOptions
from .._run.outcome import Outcome
from .._run.scope import CallScope, Place, current_call, holding
from .._usage import Tokens, Usage, counts
from .body import BodyError, run_body

FunctionTask: TypeAlias = AsyncFunctionTaskTemplate[Any, Any, Any]

# Flyte's custom context reaches the child without becoming an input, so a task's cache key stays the same.
_CONTEXT_KEY = "flyteplugins.agents.call"
# Flyte reports a killed child and one that raised alike, but it keeps an error's code.
_BODY_RAISED = "ToolBodyRaised"
_FAULT = "AgentFault."


def derive(task: FunctionTask, resolver: object) -> FunctionTask:
    """The task that runs in place of `task` when it is a tool: the same but for how it reports its outcome."""

    @functools.wraps(task.func)
    async def child(**kwargs: Any) -> str:
        return await _run_child(task, kwargs)

    interface = NativeInterface(task.interface.inputs, {"o0": str}, task.interface.docstring)
    return dataclasses.replace(
        task, func=child, interface=interface, task_resolver=resolver, triggers=(), _call_as_synchronous=False
    )


async def run_task(name: str, task: FunctionTask, kwargs: Mapping[str, Any], model_errors: Collection[str]) -> Outcome:
    """Run a derived task as a child action. Raises as `run_body` does."""
    call = current_call.get()
    try:
        with _addressed(name, call, model_errors):
            report = json.loads(await task(**kwargs))
    except flyte.errors.BaseRuntimeError as error:
        if error.code == _BODY_RAISED:
            if call:
                call.faults.clear()
            raise BodyError(str(error), error, deliberate=False) from error
        if call:
            call.failed_tasks.append(task.name)
        raise _fault_from(name, error, call) from error
    if call:
        call.faults.clear()
        for run_id, (total, paid) in report["spent"].items():
            call.spent[run_id] = Usage(**total, paid=Tokens(**paid))
    if "unstorable" in report:
        raise UnstorableResultError(report["unstorable"])
    if "error" in report:
        raise BodyError(report["error"], _errors.ToolError(report["error"]), deliberate=True)
    return Outcome(value=report["result"], media_type=report["media_type"])


@contextmanager
def _addressed(name: str, call: CallScope | None, model_errors: Collection[str]) -> Iterator[None]:
    context: dict[str, Json] = {"tool": name, "model_errors": sorted(model_errors)}
    group = name
    if call:
        context["call"] = {
            "run_id": call.run_id,
            "path": call.path,
            "depth": call.depth,
            "stored": call.place is not None,
            "on_drift": call.options.on_drift,
        }
        # Flyte tells identical children apart by counting them, and a retry that replays one would count wrong.
        group = f"{call.path.replace('/', '-')}-{digest([call.run_id, call.path, call.generation], 8)}"
    with flyte.group(group), flyte.custom_context(**{_CONTEXT_KEY: dumps(context)}):
        yield


def _fault_from(name: str, error: flyte.errors.BaseRuntimeError, call: CallScope | None) -> BaseException:
    if error.code.startswith(_FAULT):
        if call and call.faults:  # The child ran in this process, so the exception itself is at hand.
            return next(iter(call.faults.values()))
        kind = getattr(_errors, error.code.removeprefix(_FAULT), None)
        if isinstance(kind, type) and issubclass(kind, AgentError):
            return kind(str(error))
    return ToolTaskError(f"The task behind the tool `{name}` failed ({error.code}): {error}\nA retry runs it again.")


async def _run_child(task: FunctionTask, kwargs: Mapping[str, Any]) -> str:
    context = json.loads(flyte.get_custom_context()[_CONTEXT_KEY])
    scope = _child_scope(context.get("call"))
    report: dict[str, Json]
    try:
        with holding(current_call, scope):
            outcome = await run_body(context["tool"], task.func, kwargs, context["model_errors"])
        report = {"result": outcome.value, "media_type": outcome.media_type}
    except BodyError as error:
        if isinstance(error.cause, flyte.errors.NonRecoverableError):
            raise flyte.errors.NonRecoverableError(str(error), _BODY_RAISED) from error.cause
        if not error.deliberate:
            raise flyte.errors.RuntimeUserError(_BODY_RAISED, str(error)) from error.cause
        report = {"error": str(error)}  # A value, so that Flyte does not retry it.
    except Exception as error:
        if isinstance(error, UnstorableResultError) and not (scope and error in scope.faults.values()):
            report = {"unstorable": str(error)}
        elif find_fault(error):
            raise flyte.errors.RuntimeUserError(_FAULT + type(error).__name__, str(error)) from error
        else:
            raise
    spent = scope.spent if scope else {}
    return dumps(report | {"spent": {key: [counts(usage), counts(usage.paid)] for key, usage in spent.items()}})


def _child_scope(call: dict[str, Json] | None) -> CallScope | None:
    """The call as this attempt of the child sees it: with a new `Place`, so that a retry counts its runs anew."""
    if call is None:
        return None
    run_id, path = call["run_id"], call["path"]
    place = Place(("call", run_id, path)) if call["stored"] else None
    if (shared := current_call.get()) and (shared.run_id, shared.path) == (run_id, path):
        return dataclasses.replace(shared, place=place, task=current_task())
    options = RunOptions(on_drift=call["on_drift"])
    return CallScope(run_id=run_id, path=path, place=place, options=options, depth=call["depth"])
