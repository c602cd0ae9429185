"""Run a function tool as the SDK does."""

import asyncio
import contextlib
from typing import Any

from flyteplugins.agents.core.adapter import in_thread, private_names

with private_names("openai-agents", adapter="openai") as require:
    from agents import FunctionTool, RunContextWrapper
    from agents.run_internal import guardrails
    from agents.tool import (
        _DEFAULT_FAILURE_HANDLED_ATTR,
        _SYNC_FUNCTION_TOOL_MARKER,
        _invoke_function_tool_with_metadata,
    )
    from agents.tool_context import ToolContext
    from agents.util._approvals import evaluate_function_tool_approval

    require(guardrails, "_input_guardrail_tool_gate", "raise_if_input_guardrail_rejected")
    require(ToolContext, "_custom_data")


async def invoke(tool: FunctionTool, context: ToolContext[Any], arguments: str) -> tuple[Any, bool]:
    """Run a tool as the SDK does, timeout included. Returns its output, and whether that is the SDK's error text."""
    is_sync = getattr(tool.on_invoke_tool, _SYNC_FUNCTION_TOOL_MARKER, False)
    with in_thread() if is_sync else contextlib.nullcontext():
        result = await _invoke_function_tool_with_metadata(function_tool=tool, context=context, arguments=arguments)
    return result.output, result.is_sdk_generated_error


async def needs_approval(tool: FunctionTool, context: RunContextWrapper[Any], arguments: str, call_id: str) -> bool:
    if tool.needs_approval is False:
        return False
    return (await evaluate_function_tool_approval(tool, context, arguments, call_id)).outcome != "invoke"


async def wait_for_input_guardrails() -> None:
    """Wait for the input guardrails that run beside the current run's first turn, and raise if one has tripped."""
    gate = guardrails._input_guardrail_tool_gate.get()
    if gate and gate.task:
        await asyncio.shield(gate.task)
    guardrails.raise_if_input_guardrail_rejected()


def mark_failed(context: ToolContext[Any]) -> None:
    """Mark the call's output as error text, so that the SDK does not validate it against the output schema."""
    setattr(context, _DEFAULT_FAILURE_HANDLED_ATTR, True)


def custom_data(context: ToolContext[Any]) -> dict[str, Any] | None:
    return context._custom_data


def set_custom_data(context: ToolContext[Any], data: dict[str, Any] | None) -> None:
    context._custom_data = data
