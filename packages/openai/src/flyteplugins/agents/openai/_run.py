"""Build an agent or take the user's, and run it."""

import copy
import inspect
from typing import Any, TypeAlias

from agents import Agent, ItemHelpers, RunConfig, Runner, TResponseInputItem

from flyteplugins.agents.core import ConfigError, RunResult
from flyteplugins.agents.core.adapter import Memory, Request, to_json

from . import _graph, _hooks, _refusals
from ._tools import tool_factory

Input: TypeAlias = str | list[TResponseInputItem]

_RUN_KEYWORDS = inspect.signature(Runner.run).parameters.keys() - {"starting_agent", "input", "max_turns"}


async def run_request(request: Request[Input, Agent[Any]]) -> RunResult[Any]:
    request.check_extra(_RUN_KEYWORDS)
    request.check_one_history("session", "conversation_id", "previous_response_id")
    agent, keywords = _agent(request), dict(request.extra)
    if request.max_turns is not None:
        keywords["max_turns"] = request.max_turns
    keywords = _graph.SDK.instrument(keywords)
    given = keywords.pop("run_config", None)
    config = given if isinstance(given, RunConfig) else RunConfig(**(given or {}))
    _refusals.check_run(request.input, config, keywords, request.options)

    previous = keywords.get("previous_response_id")
    identity = [previous, request.input] if previous else request.input
    try:
        async with _graph.SDK.open_run(request, input=identity, agent_name=agent.name) as run:
            copies = _graph.AgentCopies(run)
            start = _graph.SDK.wrap_call(Runner.run)
            asked = ItemHelpers.input_to_new_input_list(request.input)
            input = [*run.memory.messages, *asked] if run.memory else request.input
            if "hooks" in keywords:
                keywords["hooks"] = copies.hooks(keywords["hooks"])
            if handlers := keywords.get("error_handlers"):
                keywords["error_handlers"] = {
                    kind: one and _hooks.error_handler(kind, one, run.branch()) for kind, one in handlers.items()
                }
            result = await start(copies.agent(agent), input, run_config=copies.config(config), **keywords)
            copies.restore_originals(result)
            added = run.memory and Memory(to_json([*asked, *(item.to_input_item() for item in result.new_items)]))
            return run.finish(result.final_output, result, added)
    finally:
        # The SDK closes a provider only if it made the config.
        if given is None or (isinstance(given, dict) and "model_provider" not in given):
            await config.model_provider.aclose()


def _agent(request: Request[Input, Agent[Any]]) -> Agent[Any]:
    if request.agent is None:
        return Agent(
            name=request.name or "agent",
            model=request.model,
            instructions=request.instructions,
            output_type=request.output_type,
            tools=tool_factory.convert(request.tools),
        )
    if not isinstance(request.agent, Agent):
        raise ConfigError(
            f"agent= takes an `agents.Agent`, not a {type(request.agent).__name__}. Realtime sessions and voice "
            "pipelines have no turns to record: run them with the SDK itself."
        )
    if not request.tools:
        return request.agent
    agent = copy.copy(request.agent)
    agent.tools = tool_factory.convert(request.tools, existing=agent.tools)
    return agent
