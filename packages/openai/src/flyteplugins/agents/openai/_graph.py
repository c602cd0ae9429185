"""Copy the user's agents, so that every model call and every tool call is recorded as a step."""

import copy
import functools
from typing import Any, TypeVar

import agents
from agents import Agent, FunctionTool, Handoff, Model, RunConfig, RunContextWrapper
from agents.exceptions import ModelRefusalError, ModelTimeoutError
from agents.tool_context import ToolContext

from flyteplugins.agents.core.adapter import Run, Sdk

from . import _code, _refusals, _sdk
from ._calls import ToolRunner, recording_copy, runner_of
from ._model import RecordedModel, RecordedProvider
from ._stale import StaleItems

T = TypeVar("T")

SDK = Sdk(
    name="openai",
    bad_answer=(agents.ModelBehaviorError, ModelRefusalError, agents.OutputGuardrailTripwireTriggered),
    no_answer=(ModelTimeoutError,),
)


class AgentCopies:
    """The agent copies of one run. A handoff continues the same run; an agent called as a tool gets its own."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._stale = StaleItems()
        # Each original is kept alive with its copy, so that Python cannot reuse its `id` for another object.
        self._copies: dict[int, tuple[object, Any]] = {}
        self._originals: dict[int, Any] = {}

    def original(self, item: T) -> T:
        found: T = self._originals.get(id(item), item)
        return found

    def config(self, config: RunConfig) -> RunConfig:
        copied = self._remember(config, copy.copy(config))
        copied.model = self._model(config.model)
        copied.model_provider = RecordedProvider(config.model_provider, self._run, self._stale)
        return copied

    def agent(self, agent: Agent[Any]) -> Agent[Any]:
        if known := self._existing_copy(agent):
            return known
        _refusals.check_agent(agent, self._run.options, set())
        copied = self._remember(agent, copy.copy(agent))
        copied.tools = list(agent.tools)
        vars(copied)["get_all_tools"] = functools.partial(self._all_tools, copied)
        if not any(callable(getattr(server, "tool_filter", None)) for server in agent.mcp_servers):
            vars(copied)["get_mcp_tools"] = _cached_mcp_tools(copied)
        return copied

    async def _all_tools(self, agent: Agent[Any], context: RunContextWrapper[Any]) -> list[agents.Tool]:
        # The SDK asks for tools as each turn starts, after the hooks that may have changed the agent.
        agent.model = self._model(agent.model)
        agent.handoffs = [self._handoff(item) for item in agent.handoffs]
        agent.tools[:] = map(self._tool, agent.tools)
        tools = [self._tool(tool) for tool in await type(agent).get_all_tools(agent, context)]
        if self._run.options.code_mode:
            tools = [self._tool(tool) for tool in _code.apply_code_mode(tools, self._run.options)]
        return tools

    def _model(self, model: str | Model | None) -> str | Model | None:
        # A model name is not wrapped, because the SDK picks default settings by it. `RecordedProvider` records it.
        if isinstance(model, Model) and not (isinstance(model, RecordedModel) and model.run is self._run):
            return RecordedModel(model, self._run, self._stale)
        return model

    def _handoff(self, item: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | Handoff[Any, Any]:
        if isinstance(item, Agent):
            return self.agent(item)
        if known := self._existing_copy(item):
            return known

        async def hand_off(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.agent(await item.on_invoke_handoff(context, arguments))

        copied = self._remember(item, copy.copy(item))
        copied.on_invoke_handoff = hand_off
        return copied

    def _tool(self, tool: agents.Tool) -> agents.Tool:
        if (runner := runner_of(tool)) and runner.run is self._run:
            return tool
        if known := self._existing_copy(tool):
            return known
        _refusals.check_tool(tool, self._run.options)
        if not isinstance(tool, FunctionTool):
            return tool
        inner = tool
        if sub_agent := _sdk.sub_agent_of(tool):
            inner = _sdk.with_implementation(tool, functools.partial(self._run_sub_agent, tool, sub_agent))
        return self._remember(tool, recording_copy(ToolRunner(inner, self._run, self.original)))

    async def _run_sub_agent(
        self, tool: FunctionTool, agent: Agent[Any], context: ToolContext[Any], arguments: str
    ) -> object:
        async with SDK.open_sub_run(self._run, name=agent.name, input=arguments) as run:
            copies = AgentCopies(run)
            output = await _sdk.agent_tool_runner(tool, copies.agent(agent), copies.config)(context, arguments)
            return run.finish(output, None).output

    def _existing_copy(self, item: T) -> T | None:
        if id(item) in self._originals:
            return item
        found: T | None = self._copies.get(id(item), (None, None))[1]
        return found

    def _remember(self, original: T, copied: T) -> T:
        self._copies[id(original)] = original, copied
        self._originals[id(copied)] = original
        return copied


def _cached_mcp_tools(agent: Agent[Any]) -> object:
    """Return a `get_mcp_tools` that caches its result. By default the SDK asks every server before each turn."""
    listings: list[list[agents.Tool]] = []

    async def get_mcp_tools(context: RunContextWrapper[Any]) -> list[agents.Tool]:
        if not listings:
            listings.append(await type(agent).get_mcp_tools(agent, context))
        return listings[0]

    return get_mcp_tools
