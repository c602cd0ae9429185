"""Record tool calls as steps."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from google.adk.models.llm_request import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.adk.tools.tool_context import ToolContext

from flyteplugins.agents.core import Tokens, UnstorableResultError, fingerprint, jsonable
from flyteplugins.agents.core.adapter import Answer, Branch, Call, Json, Outcome, Prompt, approve, in_thread

from . import _artifacts, _codec, _refusals, _sdk, _transcript
from ._custom import with_recorded_custom_agents
from ._effects import Effects
from ._nodes import Children
from ._scope import SDK, AgentTurns, Scope
from ._steps import NotRecordedError
from ._tools import FlyteTool, for_sdk
from ._transcript import Transcript

logger = logging.getLogger("flyteplugins.agents")

_ORIGINAL = "_flyte_original"


def record_tools(request: LlmRequest, agent_turns: AgentTurns, plugin: BasePlugin) -> None:
    """Replace a request's tools with copies that record each call as a step.

    ADK looks up every call here, however the tool was registered, and runs it only if the user's callbacks let it.
    """
    for name, tool in request.tools_dict.items():
        if not is_recorded(tool):
            _refusals.check_tool(tool, agent_turns.scope.run.options)
            agent_turns.branch.uses(name, tool.tool if isinstance(tool, FlyteTool) else getattr(tool, "func", None))
            request.tools_dict[name] = recording_copy(tool, name, agent_turns, plugin)


def recording_copy(tool: BaseTool, name: str, agent_turns: AgentTurns, plugin: BasePlugin) -> BaseTool:
    async def run_async(*, args: dict[str, Any], tool_context: ToolContext) -> object:
        return await ToolCall(tool, name, args, tool_context, agent_turns, plugin).run()

    return with_run_async(tool, run_async, pauses=agent_turns.scope.shared.pauses)


def is_recorded(tool: BaseTool) -> bool:
    return _ORIGINAL in vars(tool)


def original(copied: BaseTool) -> BaseTool:
    tool: BaseTool = vars(copied)[_ORIGINAL]
    return tool


def with_run_async(tool: BaseTool, run_async: Callable[..., Awaitable[object]], *, pauses: bool = False) -> BaseTool:
    """Copy a tool. With `pauses`, ADK asks for its confirmation as it does without us."""

    async def needs_no_confirmation(*_: object) -> bool:
        """ADK would end the run to ask for confirmation. Instead, the call asks for approval and waits."""
        return False

    copied = copy.copy(tool)
    vars(copied).update({"run_async": run_async, _ORIGINAL: tool})
    if not pauses:
        vars(copied)["check_require_confirmation"] = needs_no_confirmation
    return copied


def _defaults(tool: BaseTool) -> dict[str, object]:
    parameters = inspect.signature(tool.func).parameters.values() if isinstance(tool, FunctionTool) else ()
    return {p.name: p.default for p in parameters if p.default is not p.empty and p.name != "tool_context"}


def _runs_in_thread(tool: BaseTool, context: ToolContext) -> bool:
    has_pool = context.run_config and context.run_config.tool_thread_pool_config
    return bool(has_pool and isinstance(tool, FunctionTool) and not inspect.iscoroutinefunction(tool.func))


class ToolCall:
    def __init__(
        self,
        tool: BaseTool,
        name: str,
        args: dict[str, Any],
        context: ToolContext,
        agent_turns: AgentTurns,
        plugin: BasePlugin,
    ) -> None:
        self._tool = tool
        self._args = args
        self._context = context
        self._agent_turns = agent_turns
        self._plugin = plugin
        self._run = agent_turns.scope.run
        self._call = Call(context.function_call_id or "", name, jsonable(args))
        has_on_replay = isinstance(tool, FlyteTool) and tool.on_replay is not None
        self._effects = Effects(name, context, agent_turns.scope.writes, may_omit_state=has_on_replay)
        self._shared = agent_turns.scope.shared
        self._transcript = Transcript(context.session, self._shared, watch_state=False)
        self._result: object = None
        self._interrupts: list[str] | None = None

    async def run(self) -> object:
        branch, call = await self._find_branch()
        inner = self._scope(call)

        async def record_callback_result(error: Exception, result: object) -> None:
            """Record the result that an `on_tool_error` callback gave as the call's outcome."""
            if isinstance(self._tool, FlyteTool):  # Our tools raise only errors that must fail the attempt.
                raise error

            async def failed_outcome() -> Outcome:
                return dataclasses.replace(self._outcome(result), failed=True)

            await branch.call(call, failed_outcome)

        async def execute() -> Outcome:
            try:
                await self._approve_and_invoke(inner)
            except Exception as error:
                self._agent_turns.failed_calls[self._context] = functools.partial(record_callback_result, error)
                raise
            return self._outcome(self._result)

        try:
            outcome = await branch.call(call, execute)
        except NotRecordedError:
            if self._interrupts is not None:
                raise _sdk.NodeInterruptedError(interrupt_ids=set(self._interrupts)) from None
            return for_sdk(self._result, self._agent_turns.model) if isinstance(self._result, Outcome) else self._result
        extra = outcome.extra or {}
        if outcome.replayed:
            await _transcript.replay(extra.get("nodes", {}), _sdk.invocation(self._context))
            await self._effects.restore(extra)
        if "interrupts" in extra:
            raise _sdk.NodeInterruptedError(interrupt_ids=set(extra["interrupts"]))
        if not outcome.replayed and _codec.has_media(self._result):
            return self._result
        result = for_sdk(outcome, self._agent_turns.model)
        if outcome.replayed and outcome.failed:
            await _sdk.count_replayed_failure(self._tool, self._args, self._context, result)
        return result

    async def execute(self) -> Outcome:
        """Run the call without recording it. Code mode records its calls itself."""
        await self._approve_and_invoke(self._scope(self._call))
        if self._run.options.durable and not isinstance(self._result, Outcome):  # The model's code gets plain JSON.
            outcome = Outcome.of(self._call.name, self._result)
            failed = outcome.failed or _sdk.reports_error(self._tool, self._result)
            return self._outcome(dataclasses.replace(outcome, failed=failed))
        return self._outcome(self._result)

    def _scope(self, call: Call) -> Scope:
        """Return the scope for agents that this call runs. Any tool can run one, by creating an `AgentTool`."""
        return Scope(self._run, self._shared, prefix=self._agent_turns.new_branch_names(f"{call.name}.{call.id}"))

    async def _approve_and_invoke(self, inner: Scope) -> None:
        (children := Children(inner)).adopt(self._context)
        try:
            with self._effects.tracking(), inner.entered(), self._transcript.collecting(), _artifacts.saved_from(None):
                self._result = await self._denial() or await self._invoke()
            inner.check_not_cut_short()
        except _sdk.NodeInterruptedError as pause:  # A node that the tool runs has asked for input.
            if not self._run.options.durable:
                raise
            self._interrupts = sorted(pause.interrupt_ids)
        if isinstance(self._tool, AgentTool):  # ADK gives the model a sub-agent's error as text, even a provider's.
            for error in children.errors:
                if error in self._shared.model_errors:
                    raise error

    async def _find_branch(self) -> tuple[Branch, Call]:
        """Find the branch whose latest turn asked for this call. A call from a callback gets a turn of its own."""
        if self._agent_turns.branch.asked_for(self._call.id):
            return self._agent_turns.branch, self._call
        if self._is_from_before_pause():
            branch = self._run.branch(*self._agent_turns.new_branch_names(f"resumed.{self._call.name}.{self._call.id}"))
            branch.adopt([self._call])
            return branch, self._call

        async def ask() -> Answer:
            return Answer(payload=None, calls=[self._call], tokens=Tokens())

        digest = fingerprint({"tool": self._call.name, "args": self._call.args})[:12]
        branch = self._run.branch(*self._agent_turns.new_branch_names(f"callback.{digest}"))
        return branch, (await branch.turn(Prompt(model="callback"), ask)).calls[0]

    def _is_from_before_pause(self) -> bool:
        """Whether a message from the user has come since this call was asked for."""
        has_message = False
        for event in reversed(self._context.session.events):
            if any(call.id == self._call.id for call in event.get_function_calls()):
                return has_message
            has_message |= event.author == "user" and bool(event.get_function_responses())
        return False

    async def _denial(self) -> Outcome | None:
        is_decided = self._context.tool_confirmation is not None
        if flagged := not is_decided and bool(await self._tool.check_require_confirmation(self._args, self._context)):
            self._context.tool_confirmation = ToolConfirmation(confirmed=True)  # The tool checks this too when it runs.
        if isinstance(self._tool, FlyteTool):
            return await self._tool.tool.admit(self._args, flagged=True) if flagged else None
        return (await approve(self._call, flagged=flagged, defaults=_defaults(self._tool))).refusal(self._call.name)

    async def _invoke(self) -> object:
        if isinstance(self._tool, FlyteTool):
            return await self._tool.outcome(self._args, self._context)
        if isinstance(self._tool, AgentTool) and not _refusals.is_delegate(self._tool):
            return await self._run_sub_agent(self._tool)
        with in_thread() if _runs_in_thread(self._tool, self._context) else contextlib.nullcontext():
            return await self._tool.run_async(args=self._args, tool_context=self._context)

    async def _run_sub_agent(self, tool: AgentTool) -> object:
        name = tool.agent.name
        async with SDK.open_sub_run(self._run, name=name, input=self._call.args) as run:
            scope = Scope(run, self._shared, root=name, has_started_work=True)
            with scope.entered(), contextlib.ExitStack() as stack:
                stack.enter_context(_artifacts.saved_from(""))
                tool = copy.copy(tool)
                if self._shared.records_custom_agents:
                    tool.agent = with_recorded_custom_agents(tool.agent)
                if not tool.include_plugins:
                    tool.include_plugins = True
                    stack.enter_context(_sdk.only_plugin(self._context, self._plugin))
                result = await tool.run_async(args=self._args, tool_context=self._context)
                scope.check_not_cut_short()
                return run.finish(result, None).output

    def _outcome(self, result: object) -> Outcome:
        durable = self._run.options.durable
        if durable and not self._shared.is_users_runner:
            _refusals.check_actions(self._call.name, self._context.actions)
        if durable and (self._context.actions.requested_auth_configs or self._transcript.asks_for_sign_in):
            raise NotRecordedError  # The request holds the client's secret.
        if isinstance(result, Outcome):
            outcome = dataclasses.replace(result, value=_codec.tagged(result.value))
        else:
            outcome = self._recordable(result) if durable else Outcome.unrecorded(result)
            outcome = dataclasses.replace(outcome, failed=outcome.failed or _sdk.reports_error(self._tool, result))
        return dataclasses.replace(outcome, extra=self._extra()) if durable else outcome

    def _extra(self) -> Json:
        """What a replay restores besides the result."""
        extra = self._effects.capture() or {}
        if self._transcript.has_events:
            extra["nodes"] = self._transcript.capture()
        if problem := self._transcript.problem:
            raise UnstorableResultError(
                f"`{self._call.name}` made {problem}, which cannot be stored. The call did run, so a retry stops here "
                'and does not repeat it; on_drift="rerun" runs it again.'
            )
        if self._interrupts is not None:
            extra["interrupts"] = self._interrupts
        return extra or None

    def _recordable(self, result: object) -> Outcome:
        name = self._call.name
        with Outcome.reading(name, result):
            if _codec.has_media(result):  # This form stores the media only once.
                return Outcome(value=_codec.tagged(result, f"the result of `{name}`"))
        if isinstance(result, dict) and not all(isinstance(key, str) for key in result):
            # ADK would refuse this record in every retry.
            logger.warning("ADK takes only text for the keys of the result of %r, so its JSON takes its place.", name)
            outcome = Outcome.of(name, result)
        else:
            outcome = Outcome.of_sdk_tool(name, result)
        return dataclasses.replace(outcome, value=_codec.tagged(outcome.value))
