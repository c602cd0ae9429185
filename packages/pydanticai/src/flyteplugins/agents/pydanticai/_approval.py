"""Send the SDK's approval requests through core's gate. A handler of deferred calls, if any, is the approver."""

import dataclasses
from contextvars import ContextVar
from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolApproved, ToolCallPart, ToolDenied

from flyteplugins.agents.core import jsonable
from flyteplugins.agents.core.adapter import Branch, Call, Verdict, approve

_asking_handler = ContextVar("flyteplugins.agents.pydanticai.consulting", default=False)


async def decide(ctx: RunContext[Any], call: Call, metadata: Any = None, branch: Branch | None = None) -> Verdict:
    async def ask() -> Verdict | None:
        part = ToolCallPart(call.name, call.args, call.id)
        requests = DeferredToolRequests(approvals=[part], metadata={call.id: metadata} if metadata else {})
        _asking_handler.set(True)  # No reset is needed, because this runs in its own task.
        results = ctx.root_capability and await ctx.root_capability.handle_deferred_tool_calls(ctx, requests=requests)
        if not results or (answer := results.approvals.get(call.id)) is None:
            return None
        return Verdict(
            approved=answer is True or isinstance(answer, ToolApproved),
            reason=answer.message if isinstance(answer, ToolDenied) else None,
            by=results.answered_by.get(call.id) or "handle_deferred_tool_calls",
            extra=jsonable({"args": getattr(answer, "override_args", None), "metadata": results.metadata.get(call.id)}),
        )

    return await approve(call, ask=ask, branch=branch)


def approved(ctx: RunContext[Any], verdict: Verdict) -> RunContext[Any]:
    return dataclasses.replace(ctx, tool_call_approved=True, tool_call_metadata=(verdict.extra or {}).get("metadata"))


def overridden(verdict: Verdict) -> Any:
    """Return the arguments that the approver gave in place of the model's, if any."""
    return (verdict.extra or {}).get("args")


async def answer(ctx: RunContext[Any], requests: DeferredToolRequests, branch: Branch) -> DeferredToolResults | None:
    """Decide on the calls that a validator or a hook deferred before they reached a tool."""
    if _asking_handler.get() or not requests.approvals:
        return None
    results = DeferredToolResults()
    for part in requests.approvals:
        call = Call(part.tool_call_id, part.tool_name, part.args or {})
        verdict = await decide(ctx, call, requests.metadata.get(call.id), branch if branch.asked_for(call.id) else None)
        denial = verdict.refusal(call.name)
        results.approvals[call.id] = (
            ToolDenied(denial.text) if denial else ToolApproved(override_args=overridden(verdict))
        )
    return results
