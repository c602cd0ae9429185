"""Make what plug-ins and callbacks decide stand in a replay: to answer, to block, to stop or to go on."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import pydantic
from google.adk.agents import BaseAgent, Context, InvocationContext, LlmAgent
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin, PluginManager
from google.adk.tools.base_tool import BaseTool
from google.genai import types

from flyteplugins.agents.core import jsonable
from flyteplugins.agents.core.adapter import Call, Decision, DecisionPoint, Json

from . import _artifacts, _codec, _parallel, _refusals, _sdk
from ._calls import is_recorded
from ._scope import current_scope, is_cancelling

_MOVED = "_flyte_callbacks"
_IN_SNIPPET = "_flyte_in_snippet"
_AFTER_CALL = "_flyte_after_call"
_STEP_HOOKS = ("before_model", "after_model", "before_tool", "after_tool")
_FLOW_ACTIONS = ("escalate", "skip_summarization", "transfer_to_agent")


def move_callbacks(copied: LlmAgent) -> None:
    """Take the model and tool callbacks off the adapter's copy of an agent, so that only `Callbacks` runs them."""
    vars(copied).setdefault(_MOVED, {hook: getattr(copied, f"canonical_{hook}_callbacks") for hook in _STEP_HOOKS})
    for hook in _STEP_HOOKS:
        setattr(copied, f"{hook}_callback", None)


def in_snippet(tool: BaseTool) -> BaseTool:
    """Mark the tool of a call in code mode. That call's own record has what the callbacks made of it."""
    vars(tool)[_IN_SNIPPET] = True
    return tool


def skip_error_callbacks_if_suspending(context: Context) -> None:
    """ADK tells the error callbacks of a cancellation, one after the other. Call this from the first of them."""
    invocation = _sdk.invocation(context)
    if current_scope().run.suspending and isinstance(manager := invocation.plugin_manager, Callbacks):
        manager.plugins.clear()
        if isinstance(agent := invocation.agent, LlmAgent) and _MOVED in vars(agent):
            agent.on_model_error_callback = agent.on_tool_error_callback = None


class Callbacks(PluginManager):
    """Runs the plug-ins and then the agent's own callbacks, as ADK does, and records what they decide together."""

    def __init__(self, manager: PluginManager, own: BasePlugin) -> None:
        super().__init__()
        self.plugins = list(manager.plugins)
        self._own = own

    async def run_before_run_callback(self, *, invocation_context: InvocationContext) -> Any:
        scope, result = current_scope(), await super().run_before_run_callback(invocation_context=invocation_context)
        now = Decision("answer", _codec.dump(result)) if isinstance(result, types.Content) else Decision()
        point = scope.run.branch(*scope.prefix).decision("before_run_callback")
        decision = await point.settle(now, record=self._any_plugin_has("before_run"))
        return result if decision == now else decision.value and _codec.load(types.Content, decision.value)

    async def run_before_agent_callback(self, *, agent: BaseAgent, callback_context: Context) -> Any:
        if current_scope().shared.is_aborted():
            # ADK stops only at the next event. Until then, it would start agents on the state of unfinished ones.
            raise asyncio.CancelledError
        return await self._around_agent("before_agent", agent, callback_context)

    async def run_after_agent_callback(self, *, agent: BaseAgent, callback_context: Context) -> Any:
        if current_scope().run.suspending:  # The agent has not ended, and a later attempt goes on with it.
            return _sdk.SkipAgentCallbacks()
        if current_scope().shared.is_aborted():
            # As at a cancellation, the callbacks run but make no event, and no parent goes on from half the work.
            await self._run_agent_hook("after_agent", agent, callback_context)
            raise asyncio.CancelledError
        if is_cancelling():  # ADK calls back for a cancelled agent too.
            return await super().run_after_agent_callback(agent=agent, callback_context=callback_context)
        result = await self._around_agent("after_agent", agent, callback_context)
        await _parallel.after_agent(_sdk.invocation(callback_context), current_scope())
        return result

    async def _run_agent_hook(self, hook: str, agent: BaseAgent, context: Context) -> tuple["_HookCall", object]:
        call = _HookCall(self, hook, context, getattr(agent, f"canonical_{hook}_callbacks"), types.Content)
        return call, await call.run({"agent": agent, "callback_context": context}, {"callback_context": context})

    async def _around_agent(self, hook: str, agent: BaseAgent, context: Context) -> object:
        call, result = await self._run_agent_hook(hook, agent, context)
        # What was decided about the work of sub-agents no longer applies once one of their turns is redone.
        below = {sub.name for sub in _refusals.reachable_agents(agent)} if hook == "after_agent" else set()
        point = call.branch.decision(f"{hook}_callback", *current_scope().positions(below))
        return await call.settle(result, point) or _sdk.SkipAgentCallbacks()

    async def run_before_model_callback(self, *, callback_context: Context, llm_request: LlmRequest) -> Any:
        call = _HookCall(self, "before_model", callback_context, kind=LlmResponse)
        keywords = {"callback_context": callback_context, "llm_request": llm_request}
        result = await call.run(keywords, keywords)
        return await call.settle(result, call.branch.decision("before_model_callback", before_turn=True))

    async def run_after_model_callback(self, *, callback_context: Context, llm_response: LlmResponse) -> Any:
        call = _HookCall(self, "after_model", callback_context, kind=LlmResponse, shown=llm_response)
        keywords = {"callback_context": callback_context, "llm_response": llm_response}
        result = await call.run(keywords, keywords)
        return (
            result if llm_response.partial else await call.settle(result, call.branch.decision("after_model_callback"))
        )

    async def run_before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Context
    ) -> Any:
        call, shared = _HookCall(self, "before_tool", tool_context), {"tool": tool, "tool_context": tool_context}
        branch, asked = call.branch, Call(tool_context.function_call_id or "", tool.name, jsonable(tool_args))
        if _IN_SNIPPET in vars(tool):
            return await call.run({**shared, "tool_args": tool_args}, {**shared, "args": tool_args})
        if is_models := bool(branch.asked_for(asked.id)) and is_recorded(tool):
            before, after = (
                branch.before_call(asked, "before_tool_callback"),
                branch.after_call(asked, "after_tool_callback"),
            )
        else:  # A call that a callback made up has a new id in each attempt, and an unknown tool has no outcome.
            before, after = (
                branch.decision(f"{when}_tool_callback", asked.name, asked.args) for when in ("before", "after")
            )
        vars(tool_context)[_AFTER_CALL] = after
        result = await call.run({**shared, "tool_args": tool_args}, {**shared, "args": tool_args})
        return await call.settle(result, before, record=not is_models)

    async def run_after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Context, result: dict[str, Any]
    ) -> Any:
        call = _HookCall(self, "after_tool", tool_context, shown=result)
        shared = {"tool": tool, "tool_context": tool_context}
        altered = await call.run(
            {**shared, "tool_args": tool_args, "result": result}, {**shared, "args": tool_args, "tool_response": result}
        )
        point = vars(tool_context).get(_AFTER_CALL)
        return await call.settle(altered, point) if point else altered

    def _any_plugin_has(self, hook: str) -> bool:
        usual = getattr(BasePlugin, f"{hook}_callback")
        methods = (getattr(plugin, f"{hook}_callback") for plugin in self.plugins if plugin is not self._own)
        return any(getattr(method, "__func__", None) is not usual for method in methods)


