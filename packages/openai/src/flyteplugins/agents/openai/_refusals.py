"""What the SDK can do and a journal cannot follow."""

from collections.abc import Mapping
from typing import Any

import agents
from agents import Agent, FunctionTool, Handoff, RunConfig
from agents.sandbox import SandboxAgent

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import unrecordable

from . import _sdk

# These run on the provider's side, within a model turn.
_HOSTED = (
    agents.CodeInterpreterTool,
    agents.FileSearchTool,
    agents.ImageGenerationTool,
    agents.ProgrammaticToolCallingTool,
    agents.ToolSearchTool,
    agents.WebSearchTool,
)


def check_run(agent: Agent[Any], input: object, config: RunConfig, keywords: Mapping[str, Any]) -> None:
    if not isinstance(input, str | list):
        raise ConfigError(f"The input is text or a list of input items, not a {type(input).__name__}.")
    _check_keywords({**keywords, "run_config": config})
    check_agent(agent, set())


def check_agent(agent: Agent[Any], seen: set[int]) -> None:
    """Check an agent and all that it can reach."""
    if id(agent) in seen:
        return
    seen.add(id(agent))
    if isinstance(agent, SandboxAgent):
        raise unrecordable(f"The SandboxAgent {agent.name!r}", "Use an Agent whose tools are Flyte tasks.")
    for tool in agent.tools:
        check_tool(tool)
        if isinstance(tool, FunctionTool) and (sub_agent := _sdk.agent_behind(tool)):
            _check_keywords(_sdk.agent_tool_keywords(tool))
            check_agent(sub_agent, seen)
    for handoff in agent.handoffs:
        target = _sdk.handoff_target(handoff) if isinstance(handoff, Handoff) else handoff
        if isinstance(target, Agent):
            check_agent(target, seen)


def check_tool(tool: agents.Tool) -> None:
    if isinstance(tool, FunctionTool):
        if tool.needs_approval:
            raise unrecordable(f"The approval that `{tool.name}` needs", "Remove needs_approval.")
    elif isinstance(tool, agents.HostedMCPTool):
        if tool.tool_config.get("require_approval") != "never":
            raise unrecordable(
                f"The approvals of the HostedMCPTool {tool.tool_config.get('server_label')!r}",
                'Connect the server through mcp_servers=, or set require_approval to "never".',
            )
    elif not (isinstance(tool, _HOSTED) or (isinstance(tool, agents.ShellTool) and tool.executor is None)):
        raise unrecordable(f"The {type(tool).__name__} `{tool.name}`", "Offer what it does as a function tool.")


def _check_keywords(keywords: Mapping[str, Any]) -> None:
    for name in ("session", "conversation_id"):
        if keywords.get(name) is not None:
            raise unrecordable(
                f"A run with {name}=", "A retry would add its messages twice. Pass the history as the input."
            )
    if getattr(keywords.get("run_config"), "sandbox", None) is not None:
        raise unrecordable("A run with RunConfig.sandbox", "Use an Agent whose tools are Flyte tasks.")
