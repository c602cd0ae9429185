"""The plug-in through which a run reaches every agent, however and whenever that was made."""

from typing import Any

from flyte.extend import TaskTemplate
from google.adk.agents import BaseAgent, Context, LlmAgent, ParallelAgent
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools.base_tool import BaseTool

from . import _code, _parallel, _refusals, _sdk
from ._calls import record_tools
from ._model import RecordedModel, record_fallback
from ._scope import current_scope
from ._tools import tool


class Recording(BasePlugin):
    """Comes first and never answers a callback, so the user's plug-ins and callbacks run as they would without it."""

    def __init__(self) -> None:
        super().__init__("flyteplugins_agents")

    async def before_agent_callback(self, *, agent: BaseAgent, callback_context: Context) -> None:
        _refusals.check_one_agent(agent, current_scope().run.options)
        if isinstance(agent, LlmAgent):
            # Each run of an agent has an invocation of its own, from which ADK takes the model and the tools.
            _sdk.invocation(callback_context).agent = self._stand_in(agent, callback_context)
        elif isinstance(agent, ParallelAgent):
            events = callback_context.session.events
            current_scope().lane(callback_context).earlier_events = {event.id for event in events}

    def _stand_in(self, agent: LlmAgent, context: Context) -> LlmAgent:
        copied, lane = agent.model_copy(), current_scope().lane(context)
        config = _sdk.invocation(context).run_config
        if any(isinstance(item, TaskTemplate) for item in agent.tools):
            copied.tools = [tool(item) if isinstance(item, TaskTemplate) else item for item in agent.tools]

        def before(request: LlmRequest) -> None:
            record_tools(request, lane, self)
            if lane.scope.run.options.code_mode:
                _code.offer(request, lane, self)

        async def canonical_model_async(ctx: ReadonlyContext) -> BaseLlm:
            model = await type(agent).canonical_model_async(copied, ctx)
            return RecordedModel(
                model=model.model,
                inner=model,
                lane=lane,
                before=before,
                may_stream=not (config and config.service_tier == "deferred"),
            )

        vars(copied)["canonical_model_async"] = canonical_model_async
        return copied

    async def after_agent_callback(self, *, agent: BaseAgent, callback_context: Context) -> None:
        if isinstance(agent, ParallelAgent) and current_scope().run.options.durable:
            lane = current_scope().lane(callback_context)
            await _parallel.settle(agent, _sdk.invocation(callback_context), lane.scope, lane.earlier_events)

    async def before_model_callback(self, *, callback_context: Context, llm_request: LlmRequest) -> None:
        # The model's stand-in does this too, but a callback may answer in the model's place, with tool calls.
        record_tools(llm_request, current_scope().lane(callback_context), self)

    async def after_model_callback(self, *, callback_context: Context, llm_response: LlmResponse) -> None:
        await record_fallback(current_scope().lane(callback_context), llm_response)

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Context, result: dict[str, Any]
    ) -> None:
        if settle := current_scope().lane(tool_context).failed_calls.pop(tool_context, None):
            await settle(result)
