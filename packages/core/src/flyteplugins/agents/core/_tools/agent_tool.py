"""Flyte's own `AgentTool` as one of our tools."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

from .markers import Task

if TYPE_CHECKING:
    from flyte.ai.agents import AgentTool


def is_agent_tool(target: object) -> "TypeGuard[AgentTool]":
    module = sys.modules.get("flyte.ai.agents")  # Nobody has one without having imported that.
    return module is not None and isinstance(target, module.AgentTool)


def adopted(made: "AgentTool", options: Mapping[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any] | None]:
    """What to call, its options, and its schema unless that can be read from what is called."""
    own = {"name": made.name, "description": made.description, "requires_approval": made.requires_approval}
    if made.target is not None and made.call_handler is None:
        return made.target, own | dict(options), None

    async def call(task: Task) -> Any:
        return await (made.aio(**task.inputs) if made.call_handler else made.execute(dict(task.inputs)))

    return call, own | dict(options), made.parameters
