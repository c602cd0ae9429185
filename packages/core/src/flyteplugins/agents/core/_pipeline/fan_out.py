"""One target, run once for each element of a list."""

import asyncio
import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias, Unpack

from .._codec import digest
from .._digests import Digest
from .._errors import ConfigError, DriftError, JournalError, RunConflictError
from .._flyte import references
from .._keywords import RecordingKeywords
from .._records.paths import StepPath, segment
from .._run.open_run import DigestedInput, open_run
from .._run.options import RunOptions
from .._run.outcome import Outcome
from .._run.run import Run
from .._run.scope import current_call, holding
from .._run.steps import Call
from .._tools.tool import can_be_stopped
from .change import lasting
from .nodes import Node
from .paths import nodes
from .record import Note, recorded
from .runner import SDK, entrypoints
from .step import Step, StepDeniedError, inherited_options
from .target import Target
from .transform import STransform, make_step
from .values import as_declared, from_outcome, to_outcome

ElementId: TypeAlias = str | int
_ID = "element_id"


async def fan_out(
    target: Any,
    elements: Iterable[ElementId | Mapping[str, Any]],
    *,
    concurrency: int = 16,
    on_error: Literal["raise", "collect"] = "raise",
    inputs: Mapping[str, Any] | None = None,
    name: str | None = None,
    **options: Unpack[RecordingKeywords],
) -> dict[Any, Any]:
    """Run a target once for each element, and return the results by element id, in the elements' order.

    A result is recorded under its element's id, so a retry runs only what is unfinished, in whatever order it comes.

    Args:
        target: A function, a task, what core's `tool` made, a `step` or a pipeline.
        elements: Ids, or dicts with an `element_id`. An element's keys are layered over `tool_context` for the
            target's `Context` parameters, and over `inputs` for its other parameters, its template or its state.
        concurrency: How many run at once.
        on_error: "raise" cancels the others at the first error. "collect" gives the exception as that element's result.
        inputs: Values that all elements share.
        name: The fan-out's name, which is part of its identity. By default, it is made from the target's name.
        **options: `run_id`, `on_drift`, `tool_context`, `approval_callback`, `approval_timeout`, `labels`, `budget`,
            `on_wait`, `durable` and `observability`, as in `run_agent`.
    """
    if type(concurrency) is not int or concurrency < 1:
        raise ConfigError(f"concurrency= takes a whole number from 1, not {concurrency!r}.")
    if on_error not in ("raise", "collect"):
        raise ConfigError(f'on_error= takes "raise" or "collect", not {on_error!r}.')
    if refused := options.keys() & {"memory_key", "memory_window", "code_mode"}:
        raise ConfigError(f"{refused.pop()}= is an agent's option, not a fan-out's. Pass it to the agent's `step`.")
    work = target._node if isinstance(target, STransform) else make_step(target, None, None, {})
    by_id, shared = _by_id(elements), dict(inputs or {})
    results: dict[Any, Any] = dict.fromkeys(by_id)
    async with open_run(
        sdk=SDK,
        name=name or f"fan_out_{work.__name__}",
        input=DigestedInput(lambda digest_of: digest_of(lasting(shared)), hint=digest(sorted(map(str, by_id)))),
        options=RunOptions(**options),
        arguments={"elements": by_id},
    ) as run:
        if isinstance(work, Step):
            for element in by_id.values():
                work.inputs(shared | element)
                if work.tool:
                    work.tool.check(_options(run, element))
        run._attempt.given |= references.collect([shared, by_id])
        calls, pending = _target(work), collections.deque(by_id.items())

        async def worker() -> None:
            while pending:
                element_id, element = pending.popleft()
                try:
                    results[element_id] = await _run_element(run, work, calls, element, shared | element)
                except Exception as error:
                    error.add_note(f"In the element {element_id!r} of run {run.id!r}.")
                    if on_error == "raise" or isinstance(error, DriftError | JournalError | RunConflictError):
                        pending.clear()
                        raise
                    results[element_id] = error

        workers = [asyncio.ensure_future(worker()) for _ in range(min(concurrency, len(by_id)))]
        try:
            await asyncio.gather(*workers)
        except Exception:
            if isinstance(work, Step) and work.tool and not can_be_stopped(work.tool):
                await asyncio.wait(workers)  # They act whether or not they are cancelled, so their results must count.
            raise
        finally:
            for task in workers:
                task.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
        return run.finish(results, None).output


def _by_id(elements: Iterable[Any]) -> dict[ElementId, dict[str, Any]]:
    if isinstance(elements, str | Mapping):
        raise ConfigError(f"elements takes a list, not a {type(elements).__name__}.")
    found: dict[str, dict[str, Any]] = {}
    for given in elements:
        element = dict(given) if isinstance(given, Mapping) else {_ID: given}
        if type(element.get(_ID)) not in (str, int):
            raise ConfigError(f"An element is text, a whole number, or a dict with one as {_ID!r}, not {given!r}.")
        if found.setdefault(str(element[_ID]), element) is not element:
            raise ConfigError(f"Two elements have the id {element[_ID]!r}. Give each its own.")
    return {element[_ID]: element for element in found.values()}


def _options(run: Run, element: dict[str, Any]) -> RunOptions:
    return dataclasses.replace(run.options, tool_context={**(run.options.tool_context or {}), **element})


def _target(work: Node) -> Target:
    if isinstance(work, Step):
        return work.target()
    steps = tuple(node.target() for _, node in nodes(work) if isinstance(node, Step))
    return dataclasses.replace(Target.of(None), steps=steps)


async def _run_element(run: Run, work: Node, target: Target, element: dict[str, Any], state: dict[str, Any]) -> Any:
    async def execute() -> Outcome:
        call = current_call.get()
        assert call is not None
        with holding(current_call, dataclasses.replace(call, options=_options(run, element))):
            result: object
            if not isinstance(work, Step):
                options = inherited_options(run.options)._as_keywords()
                result = lasting(await entrypoints.run_agent(state, agent=work, **options))
            else:
                try:
                    result = as_declared(await work.execute(work.inputs(state), None), work.returns)
                except StepDeniedError as denial:
                    return Outcome(value=str(denial), failed=True)
        # Bytes have a form of their own, which stores them only once.
        return (
            Outcome.of(work.__name__, result)
            if type(result) is bytes
            else to_outcome(run._attempt, work.__name__, result)
        )

    path = StepPath(f"element-{segment(str(element[_ID]))}")
    call = Call(path, work.__name__, {_ID: element[_ID]})

    def describe(digest_of: Digest) -> Note:
        asked = digest(work.configuration(digest_of) if isinstance(work, Step) else work.__name__)
        return Note(asked=asked, subject=digest_of(lasting(element)), target=target)

    outcome = await recorded(run._attempt, path, call, describe, execute, repeatable=work.is_repeatable)
    return from_outcome(outcome, work.returns if isinstance(work, Step) else Any)
