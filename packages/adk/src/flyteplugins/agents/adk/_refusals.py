"""Refuse the ADK features that cannot be recorded."""

from collections.abc import Iterable, Iterator

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, RunConfig, SequentialAgent
from google.adk.events import Event, EventActions
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.workflow import BaseNode, Workflow

from flyteplugins.agents.core.adapter import RunOptions, unrecordable

from . import _direct, _sdk
from ._tools import FlyteTool

# ADK's other agents (remote, managed, LangGraph) call models in ways of their own.
_SUPPORTED_AGENTS = {BaseNode, BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent}
_SIGN_IN = "Give it its credential before the run, or use your own Runner with FlyteDurability."


def check_run(root: BaseNode, config: RunConfig, options: RunOptions) -> None:
    for node in reachable_agents(root):
        check_one_agent(node, options)
    if not options.durable:
        return
    if not isinstance(root, BaseAgent | Workflow):
        raise unrecordable(f"The node {root.name!r} on its own", 'Run it in a Workflow with edges=[("START", node)].')
    if config.streaming_mode.name == "BIDI" or config.support_cfc:
        option = "support_cfc" if config.support_cfc else "StreamingMode.BIDI"
        raise unrecordable(f"A live session ({option})", "It has no turns. Use stream_agent for text as it arrives.")


def reachable_agents(root: BaseNode | None) -> Iterator[BaseNode]:
    """Yield an agent or a workflow, and all the agents and nodes that it can reach, also through its tools."""
    pending, seen = [root], set()
    while pending:
        if (node := pending.pop()) is not None and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending += _sdk.static_children(node)
            for tool in tools_of(node):
                if isinstance(tool, AgentTool | _sdk.NodeTool):
                    pending.append(tool.agent if isinstance(tool, AgentTool) else tool.node)
                elif isinstance(tool, BaseNode):
                    pending.append(tool)


def tools_of(node: BaseNode) -> Iterable[object]:
    return [node.tool] if isinstance(node, _sdk.ToolNode) else getattr(node, "tools", None) or ()


def check_one_agent(agent: BaseNode, options: RunOptions) -> None:
    _direct.check_budget(agent, options)
    for tool in tools_of(agent):
        check_tool(tool, options)
    if not (options.durable and isinstance(agent, BaseAgent)):
        return
    if {kind for kind in type(agent).__mro__ if kind.__module__.startswith("google.adk.")} - _SUPPORTED_AGENTS:
        raise unrecordable(
            f"The {type(agent).__name__} {agent.name!r}", "Call it from a function tool or a function node."
        )
    if isinstance(agent, LlmAgent) and agent.code_executor and agent.code_executor.stateful:
        raise unrecordable(
            f"The stateful {type(agent.code_executor).__name__} of {agent.name!r}",
            "A resume would lose the variables of the code that has run. Give it stateful=False.",
        )


def check_tool(tool: object, options: RunOptions) -> None:
    if isinstance(tool, FlyteTool):
        tool.tool.check(options)
    is_consult = any(kind.__name__ == "ModelConsultTool" for kind in type(tool).__mro__)
    if options.durable and is_consult and isinstance(tool, BaseTool):
        raise unrecordable(
            f"The model call of the ModelConsultTool `{tool.name}`", "Offer the advisor as an AgentTool."
        )


def is_delegate(tool: AgentTool) -> bool:
    """Whether ADK made this tool for a sub-agent with a `mode`, which runs within its parent's session."""
    return getattr(tool.agent, "mode", None) not in (None, "chat")


def sign_in_error(name: str) -> Exception:
    return unrecordable(f"The sign-in that `{name}` needs", _SIGN_IN)


def check_actions(tool: str, actions: EventActions) -> None:
    """Refuse a sign-in under `run_agent`, whose caller cannot answer it."""
    if actions.requested_auth_configs:
        raise unrecordable(f"The sign-in that `{tool}` asked for", _SIGN_IN)


def check_event(event: Event) -> None:
    """As `check_actions`, for a toolset or a node."""
    if any(call.name == "adk_request_credential" for call in event.get_function_calls()):
        raise unrecordable(f"The sign-in that {event.author!r} needs", _SIGN_IN)
