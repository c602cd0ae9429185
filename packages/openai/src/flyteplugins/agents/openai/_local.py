"""Record the calls of the shell, patch and custom tools, which the SDK runs outside any function call."""

import copy
import functools
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import agents
from agents import ApplyPatchOperation, ApplyPatchResult, ShellResult
from agents.tool_context import ToolContext

from flyteplugins.agents.core import AgentError
from flyteplugins.agents.core.adapter import Call, Outcome

from . import _approvals, _codec, _computer, _editors
from ._hooks import resolved
from ._turns import Turns

_Record = Callable[[Callable[[], Awaitable[Outcome]]], Awaitable[Outcome]]


class ReplayedToolError(Exception):
    """Stands for the exception of a call that failed in an earlier attempt. The SDK shows the model only its text."""


def recording_copy(tool: agents.Tool, turns: Turns, original: Callable[[Any], Any]) -> agents.Tool:
    """Return a copy of a tool that records its calls and approvals. One that has neither is returned as it is."""
    copied: Any = copy.copy(tool)
    branch = turns.run.branch()

    def as_call(call_id: str) -> _Record:
        return functools.partial(branch.call, turns.asked_for(call_id))

    match tool:
        case agents.ShellTool(executor=shell) if shell:
            copied.executor = lambda request: _run(
                turns, tool.name, as_call(request.data.call_id), lambda: shell(request), ShellResult
            )
            copied.needs_approval, copied.on_approval = _approvals.gated(tool.needs_approval, tool.on_approval, turns)
        case agents.LocalShellTool():
            copied.executor = lambda request: _run(
                turns, tool.name, as_call(request.data.call_id), lambda: tool.executor(request), str, fatal=True
            )
        case agents.ApplyPatchTool():
            copied.editor = _RecordedEditor(tool, turns)
            copied.needs_approval, copied.on_approval = _approvals.gated(tool.needs_approval, tool.on_approval, turns)
        case agents.CustomTool():

            def invoke(context: ToolContext[Any], text: str) -> Awaitable[object]:
                context.agent, context.run_config = original(context.agent), original(context.run_config)
                record = as_call(context.tool_call_id)
                return _run(turns, tool.name, record, lambda: tool.on_invoke_tool(context, text), str)

            rule, approver = _approvals.gated(tool.runtime_needs_approval(), tool.runtime_on_approval(), turns)
            vars(copied).update(
                on_invoke_tool=invoke, runtime_needs_approval=lambda: rule, runtime_on_approval=lambda: approver
            )
        case agents.ComputerTool():
            return _computer.recording_copy(tool, turns, original)
        case agents.HostedMCPTool() if tool.tool_config.get("require_approval") != "never":
            copied.on_approval_request = _approvals.gated_mcp(tool, turns)
        case _:
            return tool
    made: agents.Tool = copied
    return made


async def _run(
    turns: Turns, name: str, record: _Record, body: Callable[[], object], returns: type, *, fatal: bool = False
) -> Any:
    """Return or raise what a call did. With `fatal`, an exception ends the run, as in the SDK, and is not recorded."""
    raised: Exception | None = None

    async def execute() -> Outcome:
        nonlocal raised
        try:
            result = await resolved(body())
        except Exception as error:
            if fatal or isinstance(error, AgentError):
                raise
            raised = error
            return Outcome(value=str(error) or type(error).__name__, failed=True)
        if not turns.run.options.durable:
            return Outcome.unrecorded(result)
        return Outcome.of_sdk_tool_as_text(name, result, returns)

    await turns.wait_for_guardrails()
    outcome = await record(execute)
    if outcome.failed:
        raise raised or ReplayedToolError(outcome.value)
    return outcome.for_sdk_as_text(lambda: outcome.value, returns)


class _RecordedEditor:
    """Records each operation of a patch, with the files that it edits."""

    def __init__(self, tool: agents.ApplyPatchTool, turns: Turns) -> None:
        self._tool = tool
        self._turns = turns
        self._operations: Counter[tuple[str, str]] = Counter()
        # The protocol does not say where an editor works, so the folders that it refers to are watched too.
        self._folders = [*_editors.folders_of(tool), Path.cwd()]
        turns.run.works_in(self._folders[0])

    def _apply(self, operation: ApplyPatchOperation) -> Awaitable[Any]:
        branch, call = self._turns.run.branch(), self._turns.asked_for(operation.call_id or "")
        files = [folder / path for folder in self._folders for path in (operation.path, operation.move_to) if path]
        self._operations[branch.position, call.id] += 1
        record: _Record = functools.partial(branch.call, call, writes=files)
        if self._operations[branch.position, call.id] > 1:  # A call may hold several.
            args = _codec.operation_args(operation)
            record = functools.partial(branch.step, Call(call.id, call.name, args), writes=files)
        edit = getattr(self._tool.editor, operation.type)
        return _run(self._turns, self._tool.name, record, lambda: edit(operation), ApplyPatchResult)

    create_file = update_file = delete_file = _apply
