"""Record tool calls as steps."""

import copy
import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

import agents
from agents import FunctionTool, RunContextWrapper, Session
from agents.tool_context import ToolContext

from flyteplugins.agents.core import UnstorableResultError
from flyteplugins.agents.core.adapter import (
    Call,
    Outcome,
    Verdict,
    approve,
    return_type,
)

from . import _approvals, _codec, _pauses, _sdk
from ._session_edits import SessionEdits, with_edits
from ._tools import Invoker, for_sdk
from ._turns import Turns

_RUNNER_ATTRIBUTE = "_flyte_unrecorded"
_PAUSED = "$paused"


class ToolRunner:
    """Runs a tool's calls, with approval and the time limit, but does not record them.

    `original` returns the user's object for a copy that the adapter made of it.
    """

    def __init__(self, tool: FunctionTool, turns: Turns, original: Callable[[Any], Any]) -> None:
        self.tool = tool
        self.core_tool = tool.on_invoke_tool.tool if isinstance(tool.on_invoke_tool, Invoker) else None
        self.run = turns.run
        self.pauses = turns.pauses
        self.session = turns.session
        self._original = original
        self._inner = copy.copy(tool)
        if isinstance(tool.on_invoke_tool, Invoker):
            self._inner.on_invoke_tool, self.returns = tool.on_invoke_tool.outcome, tool.on_invoke_tool.tool.returns
        elif sub_agent := _sdk.sub_agent_of(tool):
            self.returns = getattr(sub_agent.output_type, "output_type", sub_agent.output_type)  # AgentOutputSchema
        else:
            self.returns = return_type(wrapped) if (wrapped := getattr(tool, "__wrapped__", None)) else Any

    def declare(self) -> None:
        """Say that calls of this name now run this tool, since another agent of the run may have one like it."""
        self.run.branch().uses(self.tool.qualified_name, self.core_tool or getattr(self.tool, "__wrapped__", None))

    async def execute(self, call: Call, context: ToolContext[Any], arguments: str, *, to_sdk: bool = False) -> Outcome:
        """Run a call. `to_sdk` says that the SDK gets the result. Otherwise the model's code gets its JSON."""
        if denial := await self._denial(call, context, arguments, is_left_to_sdk=to_sdk and self.pauses):
            return denial
        # The tool gets the user's config. With our copy, a `Runner.run` in its body would add turns to this run.
        context.run_config = self._original(context.run_config)
        output, failed = await _sdk.invoke(self._inner, context, arguments)
        if isinstance(output, _pauses.Paused):
            return Outcome(value="The agent has paused for an approval.", extra={_PAUSED: output.saved})
        if isinstance(output, Outcome) and to_sdk and self.gives_typed_output(context):
            output = output if output.failed or output.media_type else output.as_type(self.returns)
        outcome = output if isinstance(output, Outcome) else self._outcome(output, to_sdk=to_sdk)
        extra = Outcome.of(self.tool.name, _sdk.custom_data(context)).value
        return dataclasses.replace(outcome, failed=outcome.failed or failed, extra=extra)

    def gives_typed_output(self, context: ToolContext[Any]) -> bool:
        """Whether the agent stops at this tool, and its `output_type` then asks for the result itself and not text."""
        if context.agent is None or getattr(context.agent, "output_type", None) in (None, str):
            return False
        behavior = getattr(context.agent, "tool_use_behavior", None)
        stops_at = behavior.get("stop_at_tool_names", ()) if isinstance(behavior, dict) else ()
        return behavior == "stop_on_first_tool" or self.tool.name in stops_at or self.tool.qualified_name in stops_at

    def _outcome(self, output: object, *, to_sdk: bool) -> Outcome:
        name, durable = self.tool.name, self.run.options.durable
        if to_sdk:
            return Outcome.of_sdk_tool_as_text(name, output, self.returns) if durable else Outcome.unrecorded(output)
        try:
            return Outcome.of(name, output)
        except UnstorableResultError:
            if durable:
                raise
            return Outcome(value=str(output))

    async def should_pause(self, context: RunContextWrapper[Any], args: dict[str, Any], call_id: str) -> bool:
        """The `needs_approval` of a tool in a run that pauses in the SDK's way."""

        async def is_flagged() -> bool:
            if await _sdk.needs_approval(self.tool, context, json.dumps(args), call_id):
                return True
            return self.core_tool is not None and await self.core_tool.needs_approval(args)

        return await _approvals.should_pause(self.run.branch(), call_id, is_flagged)

    async def _denial(
        self, call: Call, context: ToolContext[Any], arguments: str, *, is_left_to_sdk: bool
    ) -> Outcome | None:
        async def from_state() -> Verdict:
            return Verdict(approved=True, by=_pauses.BY_STATE)

        flagged = not is_left_to_sdk and await _sdk.needs_approval(self.tool, context, arguments, call.id)
        ask = from_state if context.is_tool_approved(call.name, call.id) else None
        if self.core_tool:
            return await self.core_tool.admit(call.args, flagged=flagged, ask=ask)
        parameters = self.tool.params_json_schema.get("properties", {})
        defaults = {name: schema["default"] for name, schema in parameters.items() if "default" in schema}
        return (await approve(call, flagged=flagged, defaults=defaults, ask=ask)).refusal(call.name)


def runner_of(tool: agents.Tool) -> ToolRunner | None:
    """Return the runner of a tool that `recording_copy` made, or `None` for any other tool."""
    found: ToolRunner | None = vars(tool).get(_RUNNER_ATTRIBUTE)
    return found


def recording_copy(inner: ToolRunner, its_session: Session | None = None) -> FunctionTool:
    """Return a copy of the runner's tool that records each call as a step. An agent tool may have a session."""
    tool = inner.tool
    sessions = [inner.session, None if its_session is None else SessionEdits(its_session, inner.run)]

    async def invoke(context: ToolContext[Any], arguments: str) -> object:
        call = Call(context.tool_call_id, tool.qualified_name, arguments)
        inner.declare()
        step = functools.partial(inner.run.branch().call, call)
        outcome = await with_edits(
            sessions, context, step, lambda: inner.execute(call, context, arguments, to_sdk=True)
        )
        if sub_agent := _sdk.sub_agent_of(tool):
            if outcome.replayed:
                context.usage.add(_codec.to_sdk_usage(outcome.tokens))
            saved = copy.deepcopy((outcome.extra or {}).get(_PAUSED))
            _sdk.set_nested_state(context, saved and await _pauses.load(saved, sub_agent, context.context))
            if saved:
                return None
        _sdk.set_custom_data(context, outcome.extra)
        as_text = inner.core_tool is not None and not inner.gives_typed_output(context)
        return for_sdk(outcome, context, inner.returns, as_text=as_text)

    outer = copy.copy(tool)
    # Only the inner tool keeps the timeout, so that a timeout is recorded like any other outcome.
    outer.on_invoke_tool, outer.timeout_seconds, outer.needs_approval = invoke, None, False
    if inner.pauses and (tool.needs_approval is not False or (inner.core_tool and inner.core_tool._is_gated)):
        outer.needs_approval = inner.should_pause
    vars(outer)[_RUNNER_ATTRIBUTE] = inner
    return outer
