"""Tool calls as steps."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from google.adk.models.llm_request import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.adk.tools.tool_context import ToolContext

from flyteplugins.agents.core import Tokens, fingerprint, jsonable
from flyteplugins.agents.core.adapter import Answer, Branch, Call, Outcome, Prompt, approve

from . import _codec, _refusals, _sdk
from ._effects import Effects
from ._scope import SDK, Lane, Scope
from ._tools import FlyteTool, for_sdk

_ORIGINAL = "_flyte_original"


def record_tools(request: LlmRequest, lane: Lane, plugin: BasePlugin) -> None:
    """Swap a request's tools for copies whose calls are steps.

    ADK looks up every call here, however the tool was registered, and runs it only if the user's callbacks let it.
    """
    for name, tool in request.tools_dict.items():
        if _ORIGINAL not in vars(tool):
            _refusals.check_tool(tool, lane.scope.run.options)
            request.tools_dict[name] = _recorded(tool, name, lane, plugin)


def _recorded(tool: BaseTool, name: str, lane: Lane, plugin: BasePlugin) -> BaseTool:
    async def run_async(*, args: dict[str, Any], tool_context: ToolContext) -> object:
        return await ToolCall(tool, name, args, tool_context, lane, plugin).run()

    return stand_in(tool, run_async)


def original(copied: BaseTool) -> BaseTool:
    tool: BaseTool = vars(copied)[_ORIGINAL]
    return tool


def stand_in(tool: BaseTool, run_async: Callable[..., Awaitable[object]]) -> BaseTool:
    async def never(*_: object) -> bool:
        """ADK would end the run to ask. The call itself asks, and waits."""
        return False

    copied = copy.copy(tool)
    vars(copied).update({"run_async": run_async, "check_require_confirmation": never, _ORIGINAL: tool})
    return copied


class ToolCall:
    def __init__(
        self, tool: BaseTool, name: str, args: dict[str, Any], context: ToolContext, lane: Lane, plugin: BasePlugin
    ) -> None:
        self._tool = tool
        self._args = args
        self._context = context
        self._lane = lane
        self._plugin = plugin
        self._run = lane.scope.run
        self._call = Call(context.function_call_id or "", name, jsonable(args))
        self._effects = Effects(name, context, lane.scope.writes)
        self._result: object = None

    async def run(self) -> object:
        branch, call = await self._place()
        inner = self._scope(call)

        async def settle(error: Exception, result: object) -> None:
            """An `on_tool_error` callback has answered in the tool's place, so that is the call's outcome."""
            if isinstance(self._tool, FlyteTool):  # It raises nothing but faults of the attempt.
                raise error

            async def recall() -> Outcome:
                return dataclasses.replace(self._outcome(result), failed=True)

            await branch.call(call, recall)

        async def execute() -> Outcome:
            try:
                await self._act(inner)
            except Exception as error:
                self._lane.failed_calls[self._context] = functools.partial(settle, error)
                raise
            return self._outcome(self._result)

        outcome = await branch.call(call, execute)
        if outcome.replayed:
            await self._effects.restore(outcome.extra or {})
        elif not (self._run.options.durable or isinstance(self._result, Outcome)):
            return self._result
        return for_sdk(outcome, self._lane.model)

    async def execute(self) -> Outcome:
        """Run the call for a snippet, which records it."""
        await self._act(self._scope(self._call))
        return self._outcome(self._result)

    def _scope(self, call: Call) -> Scope:
        """A tool of any kind may run an agent, with an `AgentTool` of its own making."""
        return Scope(self._run, prefix=self._lane.beside(f"{call.name}.{call.id}"))

    async def _act(self, inner: Scope) -> None:
        with self._effects.watching(), inner.entered():
            self._result = await self._denial() or await self._invoke()

    async def _place(self) -> tuple[Branch, Call]:
        """The branch whose latest turn asked for this call. One that a callback made up gets a turn of its own."""
        if self._lane.branch.asked_for(self._call.id):
            return self._lane.branch, self._call

        async def ask() -> Answer:
            return Answer(payload=None, calls=[self._call], tokens=Tokens())

        digest = fingerprint({"tool": self._call.name, "args": self._call.args})[:12]
        branch = self._run.branch(*self._lane.beside(f"callback.{digest}"))
        return branch, (await branch.turn(Prompt(model="callback"), ask)).calls[0]

    async def _denial(self) -> Outcome | None:
        if not await self._tool.check_require_confirmation(self._args, self._context):
            return None
        self._context.tool_confirmation = ToolConfirmation(confirmed=True)  # The tool looks too, if it gets to run.
        if isinstance(self._tool, FlyteTool):
            return await self._tool.tool.admit(self._args, flagged=True)
        return (await approve(self._call)).refusal(self._call.name)

    async def _invoke(self) -> object:
        if isinstance(self._tool, FlyteTool):
            return await self._tool.outcome(self._args, self._context)
        if isinstance(self._tool, AgentTool) and not _refusals.is_delegate(self._tool):
            return await self._run_sub_agent(self._tool)
        return await self._tool.run_async(args=self._args, tool_context=self._context)

    async def _run_sub_agent(self, tool: AgentTool) -> object:
        name = tool.agent.name
        async with SDK.open_sub_run(self._run, name=name, input=self._call.args) as run:
            with Scope(run, root=name).entered(), contextlib.ExitStack() as stack:
                if not tool.include_plugins:
                    tool = copy.copy(tool)
                    tool.include_plugins = True
                    stack.enter_context(_sdk.only_plugin(self._context, self._plugin))
                return run.finish(await tool.run_async(args=self._args, tool_context=self._context), None).output

    def _outcome(self, result: object) -> Outcome:
        durable = self._run.options.durable
        if durable:
            _refusals.check_actions(self._call.name, self._context.actions)
        if isinstance(result, Outcome):
            outcome = dataclasses.replace(result, value=_codec.tagged(result.value))
        else:
            outcome = Outcome.of(self._call.name, _codec.tagged(result) if durable else jsonable(result))
            outcome = dataclasses.replace(outcome, failed=_sdk.reports_error(self._tool, result))
        return dataclasses.replace(outcome, extra=self._effects.capture()) if durable else outcome
