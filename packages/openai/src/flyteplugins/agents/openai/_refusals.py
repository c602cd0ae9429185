"""Refuse the SDK features that cannot be recorded."""

from collections.abc import Mapping
from typing import Any

import agents
from agents import Agent, FunctionTool, Handoff, RunConfig
from agents.sandbox import SandboxAgent

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import RunOptions, unrecordable

from . import _sdk
from ._tools import check_context

# These run on the provider's side, within a model turn.
_HOSTED = (
    agents.CodeInterpreterTool,
    agents.FileSearchTool,
    agents.ImageGenerationTool,
    agents.ProgrammaticToolCallingTool,
    agents.ToolSearchTool,
    agents.WebSearchTool,
)


def check_run(input: object, config: RunConfig, keywords: Mapping[str, Any], options: RunOptions) -> None:
    if not isinstance(input, str | list):
        raise ConfigError(f"The input must be text or a list of input items, not a {type(input).__name__}.")
    _check_keywords({**keywords, "run_config": config}, options)


def check_agent(agent: Agent[Any], options: RunOptions, seen: set[int]) -> None:
    """Check an agent, its tools, and every agent that it can call or hand off to."""
    if id(agent) in seen:
        return
    seen.add(id(agent))
    if options.durable and isinstance(agent, SandboxAgent):
        raise unrecordable(f"The SandboxAgent {agent.name!r}", "Use an Agent whose tools are Flyte tasks.")
    for tool in agent.tools:
        check_tool(tool, options)
        if isinstance(tool, FunctionTool) and (sub_agent := _sdk.sub_agent_of(tool)):
            _check_keywords(_sdk.agent_tool_keywords(tool), options)
            check_agent(sub_agent, options, seen)
    for handoff in agent.handoffs:
        target = _sdk.handoff_target(handoff) if isinstance(handoff, Handoff) else handoff
        if isinstance(target, Agent):
            check_agent(target, options, seen)


def check_tool(tool: agents.Tool, options: RunOptions) -> None:
    if isinstance(tool, FunctionTool) or not options.durable:
        check_context(tool, options)
    elif isinstance(tool, agents.HostedMCPTool):
        if tool.tool_config.get("require_approval") != "never":
            raise unrecordable(
                f"The approvals of the HostedMCPTool {tool.tool_config.get('server_label')!r}",
                'Connect the server through mcp_servers=, or set require_approval to "never".',
            )
    elif not (isinstance(tool, _HOSTED) or (isinstance(tool, agents.ShellTool) and tool.executor is None)):
        raise unrecordable(f"The {type(tool).__name__} `{tool.name}`", "Offer what it does as a function tool.")


def _check_keywords(keywords: Mapping[str, Any], options: RunOptions) -> None:
    if not options.durable:
        return
    for name in ("session", "conversation_id"):
        if keywords.get(name) is not None:
            raise unrecordable(f"A run with {name}=", "A retry would add its messages twice. Use memory_key=.")
    if getattr(keywords.get("run_config"), "sandbox", None) is not None:
        raise unrecordable("A run with RunConfig.sandbox", "Use an Agent whose tools are Flyte tasks.")
