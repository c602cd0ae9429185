"""Refuse the ADK features that cannot be recorded."""

import inspect
from collections.abc import Iterator

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, RunConfig, SequentialAgent
from google.adk.apps import App
from google.adk.code_executors import BuiltInCodeExecutor
from google.adk.events import Event, EventActions
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import BaseNode

from flyteplugins.agents.core.adapter import RunOptions, unrecordable

from . import _sdk
from ._tools import FlyteTool

# ADK's other agents (remote, managed, LangGraph) call models in ways of their own.
_SUPPORTED_AGENTS = {BaseNode, BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent}
_USE_AGENTS = "Use LlmAgent, AgentTool, and the sequential, parallel and loop agents."


def check_run(app: App, config: RunConfig, options: RunOptions) -> None:
    for node in reachable_agents(app.root_agent):
        check_one_agent(node, options)
    if not options.durable:
        return
    if config.streaming_mode.name == "BIDI" or config.support_cfc:
        option = "support_cfc" if config.support_cfc else "StreamingMode.BIDI"
        raise unrecordable(f"A live session ({option})", "It has no turns. Use stream_agent for text as it arrives.")
    if app.events_compaction_config:
        raise unrecordable(
            "The summariser of events_compaction_config", "Shorten the history in a before_model_callback."
        )


def reachable_agents(root: BaseNode | None) -> Iterator[BaseNode]:
    """Yield an agent, and all the sub-agents and `AgentTool` agents that it can reach."""
    pending, seen = [root], set()
    while pending:
        if (node := pending.pop()) is not None and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending += getattr(node, "sub_agents", ())
            pending += [tool.agent for tool in getattr(node, "tools", ()) if isinstance(tool, AgentTool)]


def check_one_agent(agent: BaseNode, options: RunOptions) -> None:
    for tool in getattr(agent, "tools", ()):
        check_tool(FunctionTool(tool) if inspect.isroutine(tool) else tool, options)
    if not options.durable:
        return
    from_adk = {kind for kind in type(agent).__mro__ if kind.__module__.startswith("google.adk.")}
    if not isinstance(agent, BaseAgent) or from_adk - _SUPPORTED_AGENTS:
        raise unrecordable(f"The {type(agent).__name__} {agent.name!r}", _USE_AGENTS)
    if not isinstance(agent, LlmAgent):
        return
    if agent.mode not in (None, "chat"):
        raise unrecordable(f"The agent {agent.name!r} with mode={agent.mode!r}", "Call it through an AgentTool.")
    # The built-in one runs on the provider's side, within a model turn.
    if agent.code_executor and not isinstance(agent.code_executor, BuiltInCodeExecutor):
        raise unrecordable(
            f"The {type(agent.code_executor).__name__} of {agent.name!r}",
            "Run code in a function tool, or use BuiltInCodeExecutor.",
        )


def check_tool(tool: object, options: RunOptions) -> None:
    if isinstance(tool, FlyteTool):
        tool.tool.check(options)
    if not options.durable:
        return
    name = f"`{tool.name}`" if isinstance(tool, BaseTool) else f"the {type(tool).__name__}"
    if isinstance(tool, BaseTool) and _sdk.runs_as_node(tool):
        raise unrecordable(f"The node or generator behind {name}", "Make it a function that returns its result.")
    if any(kind.__name__ == "ModelConsultTool" for kind in type(tool).__mro__):
        raise unrecordable(f"The model call of the ModelConsultTool {name}", "Offer the advisor as an AgentTool.")


def is_delegate(tool: AgentTool) -> bool:
    """Whether ADK made this tool for a sub-agent with a `mode`, which runs within its parent's session."""
    return getattr(tool.agent, "mode", None) not in (None, "chat")


def check_actions(tool: str, actions: EventActions) -> None:
    if actions.requested_tool_confirmations:
        raise unrecordable(f"The confirmation that `{tool}` asked for", "Use require_confirmation=.")
    if actions.requested_auth_configs:
        raise unrecordable(f"The sign-in that `{tool}` asked for", "Give the tool its credential before the run.")


def check_event(event: Event) -> None:
    """Refuse the pauses that only appear while running: a confirmation that a callback asks for, or a sign-in."""
    for call in event.get_function_calls():
        if call.name == "adk_request_confirmation":
            name = (call.args or {}).get("originalFunctionCall", {}).get("name")
            raise unrecordable(f"The confirmation that `{name}` needs", "Use require_confirmation=.")
        if call.name == "adk_request_credential":
            raise unrecordable(
                f"The sign-in that a toolset of {event.author!r} needs",
                "Give the toolset its credential before the run.",
            )
