"""All that we use of the SDK's internals. The bound on its version, and the tests, keep this file true."""

import asyncio
import copy
import inspect
import types
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import httpx2
from agents import Agent, FunctionTool, Handoff, Model, OpenAIResponsesWSModel, RunConfig, RunResult
from agents.models import openai_provider
from agents.tool import _DEFAULT_FAILURE_HANDLED_ATTR, _invoke_function_tool_with_metadata
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval
from openai import AsyncOpenAI, DefaultAsyncHttpx2Client

Invoke: TypeAlias = Callable[[ToolContext[Any], str], Awaitable[Any]]

_pools: dict[asyncio.AbstractEventLoop, httpx2.AsyncClient] = {}


def on_this_loop(model: Model) -> Model:
    """A model that does not use the SDK's one connection pool, which breaks on any event loop but its first.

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


async def invoke(tool: FunctionTool, context: ToolContext[Any], arguments: str) -> tuple[Any, bool]:
    """Run a tool as the SDK does, timeout included. Gives its output, and whether that is the SDK's error text."""
    result = await _invoke_function_tool_with_metadata(function_tool=tool, context=context, arguments=arguments)
    return result.output, result.is_sdk_generated_error


async def needs_approval(tool: FunctionTool, context: ToolContext[Any], arguments: str) -> bool:
    return (await evaluate_function_tool_approval(tool, context, arguments, context.tool_call_id)).outcome != "invoke"


def mark_failed(context: ToolContext[Any]) -> None:
    """Say that the call's output is error text, which the SDK must not hold to the tool's output schema."""
    setattr(context, _DEFAULT_FAILURE_HANDLED_ATTR, True)


def custom_data(context: ToolContext[Any]) -> dict[str, Any] | None:
    return context._custom_data


def set_custom_data(context: ToolContext[Any], data: dict[str, Any] | None) -> None:
    context._custom_data = data


def set_last_agent(result: RunResult, agent: Agent[Any]) -> None:
    result._last_agent = agent


def handoff_target(handoff: Handoff[Any, Any]) -> object:
    return handoff._agent_ref and handoff._agent_ref()


def agent_behind(tool: FunctionTool) -> Agent[Any] | None:
    """The agent of a tool that `Agent.as_tool` made."""
    agent: Agent[Any] | None = tool._agent_instance
    return agent


def agent_tool_keywords(tool: FunctionTool) -> dict[str, Any]:
    """The arguments of `Agent.as_tool` that shape the sub-agent's run."""
    found = inspect.getclosurevars(_implementation(tool).__wrapped__).nonlocals
    return {**found, "run_config": found["resolve_run_config"](None)}


def agent_tool_runner(tool: FunctionTool, agent: Agent[Any], configure: Callable[[RunConfig], RunConfig]) -> Invoke:
    """The function behind an `as_tool` tool, running `agent` in place of its own, and with no error handler.

    The SDK keeps the agent and every option in that function's closure. Swapping two cells of a copy keeps all the
    others, which calling `as_tool` anew would lose.
    """
    outer = _implementation(tool)
    resolve = inspect.getclosurevars(outer.__wrapped__).nonlocals["resolve_run_config"]
    inner = _with_cells(
        outer.__wrapped__, self=agent, resolve_run_config=lambda parent: configure(resolve(parent) or RunConfig())
    )
    return _with_cells(outer, func=inner)


def with_implementation(tool: FunctionTool, implementation: Invoke) -> FunctionTool:
    """A copy of a tool that keeps the SDK's error handling around another function."""
    copied = copy.copy(tool)
    vars(copied.on_invoke_tool)["_invoke_tool_impl"] = implementation
    return copied


def _implementation(tool: FunctionTool) -> Any:
    return vars(tool.on_invoke_tool)["_invoke_tool_impl"]


def _with_cells(func: types.FunctionType, /, **values: object) -> types.FunctionType:
    cells = dict(zip(func.__code__.co_freevars, func.__closure__ or (), strict=True))
    cells |= {name: types.CellType(value) for name, value in values.items()}
    return types.FunctionType(func.__code__, func.__globals__, func.__name__, func.__defaults__, tuple(cells.values()))
