"""Record output functions as steps. In this SDK, a handoff is an output function that runs another agent."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import pydantic
from pydantic_ai import ModelRetry, NativeOutput, PromptedOutput, RunContext, TextOutput, ToolOutput
from pydantic_ai.exceptions import ToolRetryError

from flyteplugins.agents.core.adapter import Call, Outcome, return_type

from ._steps import Steps


async def record_output(
    steps: Steps, ctx: RunContext[Any], call: Call, work: Callable[[], Awaitable[object]]
) -> object:
    """Run or replay an output function, and return its value with its original type."""
    declared = {_name(function): return_type(function) for function in _functions(ctx.agent and ctx.agent.output_type)}

    async def execute() -> Outcome:
        try:
            result = await work()
        except (ModelRetry, ToolRetryError, pydantic.ValidationError) as error:
            return Outcome(value=str(error), failed=True)
        outcome = Outcome.exact(call.name, result, warn=steps.run.options.durable)
        if outcome.value is result or len(declared) != 1:
            return outcome
        # The declared type serves if a deploy renames the result's class.
        return dataclasses.replace(outcome, extra={"type": next(iter(declared))})

    outcome = await steps.call(call, execute, ctx.usage)
    if outcome.failed:
        raise ModelRetry(outcome.text)
    return _restore(outcome, _resolve((outcome.extra or {}).get("type"), declared))


def _restore(outcome: Outcome, kind: Any) -> object:
    if outcome.media_type:  # Only in format 1.
        return pydantic.TypeAdapter(pydantic.Base64Bytes).validate_python(outcome.value)
    return outcome.as_type(kind)


def _resolve(name: str | None, declared: dict[str, Any]) -> Any:
    """Look up a function's return type, or a class that is already loaded. A record never causes an import."""
    if name is None or name in declared:
        return declared.get(name or "", Any)
    module, _, path = name.partition(":")
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module))
    return found if isinstance(found, type) else Any


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _functions(spec: object) -> Iterator[Callable[..., Any]]:
    if isinstance(spec, ToolOutput):
        yield from _functions(spec.output)
    elif isinstance(spec, NativeOutput | PromptedOutput):
        yield from _functions(spec.outputs)
    elif isinstance(spec, TextOutput):
        yield spec.output_function
    elif isinstance(spec, Sequence) and not isinstance(spec, str):
        for item in spec:
            yield from _functions(item)
    elif inspect.isroutine(spec):
        yield spec
