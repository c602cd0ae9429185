"""Refuse the SDK features that cannot be recorded."""

from collections.abc import Mapping
from typing import Any

import agents
from agents import Agent, FunctionTool, Handoff, RunState
from agents.sandbox import SandboxAgent
from agents.sandbox.capabilities import Memory

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import RunOptions, unrecordable

from . import _sdk
from ._tools import check_context

_LOCAL_SANDBOX = "unix_local"
_KNOWN = (
    # These run on the provider's side, within a model turn.
    *(agents.CodeInterpreterTool, agents.FileSearchTool, agents.HostedMCPTool, agents.ImageGenerationTool),
    *(agents.ProgrammaticToolCallingTool, agents.ToolSearchTool, agents.WebSearchTool),
    # The calls of these are steps.
    *(agents.ApplyPatchTool, agents.ComputerTool, agents.CustomTool, agents.LocalShellTool, agents.ShellTool),
)


def check_run(input: object, keywords: Mapping[str, Any], options: RunOptions) -> None:
    if not isinstance(input, str | list | RunState):
        raise ConfigError(f"The input must be text, a list of input items or a RunState, not a {type(input).__name__}.")
    if isinstance(input, RunState) and options.memory_key is not None:
        raise ConfigError("memory_key= and a RunState each give the conversation so far. Pass one of them.")
    _check_keywords(keywords, options)


def check_agent(agent: Agent[Any], options: RunOptions, seen: set[int]) -> None:
    """Check an agent, its tools, and every agent that it can call or hand off to."""
    if id(agent) in seen:
        return
    seen.add(id(agent))
    capabilities = agent.capabilities if options.durable and isinstance(agent, SandboxAgent) else ()
    if any(isinstance(one, Memory) and one.generate for one in capabilities):
        raise unrecordable(
            f"The memory generation of the SandboxAgent {agent.name!r}",
            "It calls the model when the sandbox closes, outside the run. Use Memory(generate=None).",
        )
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
    elif not isinstance(tool, _KNOWN):
        raise unrecordable(f"The tool {type(tool).__name__}", "Offer what it does as a function tool.")


def _check_keywords(keywords: Mapping[str, Any], options: RunOptions) -> None:
    if not options.durable:
        return
    if keywords.get("conversation_id") is not None:
        raise unrecordable(
            "A run with conversation_id=",
            "The provider adds each request to the conversation, so a retry would add its messages twice. "
            "Pass session=OpenAIConversationsSession(conversation_id=...).",
        )
    sandbox = keywords["run_config"].sandbox
    backend = sandbox and (
        sandbox.session.state.type if sandbox.session else getattr(sandbox.client, "backend_id", None)
    )
    if backend and backend != _LOCAL_SANDBOX:
        raise unrecordable(
            f"A run in a {backend} sandbox", "Its files are out of this process's reach. Use UnixLocalSandboxClient."
        )
