"""Wrap all of a run's tools, however they were given to the agent, and check each call's approval."""

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import pydantic_ai
from pydantic_ai import ApprovalRequired, CallDeferred, RunContext, ToolFailed
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset

from flyteplugins.agents.core.adapter import Call, Run, RunOptions, Tool, Verdict, approve, as_shown, in_thread

from . import _approval, _code, _refusals, _sdk
from ._calls import Body
from ._deferred import Deferrals
from ._tools import CODE_CALL_PREFIX, CORE_TOOL_ATTRIBUTE


@dataclass
class RecordedToolset(WrapperToolset[Any]):
    """Wraps all of a run's tools. `record` records one call as a step."""

    record: Callable[[RunContext[Any], Call, Body], Awaitable[object]]
    run: Callable[[], Run]
    deferrals: Callable[[], Deferrals]
    flagged: set[str] = field(default_factory=set)

    def options(self) -> RunOptions:
        return self.run().options

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        """List the tools. One that needs approval is listed as an ordinary tool, unless the run is to pause at it."""
        tools = dict(await self.wrapped.get_tools(ctx))
        for name, tool in tools.items():
            function = _sdk.function_of(tool)
            if core_tool := _core_tool_of(function):
                core_tool.check(self.options())
            self.run().branch().uses(name, core_tool or function)
            if tool.tool_def.kind == "unapproved" and not self.deferrals().pauses:
                self.flagged.add(name)
                tools[name] = dataclasses.replace(tool, tool_def=dataclasses.replace(tool.tool_def, kind="function"))
        if not self.options().code_mode:
            return tools
        hidden = {name: tools.pop(name) for name, tool in list(tools.items()) if _code.is_callable(tool)}
        return tools | await _code.toolset(self, hidden, self.options()).get_tools(ctx) if hidden else tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> object:
        call_id, core_tool = ctx.tool_call_id or "", _core_tool_of(_sdk.function_of(tool))
        asked = self.run().branch().asked_for(call_id)
        sent = Call(call_id, name, asked.args if asked else {})

        async def run(ctx: RunContext[Any], args: dict[str, Any]) -> object:
            if core_tool:
                await self._admit(core_tool, args, ctx)
            source = tool.toolset if name == "run_code" and self.options().code_mode else self.wrapped
            with in_thread() if _sdk.is_sync(tool) else contextlib.nullcontext():
                try:
                    return await source.call_tool(name, args, ctx, tool)
                except CallDeferred as signal:
                    if call_id.startswith(CODE_CALL_PREFIX):
                        raise _refusals.deferral_in_code(name) from signal
                    raise

        async def body(ctx: RunContext[Any]) -> object:
            call = as_shown(sent, tool_args, tool.tool_def.parameters_json_schema)
            try:
                if name in self.flagged and not ctx.tool_call_approved:
                    raise ApprovalRequired
                if not core_tool and (denial := (await approve(call, flagged=False)).refusal(name)):
                    raise ToolFailed(denial.text)
                return await run(ctx, tool_args)
            except ApprovalRequired as signal:
                if self.deferrals().pauses:
                    raise
                verdict = await self.deferrals().decide(ctx, call, signal.metadata)
            if denial := verdict.refusal(name):
                raise ToolFailed(denial.text)
            given = _approval.overridden(verdict)
            args = tool_args if given is None else tool.args_validator.validate_python(given)
            try:
                return await run(_approval.approved(ctx, verdict), args)
            except ApprovalRequired as signal:
                raise _refusals.asked_after_approval(name) from signal

        return await (
            body(ctx) if runs_in_each_attempt(tool.tool_def) else self.record(ctx, as_shown(sent, tool_args), body)
        )

    async def _admit(self, tool: Tool, args: dict[str, Any], ctx: RunContext[Any]) -> None:
        """Apply the `requires_approval` of one of our own tools."""
        deferrals, by_caller = self.deferrals(), None

        async def callers_approval() -> Verdict:
            return Verdict(approved=True, by=_sdk.approver_of(ctx) or "deferred_tool_results")

        if deferrals.caller_approves_our_tools:
            if ctx.tool_call_approved and ctx.tool_call_id in deferrals.approved:
                by_caller = callers_approval
            elif deferrals.pauses and await tool.needs_approval(args):
                raise ApprovalRequired
        if denial := await tool.admit(args, ask=by_caller):
            raise ToolFailed(denial.text)


def runs_in_each_attempt(tool: pydantic_ai.ToolDefinition) -> bool:
    """Loading a capability changes the run itself, so every attempt has to do it."""
    return tool.tool_kind == "capability-load" or tool.durable is False


def _core_tool_of(function: object) -> Tool | None:
    return getattr(function, CORE_TOOL_ATTRIBUTE, None)
