"""Copy the user's agents, so that every model call and every tool call is recorded as a step."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import agents
from agents import (
    Agent,
    FunctionTool,
    Handoff,
    Model,
    RunConfig,
    RunContextWrapper,
    RunResult,
    RunResultStreaming,
    RunState,
)
from agents.exceptions import ModelRefusalError, ModelTimeoutError
from agents.lifecycle import AgentHooksBase, RunHooksBase
from agents.sandbox import SandboxAgent
from agents.tool_context import ToolContext

from flyteplugins.agents.core.adapter import Run, Sdk

from . import _code, _hooks, _local, _pauses, _refusals, _sdk
from ._calls import ToolRunner, recording_copy, runner_of
from ._model import RecordedModel, RecordedProvider
from ._originals import LiveView, restore
from ._sandbox import Workspaces
from ._session import RecordedSession
from ._session_edits import SessionEdits
from ._turns import Turns

T = TypeVar("T")

SDK = Sdk(
    name="openai",
    bad_answer=(
        agents.ModelBehaviorError,
        ModelRefusalError,
        agents.OutputGuardrailTripwireTriggered,
        agents.ToolInputGuardrailTripwireTriggered,
        agents.ToolOutputGuardrailTripwireTriggered,
    ),
    no_answer=(ModelTimeoutError,),
)


class AgentCopies:
    """The agent copies of one run. A handoff continues the same run; an agent called as a tool gets its own."""

    def __init__(self, run: Run, *, pauses: bool) -> None:
        self._run = run
        self._turns = Turns(run, self._tool, pauses=pauses)
        self._agents: list[Agent[Any]] = []
        # The fields of each of the user's agents, as they were when its copy was last updated.
        self._fields: dict[int, dict[str, tuple[object, ...]]] = {}
        # Each original is kept alive with its copy, so that Python cannot reuse its `id` for another object.
        self._copies: dict[int, tuple[object, Any]] = {}
        self._originals: dict[int, Any] = {}

    def original(self, item: T) -> T:
        found: T = self._originals.get(id(item), item)
        return found

    def keywords(self, given: dict[str, Any], workspaces: Workspaces) -> dict[str, Any]:
        """Return the keywords for the SDK's `Runner`, with recording copies in place of the user's objects."""
        keywords = {**given, "run_config": self._config(given["run_config"])}
        workspaces.configure(keywords["run_config"], self._run)
        if "hooks" in given:
            keywords["hooks"] = self._hooks(given["hooks"])
        if given.get("session") is not None and self._run.options.durable:
            keywords["session"] = RecordedSession(given["session"], self._run)
            self._turns.session = SessionEdits(keywords["session"], self._run)
        if handlers := given.get("error_handlers"):
            keywords["error_handlers"] = {
                kind: one and _hooks.error_handler(kind, one, self._run.branch()) for kind, one in handlers.items()
            }
        return keywords

    def _config(self, config: RunConfig) -> RunConfig:
        copied = self._remember(config, copy.copy(config))
        copied.model = self._model(config.model)
        copied.model_provider = RecordedProvider(config.model_provider, self._turns)
        copied.input_guardrails = config.input_guardrails and list(map(self._guardrail, config.input_guardrails))
        copied.output_guardrails = config.output_guardrails and list(map(self._guardrail, config.output_guardrails))
        return copied

    def agent(self, agent: Agent[Any]) -> Agent[Any]:
        if known := self._existing_copy(agent):
            return known
        _refusals.check_agent(agent, self._run.options, set())
        copied = self._remember(agent, copy.copy(agent))
        self._agents.append(agent)
        self._fields[id(agent)] = {}
        self._update(copied)
        vars(copied)["get_all_tools"] = functools.partial(self._all_tools, copied)
        if isinstance(agent, SandboxAgent):
            vars(copied)["clone"] = functools.partial(self._clone, copied)
        return copied

    async def resume(self, state: RunState[Any], agent: Agent[Any]) -> RunState[Any]:
        """Return the state from which the copy of `agent` goes on."""
        branch, pauses = self._run.branch(), self._turns.pauses
        return await _pauses.resume(state, self._linked(agent), self._linked, branch, pauses=pauses)

    def _linked(self, agent: Agent[Any]) -> Agent[Any]:
        copied = self.agent(agent)
        self._link_all()
        return copied

    def _link_all(self) -> None:
        """Have the copies hand off only to copies, since the SDK walks the handoffs to save or load a state."""
        for agent in self._agents:  # The list grows on the way.
            copied = self.agent(agent)
            copied.handoffs = [self._handoff(item) for item in copied.handoffs]

    def _clone(self, agent: Agent[Any], **changes: Any) -> Agent[Any]:
        """The SDK runs a clone of a `SandboxAgent`, to which it has added the sandbox's tools."""
        clone = type(agent).clone(agent, **changes)
        vars(clone)["get_all_tools"] = functools.partial(self._all_tools, clone)
        return clone

    def _hooks(self, hooks: T) -> T:
        """Return run hooks or agent hooks that call these with the user's own agents and tools."""
        kind = next((kind for kind in (RunHooksBase, AgentHooksBase) if isinstance(hooks, kind)), None)
        if known := self._existing_copy(hooks):
            return known
        if kind is None:
            return hooks
        made: Any = kind()
        vars(made).update(
            {name: self._with_originals(getattr(hooks, name)) for name in vars(kind) if name[:3] == "on_"}
        )
        return self._remember(hooks, made)

    async def restore_originals(
        self, result: RunResult | RunResultStreaming, first: Agent[Any], *, is_paused: bool
    ) -> None:
        """Put the user's own agents, tools and guardrails in the result of a run that began with the copy `first`."""
        if is_paused:
            self._link_all()
            _sdk.show_state(result, await _pauses.rebind(result.to_state(), self.original(first), self.original))
        _sdk.replace_agents(result, self.original)
        self._restore_items(result)

    def restore_in_error(self, error: agents.AgentsException) -> None:
        if details := error.run_data:
            details.last_agent = self.original(details.last_agent)
            self._restore_items(details)

    def _restore_items(self, result: RunResult | RunResultStreaming | agents.RunErrorDetails) -> None:
        for item in (*result.new_items, *result.tool_input_guardrail_results, *result.tool_output_guardrail_results):
            restore(item, self.original)

    def _update(self, copied: Agent[Any]) -> None:
        """Give a copy the fields that hooks or tools have changed on the user's agent since the last turn."""
        agent = self.original(copied)
        seen = self._fields[id(agent)]
        for name, value in list(vars(agent).items()):
            parts = tuple(value) if isinstance(value, list) else (value,)
            if name not in seen or list(map(id, parts)) != list(map(id, seen[name])):
                seen[name], vars(copied)[name] = parts, list(value) if isinstance(value, list) else value
        copied.hooks = self._hooks(copied.hooks)
        copied.input_guardrails = list(map(self._guardrail, copied.input_guardrails))
        copied.output_guardrails = list(map(self._guardrail, copied.output_guardrails))
        if callable(given := copied.tool_use_behavior) and id(given) not in self._originals:
            copied.tool_use_behavior = decide = _hooks.tool_use_behavior(given, self._turns)
            self._remember(decide, decide)

    def _guardrail(self, guardrail: T) -> T:
        if known := self._existing_copy(guardrail):
            return known
        # With our copy of the agent, a guardrail that ran an agent on its model would add turns to this run.
        copied: Any = copy.copy(guardrail)
        vars(copied)["run"] = self._with_originals(cast(Any, guardrail).run)
        return self._remember(guardrail, copied)

    def _with_originals(self, func: Callable[..., T]) -> Callable[..., T]:
        def call(*args: object, **kwargs: object) -> T:
            return func(*map(self.original, args), **{name: self.original(value) for name, value in kwargs.items()})

        return call

    async def _all_tools(self, agent: Agent[Any], context: RunContextWrapper[Any]) -> list[agents.Tool]:
        # The SDK asks for tools as each turn starts, after the hooks that may have changed the agent.
        if id(agent) in self._originals:
            self._update(agent)
        self._turns.agent = agent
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
            return RecordedModel(model, self._turns)
        return model

    def _handoff(self, item: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | Handoff[Any, Any]:
        if isinstance(item, Agent):
            return self.agent(item)
        if known := self._existing_copy(item):
            return known
        return self._remember(item, _hooks.recording_handoff(item, self._turns, self.agent, self._agents))

    def _tool(self, tool: agents.Tool) -> agents.Tool:
        if (runner := runner_of(tool)) and runner.run is self._run:
            return tool
        if known := self._existing_copy(tool):
            return known
        _refusals.check_tool(tool, self._run.options)
        if not isinstance(tool, FunctionTool):
            local = _local.recording_copy(tool, self._turns, self.original)
            return tool if local is tool else self._remember(tool, local)
        inner, session = tool, None
        if sub_agent := _sdk.sub_agent_of(tool):
            inner = _sdk.with_implementation(tool, functools.partial(self._run_sub_agent, tool, sub_agent))
            session = _sdk.agent_tool_keywords(tool)["session"]
        copied = _hooks.guard_tool(
            recording_copy(ToolRunner(inner, self._turns, self.original), session), self._turns, self.original
        )
        for name in ("tool_input_guardrails", "tool_output_guardrails"):
            for given, made in zip(getattr(tool, name) or (), getattr(copied, name) or (), strict=True):
                self._originals[id(made)] = given
        return self._remember(tool, copied)

    async def _run_sub_agent(
        self, tool: FunctionTool, agent: Agent[Any], context: ToolContext[Any], arguments: str
    ) -> object:
        keywords, state = _sdk.agent_tool_keywords(tool, context.run_config), _sdk.nested_state(context)
        workspaces = Workspaces(agent, keywords["run_config"], state)
        # The model's code cannot pause.
        pauses = self._turns.pauses and self._run.branch().asked_for(context.tool_call_id) is not None
        async with SDK.open_sub_run(
            self._run, name=agent.name, input=arguments, default_folder=workspaces.folder
        ) as run:
            copies = AgentCopies(run, pauses=pauses)
            if state:
                _sdk.set_nested_state(context, await copies.resume(state, agent), resuming=True)
            keywords = copies.keywords(keywords, workspaces) | copies._agent_tool_callbacks(keywords, agent)
            start = _sdk.agent_tool_runner(tool, copies.agent(agent), keywords)
            output = run.finish(await start(context, arguments), None).output
            copies._link_all()
            paused = _sdk.nested_state(context)
            return _pauses.Paused(_pauses.save(paused)) if paused else output

    def _agent_tool_callbacks(self, given: dict[str, Any], agent: Agent[Any]) -> dict[str, Any]:
        """Return callbacks for `as_tool` that call the given ones with the user's own agents."""
        view = LiveView(self.original)

        def on_stream(one: agents.AgentToolStreamEvent) -> object:
            return given["on_stream"]({**one, "agent": self.original(one["agent"]), "event": view.event(one["event"])})

        async def extract(result: RunResult | RunResultStreaming) -> object:
            await self.restore_originals(result, agent, is_paused=False)
            return await given["custom_output_extractor"](result)

        made = {"on_stream": on_stream, "custom_output_extractor": extract}
        return {name: callback for name, callback in made.items() if given[name] is not None}

    def _existing_copy(self, item: T) -> T | None:
        if id(item) in self._originals:
            return item
        found: T | None = self._copies.get(id(item), (None, None))[1]
        return found

    def _remember(self, original: T, copied: T) -> T:
        self._copies[id(original)] = original, copied
        self._originals[id(copied)] = original
        return copied