class _HookCall:
    """One pass through the plug-ins and the callbacks of a hook.

    `kind` is the type that they return, if it is not plain data. `shown` is a value that they may edit in place.
    """

    def __init__(
        self,
        manager: Callbacks,
        hook: str,
        context: Context,
        callbacks: list[Any] | None = None,
        kind: type[pydantic.BaseModel] | None = None,
        shown: object = None,
    ) -> None:
        self.branch = current_scope().agent_turns(context).branch
        self._plugins: Callable[..., Awaitable[Any]] = functools.partial(
            getattr(PluginManager, f"run_{hook}_callback"), manager
        )
        self._hook, self._context, self._kind, self._shown = hook, context, kind, shown
        self._invocation = _sdk.invocation(context)
        self._callbacks = (
            getattr(self._invocation.agent, "__dict__", {}).get(_MOVED, {}).get(hook)
            if callbacks is None
            else callbacks
        )
        self._hooked = bool(self._callbacks) or manager._any_plugin_has(hook)
        self._before = self._dump(shown) if self._hooked else None
        self._flow_before = self._flow()

    async def run(self, for_plugins: dict[str, Any], for_callbacks: dict[str, Any]) -> Any:
        call_id = self._context.function_call_id or ""
        with _artifacts.saved_from(f"{self.branch.position} {self._hook} {self.branch.asked_for(call_id) and call_id}"):
            result = await self._plugins(**for_plugins)
            if self._callbacks and (result is None or (self._kind and not result)):
                return await _sdk.run_callbacks(self._hook, self._callbacks, for_callbacks)
        return result

    async def settle(self, result: object, point: DecisionPoint, *, record: bool = True) -> Any:
        """Return what ADK should take as the hook's result."""
        now = self._decision(result)
        decision = await point.settle(now, record=record and self._hooked)
        if decision != now:
            result = self._as_first_decided(result, decision, now)
        if self._context.actions.escalate:
            await _parallel.before_escalation(self._invocation, current_scope())
        return result

    def _as_first_decided(self, result: object, decision: Decision, now: Decision) -> object:
        first, current = decision.value or {}, now.value or {}
        for name in first.keys() | current.keys():
            if name in self._flow_before:
                owner = self._invocation if name == "end_invocation" else self._context.actions
                setattr(owner, name, first.get(name, self._flow_before[name]))
        if "result" not in first and "result" not in current:
            return result
        if (value := first.get("result", self._before)) is None:
            return None
        return _codec.load(self._kind, value) if self._kind else Decision(decision.action, value).result()

    def _decision(self, result: object) -> Decision:
        if not self._hooked:
            return Decision()
        changes = {name: value for name, value in self._flow().items() if value != self._flow_before[name]}
        answered = bool(result) if self._kind else result is not None
        if (value := self._dump(result if answered else self._shown)) != self._before:
            changes["result"] = value
        return Decision(f"set {' and '.join(changes)}", changes) if changes else Decision()

    def _flow(self) -> dict[str, Json]:
        flow = {name: getattr(self._context.actions, name) for name in _FLOW_ACTIONS}
        return flow | {"end_invocation": self._invocation.end_invocation}

    def _dump(self, value: object) -> Json:
        if self._kind and isinstance(value, self._kind):
            return _codec.dump(value)
        return Decision.giving("set the result", value).value
