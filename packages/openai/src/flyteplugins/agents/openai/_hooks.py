"""Make the decisions of tool guardrails, `tool_use_behavior`, error handlers and handoffs stand in a replay."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from agents import (
    Agent,
    FunctionTool,
    FunctionToolResult,
    Handoff,
    RunContextWrapper,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolOutputGuardrail,
    ToolsToFinalOutputFunction,
    ToolsToFinalOutputResult,
)
from agents.tool_context import ToolContext

from flyteplugins.agents.core import AgentError, DriftError
from flyteplugins.agents.core.adapter import Branch, Call, Decision, DecisionPoint, Outcome

from . import _sdk
from ._session_edits import with_edits
from ._turns import Turns

T = TypeVar("T")
G = TypeVar("G", ToolInputGuardrail[Any], ToolOutputGuardrail[Any])

_INPUT, _OUTPUT = "tool_input_guardrails", "tool_output_guardrails"
_IS_STEP = "is_step"


def guard_tool(tool: FunctionTool, turns: Turns, original: Callable[[Any], Any]) -> FunctionTool:
    """Change the adapter's copy of a tool, so that a call or an output that was rejected once stays rejected."""
    invoke = tool.on_invoke_tool

    async def guarded(context: ToolContext[Any], arguments: str) -> object:
        await turns.wait_for_guardrails()
        context.agent = original(context.agent)
        # A guardrail applies the recorded decision itself, but a deploy may have removed the last one.
        decision = await _point(turns, _INPUT, context).settle(Decision(), record=False)
        if decision.goes_on:
            output = await invoke(context, arguments)
            if tool.tool_output_guardrails:
                return output
            if (decision := await _point(turns, _OUTPUT, context).settle(Decision(), record=False)).goes_on:
                return output
        _sdk.mark_failed(context)
        return decision.value

    tool.on_invoke_tool = guarded
    for kind in (_INPUT, _OUTPUT):
        if given := getattr(tool, kind):
            last = len(given) - 1
            setattr(tool, kind, [_guardrail(one, kind, turns, original, i == last) for i, one in enumerate(given)])
    return tool


def _point(turns: Turns, kind: str, context: ToolContext[Any]) -> DecisionPoint:
    branch, call = turns.run.branch(), Call(context.tool_call_id, context.qualified_tool_name, context.tool_arguments)
    return branch.before_call(call, kind) if kind == _INPUT else branch.after_call(call, kind)


def _guardrail(guardrail: G, kind: str, turns: Turns, original: Callable[[Any], Any], is_last: bool) -> G:
    """A guardrail may always trip, and may reject any call that has not finished, whatever it said before."""

    async def run(data: Any) -> ToolGuardrailFunctionOutput:
        output = await guardrail.run(dataclasses.replace(data, agent=original(data.agent)))
        behavior, point = output.behavior, _point(turns, kind, data.context)
        if behavior["type"] == "raise_exception" or (behavior["type"] == "allow" and not is_last):
            return output
        now = Decision("reject", behavior["message"]) if behavior["type"] == "reject_content" else Decision()
        decision = await point.settle(now, record=kind == _OUTPUT)
        if decision == now:
            return output
        if decision.goes_on:
            return ToolGuardrailFunctionOutput.allow(output.output_info)
        return ToolGuardrailFunctionOutput.reject_content(decision.value, output.output_info)

    copied = copy.copy(guardrail)
    vars(copied)["run"] = run
    return copied


def tool_use_behavior(given: ToolsToFinalOutputFunction, turns: Turns) -> ToolsToFinalOutputFunction:
    async def decide(context: RunContextWrapper[Any], results: list[FunctionToolResult]) -> ToolsToFinalOutputResult:
        result = await resolved(given(context, results))
        now = Decision.giving("stop", result.final_output) if result.is_final_output else Decision()
        if (decision := await turns.run.branch().decision("tool_use_behavior").settle(now)) == now:
            return result
        return ToolsToFinalOutputResult(not decision.goes_on, decision.result())

    return decide


def error_handler(kind: str, given: Callable[[Any], object], branch: Branch) -> Callable[[Any], Awaitable[object]]:
    async def handle(data: object) -> object:
        result = await resolved(given(data))
        now = Decision() if result is None else Decision.giving("answer", result)
        decision = await branch.decision(f"the {kind} handler").settle(now, record=False)
        return result if decision == now else decision.result()

    return handle


class _RefusedError(Exception):
    """The handoff failed, and this is the text that its `failure_error_function` gave."""


def recording_handoff(
    handoff: Handoff[Any, Any], turns: Turns, adopt: Callable[[Agent[Any]], Agent[Any]], known: list[Agent[Any]]
) -> Handoff[Any, Any]:
    """Return a copy of a handoff that always goes where it first went, or fails as it first did.

    Its `on_handoff` is a step, so it acts once, and what it changed in the context comes back in a replay.

    `adopt` returns the adapter's copy of an agent, and `known` lists the agents that the run has met.
    """

    target, branch = _sdk.handoff_target(handoff), turns.run.branch()

    async def hand_off(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
        candidates: list[object] = []

        async def invoke() -> Outcome:
            try:
                candidates.append(agent := await handoff.on_invoke_handoff(context, arguments))
            except Exception as error:
                if handoff.failure_error_function is None or isinstance(error, AgentError):
                    raise
                text = await resolved(handoff.failure_error_function(context, error))
                return Outcome(value={"error": text}, failed=True)
            return Outcome(value={"agent": agent.name})

        await turns.wait_for_guardrails()
        point = branch.before_call(turns.first_call_to(handoff.tool_name), "on_handoff")
        # A handoff that was built by hand runs in each attempt, because nothing else can give its agent.
        # So does one that an earlier version recorded, when `on_handoff` was not a step.
        if target is None or (point.recorded and _IS_STEP not in point.recorded.value):
            value = (await invoke()).value
        else:
            step = functools.partial(branch.step, Call("", handoff.tool_name, arguments))
            value = (await with_edits([turns.session], context, step, invoke)).value | {_IS_STEP: True}
        now = Decision("refuse" if "error" in value else f"hand off to {value['agent']!r}", value)
        decision = await point.settle(now)
        if "error" in decision.value:
            raise _RefusedError(decision.value["error"])
        for found in (*candidates, target, *known):
            if isinstance(found, Agent) and found.name == decision.value["agent"]:
                return adopt(found)
        raise DriftError(
            f"In run {turns.run.id!r}, `{handoff.tool_name}` decided to {decision.action}, and would now {now.action}. "
            'Make it return that agent again, or pass on_drift="rerun" to go on with the new decision.'
        )

    def failure_text(context: RunContextWrapper[Any], error: Exception) -> str:
        if not isinstance(error, _RefusedError):
            raise error
        return str(error)

    copied = copy.copy(handoff)
    copied.on_invoke_handoff, copied.failure_error_function = hand_off, failure_text
    if target:
        _sdk.set_handoff_target(copied, adopt(target))
    return copied


async def resolved(value: T | Awaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value
