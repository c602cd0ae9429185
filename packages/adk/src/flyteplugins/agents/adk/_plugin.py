"""The ADK plug-in that adds recording to every agent of a run, however and whenever the agent was created."""

from collections.abc import Callable
from typing import Any

from flyte.extend import TaskTemplate
from google.adk.agents import BaseAgent, Context, InvocationContext, LlmAgent, ParallelAgent
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.code_executors import BuiltInCodeExecutor
from google.adk.events import Event
from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.genai import types

from . import _code, _compaction, _executor, _hooks, _parallel, _refusals, _sdk
from ._calls import record_tools, recording_copy
from ._model import RecordedModel, record_fallback
from ._scope import current_scope
from ._stale import StaleThinking
from ._tools import tool


class _AfterAllTools(BaseToolset):
    """Sees a request once it has its tools. ADK runs a paused invocation's open calls before any model callback."""

    def __init__(self, see: Callable[[LlmRequest], None]) -> None:
        super().__init__()
        self._see = see

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        return []

    async def process_llm_request(self, *, tool_context: Context, llm_request: LlmRequest) -> None:
        self._see(llm_request)


def _has_called_before(context: Context) -> bool:
    own = (event for event in context.session.events if event.invocation_id == context.invocation_id)
    return any(event.author == context.agent_name and event.get_function_calls() for event in own)


class Recording(BasePlugin):
    """Runs first and never overrides a callback, so the user's plug-ins and callbacks run as they would without it."""

    def __init__(self) -> None:
        super().__init__("flyteplugins_agents")

    @property
    def name(self) -> str:
        """An `AgentTool`'s runner reads this as it is built, which is the only way to reach that runner."""
        if built := _sdk.runner_being_built():
            _sdk.cancel_unheard_senders(built[0])
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    async def on_user_message_callback(
        self, *, invocation_context: InvocationContext, user_message: types.Content
    ) -> None:
        manager = invocation_context.plugin_manager  # That of an `AgentTool`'s runner is ADK's own.
        if current_scope().run.options.durable and not isinstance(manager, _hooks.Callbacks):
            invocation_context.plugin_manager = _hooks.Callbacks(manager, self)

    async def before_agent_callback(self, *, agent: BaseAgent, callback_context: Context) -> None:
        _refusals.check_one_agent(agent, current_scope().run.options)
        if isinstance(agent, LlmAgent):
            # Each run of an agent has an invocation of its own, from which ADK takes the model and the tools.
            invocation = _sdk.invocation(callback_context)
            invocation.agent = self._recording_copy(agent, callback_context)
            invocation.events_compaction_config = _compaction.recorded(invocation.events_compaction_config, agent)
        elif isinstance(agent, ParallelAgent):
            events = callback_context.session.events
            current_scope().agent_turns(callback_context).earlier_events = {event.id for event in events}
            _parallel.follow_branches(agent, _sdk.invocation(callback_context), current_scope())

    async def on_event_callback(self, *, invocation_context: InvocationContext, event: Event) -> None:
        await _parallel.count_event(event, invocation_context, current_scope())

    def _recording_copy(self, agent: LlmAgent, context: Context) -> LlmAgent:
        copied, agent_turns = agent.model_copy(), current_scope().agent_turns(context)
        config, stale = _sdk.invocation(context).run_config, StaleThinking()
        if isinstance(_sdk.invocation(context).plugin_manager, _hooks.Callbacks):
            _hooks.move_callbacks(copied)
        if any(isinstance(item, TaskTemplate) for item in agent.tools):
            copied.tools = [tool(item) if isinstance(item, TaskTemplate) else item for item in agent.tools]
        if agent.code_executor and not isinstance(agent.code_executor, BuiltInCodeExecutor):
            copied.code_executor = _executor.recorded(agent.code_executor, agent_turns)
        if _has_called_before(context):
            copied.tools = [*copied.tools, _AfterAllTools(lambda request: record_tools(request, agent_turns, self))]

        async def canonical_tools(ctx: ReadonlyContext | None = None) -> list[BaseTool]:
            """ADK takes its tools from here when it goes on with a call after a confirmation or a sign-in."""
            tools = await type(agent).canonical_tools(copied, ctx)
            return [recording_copy(one, one.name, agent_turns, self) for one in tools]

        def before(request: LlmRequest) -> None:
            record_tools(request, agent_turns, self)
            if agent_turns.scope.run.options.code_mode:
                _code.apply_code_mode(request, agent_turns, self)

        def stand_in(request: LlmRequest, names: list[str]) -> None:
            request.tools_dict.update({name: BaseTool(name=name, description="") for name in names})
            record_tools(request, agent_turns, self)

        async def canonical_model_async(ctx: ReadonlyContext) -> BaseLlm:
            model = await type(agent).canonical_model_async(copied, ctx)
            return RecordedModel(
                model=model.model,
                inner=model,
                agent_turns=agent_turns,
                before=before,
                stand_in=stand_in,
                stale=stale,
                may_stream=not (config and config.service_tier == "deferred"),
            )

        vars(copied).update(canonical_model_async=canonical_model_async, canonical_tools=canonical_tools)
        return copied

    async def after_agent_callback(self, *, agent: BaseAgent, callback_context: Context) -> None:
        if isinstance(agent, ParallelAgent) and current_scope().run.options.durable:
            agent_turns = current_scope().agent_turns(callback_context)
            await _parallel.order_events(
                agent, _sdk.invocation(callback_context), agent_turns.scope, agent_turns.earlier_events
            )

    async def on_agent_error_callback(self, *, agent: BaseAgent, callback_context: Context, error: Exception) -> None:
        if isinstance(agent, LlmAgent):
            current_scope().agent_turns(callback_context).branch.blame(error)

    async def on_model_error_callback(
        self, *, callback_context: Context, llm_request: LlmRequest, error: BaseException
    ) -> None:
        _hooks.skip_error_callbacks_if_suspending(callback_context)

    async def on_tool_error_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Context, error: BaseException
    ) -> None:
        _hooks.skip_error_callbacks_if_suspending(tool_context)

    async def before_model_callback(self, *, callback_context: Context, llm_request: LlmRequest) -> None:
        # `RecordedModel` does this too, but a callback may answer in the model's place, with tool calls.
        record_tools(llm_request, current_scope().agent_turns(callback_context), self)

    async def after_model_callback(self, *, callback_context: Context, llm_response: LlmResponse) -> None:
        await record_fallback(current_scope().agent_turns(callback_context), llm_response)

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Context, result: dict[str, Any]
    ) -> None:
        if record_callback_result := current_scope().agent_turns(tool_context).failed_calls.pop(tool_context, None):
            await record_callback_result(result)
