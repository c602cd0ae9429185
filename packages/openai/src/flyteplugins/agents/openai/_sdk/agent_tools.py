"""Reach the agent behind a handoff, or behind a tool that `Agent.as_tool` made.

`as_tool` keeps its agent and its options only in a closure, which calls the SDK's own `Runner`. No public hook lets a
caller wrap that agent's model object or tools, and the options cannot be read back to call `as_tool` anew.
`set_default_agent_runner` could catch the call, but it is global, and the SDK says that it is not public. So this
module runs a copy of the closure in which a few variables are replaced. The user's tool is not changed.
"""

import copy
import inspect
import types
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from flyteplugins.agents.core.adapter import private_names


def _implementation(tool: "FunctionTool") -> Any:
    return tool.on_invoke_tool._invoke_tool_impl  # type: ignore[attr-defined]


def _variables(func: types.FunctionType) -> types.SimpleNamespace:
    return types.SimpleNamespace(__name__="Agent.as_tool", **inspect.getclosurevars(func).nonlocals)


with private_names("openai-agents", adapter="openai") as require:
    from agents import Agent, FunctionTool, Handoff, RunConfig
    from agents.tool_context import ToolContext

    require(Handoff, "_agent_ref")
    require(FunctionTool, "_agent_instance")
    _sample = _implementation(Agent("sample").as_tool(None, None))
    require(_variables(_sample), "func")
    require(_variables(_sample.__wrapped__), "self", "hooks", "session", "conversation_id", "resolve_run_config")
    require(_variables(_sample.__wrapped__), "on_stream", "custom_output_extractor")

Invoke: TypeAlias = Callable[[ToolContext[Any], str], Awaitable[Any]]


def handoff_target(handoff: Handoff[Any, Any]) -> Agent[Any] | None:
    """Return the agent of a handoff that `agents.handoff` made, or `None` for one that was built by hand."""
    target = handoff._agent_ref and handoff._agent_ref()
    return target if isinstance(target, Agent) else None


def set_handoff_target(handoff: Handoff[Any, Any], agent: Agent[Any]) -> None:
    handoff._agent_ref = weakref.ref(agent)


def sub_agent_of(tool: FunctionTool) -> Agent[Any] | None:
    """Return the agent of a tool that `Agent.as_tool` made, or `None` for any other tool."""
    agent: Agent[Any] | None = tool._agent_instance
    return agent


def agent_tool_keywords(tool: FunctionTool, inherited: RunConfig | None = None) -> dict[str, Any]:
    """Return the keywords with which an `as_tool` tool runs its agent, given the config of the run that calls it."""
    found = _variables(_implementation(tool).__wrapped__)
    names = "hooks", "session", "conversation_id", "on_stream", "custom_output_extractor"
    keywords = {name: getattr(found, name) for name in names}
    return keywords | {"run_config": found.resolve_run_config(inherited) or RunConfig()}


def agent_tool_runner(tool: FunctionTool, agent: Agent[Any], keywords: dict[str, Any]) -> Invoke:
    """Return a copy of an `as_tool` tool's function that has no error handler, and runs `agent` with `keywords`."""
    outer = _implementation(tool)
    inner = _with_cells(
        outer.__wrapped__,
        self=agent,
        resolve_run_config=lambda _: keywords["run_config"],
        **{name: keywords[name] for name in ("hooks", "session", "on_stream", "custom_output_extractor")},
    )
    return _with_cells(outer, func=inner)


def with_implementation(tool: FunctionTool, implementation: Invoke) -> FunctionTool:
    """Return a copy of a tool that calls `implementation`, inside the SDK's usual error handling."""
    copied = copy.copy(tool)
    vars(copied.on_invoke_tool)["_invoke_tool_impl"] = implementation
    return copied


def _with_cells(func: types.FunctionType, /, **values: object) -> types.FunctionType:
    cells = dict(zip(func.__code__.co_freevars, func.__closure__ or (), strict=True))
    cells |= {name: types.CellType(value) for name, value in values.items()}
    return types.FunctionType(func.__code__, func.__globals__, func.__name__, func.__defaults__, tuple(cells.values()))
