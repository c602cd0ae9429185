"""Every use of the SDK's private API. Check this file first when the SDK is upgraded."""

import asyncio
import contextlib
import copy
import inspect
import types
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import httpx2
from agents import Agent, FunctionTool, Handoff, Model, OpenAIResponsesWSModel, RunConfig, RunResult, Usage
from agents.models import openai_provider
from agents.run_internal import guardrails
from agents.tool import _DEFAULT_FAILURE_HANDLED_ATTR, _SYNC_FUNCTION_TOOL_MARKER, _invoke_function_tool_with_metadata
from agents.tool_context import ToolContext
from agents.usage import _extract_raw_usage_snapshot, _response_usage_to_usage
from agents.util._approvals import evaluate_function_tool_approval
from openai import AsyncOpenAI, DefaultAsyncHttpx2Client
from openai.types.responses import Response

from flyteplugins.agents.core.adapter import in_thread

Invoke: TypeAlias = Callable[[ToolContext[Any], str], Awaitable[Any]]

_pools: dict[asyncio.AbstractEventLoop, httpx2.AsyncClient] = {}


def with_pool_for_this_loop(model: Model) -> Model:
    """Return a model with a connection pool for this event loop. The SDK's shared pool works only on its first loop.

    Each attempt of a sync task has a loop of its own.
    """
    client = getattr(model, "_client", None)
    if not isinstance(client, AsyncOpenAI) or client._client is not openai_provider._http_client:
        return model
    if isinstance(model, OpenAIResponsesWSModel):  # The SDK keeps one of these per loop.
        return model
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        for closed in [other for other in list(_pools) if other.is_closed()]:
            _pools.pop(closed, None)
        _pools[loop] = DefaultAsyncHttpx2Client()
    copied = copy.copy(model)
    vars(copied)["_client"] = client.with_options(http_client=_pools[loop])
    return copied


def stream_usage(response: Response) -> Usage:
    return _response_usage_to_usage(response.usage)


def raw_stream_usage(response: Response) -> dict[str, Any] | None:
    return _extract_raw_usage_snapshot(response)


async def invoke(tool: FunctionTool, context: ToolContext[Any], arguments: str) -> tuple[Any, bool]:
    """Run a tool as the SDK does, timeout included. Returns its output, and whether that is the SDK's error text."""
    is_sync = getattr(tool.on_invoke_tool, _SYNC_FUNCTION_TOOL_MARKER, False)
    with in_thread() if is_sync else contextlib.nullcontext():
        result = await _invoke_function_tool_with_metadata(function_tool=tool, context=context, arguments=arguments)
    return result.output, result.is_sdk_generated_error


async def needs_approval(tool: FunctionTool, context: ToolContext[Any], arguments: str) -> bool:
    return (await evaluate_function_tool_approval(tool, context, arguments, context.tool_call_id)).outcome != "invoke"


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


def set_last_agent(result: RunResult, agent: Agent[Any]) -> None:
    result._last_agent = agent


def handoff_target(handoff: Handoff[Any, Any]) -> object:
    return handoff._agent_ref and handoff._agent_ref()


def sub_agent_of(tool: FunctionTool) -> Agent[Any] | None:
    """Return the agent of a tool that `Agent.as_tool` made, or `None` for any other tool."""
    agent: Agent[Any] | None = tool._agent_instance
    return agent


def agent_tool_keywords(tool: FunctionTool) -> dict[str, Any]:
    """Return the arguments of `Agent.as_tool` that configure the sub-agent's run."""
    found = inspect.getclosurevars(_implementation(tool).__wrapped__).nonlocals
    return {**found, "run_config": found["resolve_run_config"](None)}


def agent_tool_runner(
    tool: FunctionTool, agent: Agent[Any], configure: Callable[[RunConfig], RunConfig], wrap_hooks: Callable[[Any], Any]
) -> Invoke:
    """Return a copy of an `as_tool` tool's function that runs `agent` instead, and has no error handler.

    The SDK keeps the agent and every option in that function's closure. Swapping three cells of a copy keeps all the
    others, which calling `as_tool` anew would lose.
    """
    outer = _implementation(tool)
    found = inspect.getclosurevars(outer.__wrapped__).nonlocals
    inner = _with_cells(
        outer.__wrapped__,
        self=agent,
        hooks=wrap_hooks(found["hooks"]),
        resolve_run_config=lambda parent: configure(found["resolve_run_config"](parent) or RunConfig()),
    )
    return _with_cells(outer, func=inner)


def with_implementation(tool: FunctionTool, implementation: Invoke) -> FunctionTool:
    """Return a copy of a tool that calls `implementation`, inside the SDK's usual error handling."""
    copied = copy.copy(tool)
    vars(copied.on_invoke_tool)["_invoke_tool_impl"] = implementation
    return copied


def _implementation(tool: FunctionTool) -> Any:
    return vars(tool.on_invoke_tool)["_invoke_tool_impl"]


def _with_cells(func: types.FunctionType, /, **values: object) -> types.FunctionType:
    cells = dict(zip(func.__code__.co_freevars, func.__closure__ or (), strict=True))
    cells |= {name: types.CellType(value) for name, value in values.items()}
    return types.FunctionType(func.__code__, func.__globals__, func.__name__, func.__defaults__, tuple(cells.values()))
