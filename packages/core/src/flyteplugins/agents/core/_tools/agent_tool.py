"""Converts Flyte's own `AgentTool` into one of our tools."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

from .markers import Task

if TYPE_CHECKING:
    from flyte.ai.agents import AgentTool


def is_agent_tool(target: object) -> "TypeGuard[AgentTool]":
    module = sys.modules.get("flyte.ai.agents")  # If it has not been imported, no `AgentTool` can exist.
    return module is not None and isinstance(target, module.AgentTool)


def adopted(agent_tool: "AgentTool", options: Mapping[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any] | None]:
    """Return the function to call for an `AgentTool`, the tool's options, and its parameter schema.

    The schema is `None` if it can be read from the function's signature.
    """
    defaults = {key: getattr(agent_tool, key) for key in ("name", "description", "requires_approval")}
    if agent_tool.target is not None and agent_tool.call_handler is None:
        return agent_tool.target, defaults | dict(options), None

    async def call(task: Task) -> Any:
        return await (
            agent_tool.aio(**task.inputs) if agent_tool.call_handler else agent_tool.execute(dict(task.inputs))
        )

    return call, defaults | dict(options), agent_tool.parameters
