"""Send the approvals of the shell, patch, custom and hosted MCP tools through the gate."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from agents import HostedMCPTool, MCPToolApprovalRequest, RunContextWrapper, ToolApprovalItem

from flyteplugins.agents.core.adapter import Branch, Call, Decision, Outcome, Verdict, approve

from . import _codec
from ._hooks import resolved
from ._turns import Turns


async def should_pause(branch: Branch, call_id: str, rule: Callable[[], Awaitable[bool]]) -> bool:
    """Whether the SDK should pause at a call. A replay pauses where the run first did, and nowhere else."""
    if any(call.id == call_id for call in branch.finished_calls()):
        return False
    now = Decision("pause for approval") if await rule() else Decision()
    return not (await branch.decision("needs_approval", call_id).settle(now)).goes_on


def gated(rule: Any, approver: Any, turns: Turns) -> tuple[Any, Any]:
    """Return the `needs_approval` and the `on_approval` for a copy of a local tool, given the user's."""
    branch, pauses = turns.run.branch(), turns.pauses and approver is None

    async def needs_approval(context: RunContextWrapper[Any], subject: object, call_id: str) -> bool:
        async def is_flagged() -> bool:
            return bool(await resolved(rule(context, subject, call_id)) if callable(rule) else rule)

        call = turns.asked_for(call_id)
        if not (await approve(call, branch=branch, flagged=False)).approved:  # An earlier attempt's denial.
            return True
        if pauses:
            return rule is not False and await should_pause(branch, call_id, is_flagged)
        return call not in branch.finished_calls() and await is_flagged()

    async def on_approval(context: RunContextWrapper[Any], item: ToolApprovalItem) -> dict[str, object]:
        await turns.wait_for_guardrails()
        call = turns.asked_for(_codec.to_call(item.raw_item).id)
        verdict = await approve(call, branch=branch, flagged=not pauses, ask=_asking(approver, context, item))
        return {} if pauses and verdict.approved else _answer(verdict)

    return needs_approval, on_approval


def gated_mcp(tool: HostedMCPTool, turns: Turns) -> Any:
    """Return the `on_approval_request` for a copy of a hosted MCP tool."""
    if turns.pauses and tool.on_approval_request is None:
        return None

    async def on_approval_request(request: MCPToolApprovalRequest) -> Any:
        call = _codec.to_call(request.data)

        async def decide() -> Outcome:
            verdict = await approve(call, ask=_asking(tool.on_approval_request, request))
            return Outcome(value=_answer(verdict), failed=not verdict.approved)

        await turns.wait_for_guardrails()
        return (await turns.run.branch().step(Call(call.id, call.name, call.args), decide)).value

    return on_approval_request


def _asking(approver: Any, *args: object) -> Callable[[], Awaitable[Verdict | None]] | None:
    async def ask() -> Verdict | None:
        answer = await resolved(approver(*args))
        if not (isinstance(answer, Mapping) and isinstance(answer.get("approve"), bool)):
            return None
        return Verdict(approved=answer["approve"], by="on_approval", reason=answer.get("reason"))

    return ask if approver else None


def _answer(verdict: Verdict) -> dict[str, object]:
    return {"approve": verdict.approved} | ({"reason": verdict.reason} if verdict.reason else {})
