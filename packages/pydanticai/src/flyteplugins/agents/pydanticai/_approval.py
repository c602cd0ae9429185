"""Send the SDK's approval requests through core's gate. A handler of deferred calls, if any, is the approver."""

import dataclasses
from collections.abc import Awaitable
from typing import Any, Protocol

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolApproved, ToolCallPart, ToolDenied

from flyteplugins.agents.core import jsonable
from flyteplugins.agents.core.adapter import Branch, Call, Verdict, approve


class Handler(Protocol):
    """The `handle_deferred_tool_calls` hooks of all of a run's capabilities."""

    def __call__(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> Awaitable[DeferredToolResults | None]: ...


async def decide(
    handler: Handler | None, ctx: RunContext[Any], call: Call, metadata: Any = None, branch: Branch | None = None
) -> Verdict:
    async def ask() -> Verdict | None:
        part = ToolCallPart(call.name, call.args, call.id)
        requests = DeferredToolRequests(approvals=[part], metadata={call.id: metadata} if metadata else {})
        results = handler and await handler(ctx, requests=requests)
        if not results or (answer := results.approvals.get(call.id)) is None:
            return None
        return Verdict(
            approved=is_approval(answer),
            reason=answer.message if isinstance(answer, ToolDenied) else None,
            by=results.answered_by.get(call.id) or "handle_deferred_tool_calls",
            extra=jsonable({"args": getattr(answer, "override_args", None), "metadata": results.metadata.get(call.id)}),
        )

    return await approve(call, ask=ask, branch=branch)


def is_approval(answer: object) -> bool:
    return answer is True or isinstance(answer, ToolApproved)


def approved(ctx: RunContext[Any], verdict: Verdict) -> RunContext[Any]:
    return dataclasses.replace(ctx, tool_call_approved=True, tool_call_metadata=(verdict.extra or {}).get("metadata"))


def overridden(verdict: Verdict) -> Any:
    """Return the arguments that the approver gave in place of the model's, if any."""
    return (verdict.extra or {}).get("args")


async def answer(
    handler: Handler | None, ctx: RunContext[Any], call: Call, metadata: Any, branch: Branch
) -> ToolApproved | ToolDenied:
    """Decide on a call that has not reached its tool, such as one that a validator or a hook has deferred."""
    verdict = await decide(handler, ctx, call, metadata, branch if branch.asked_for(call.id) else None)
    denial = verdict.refusal(call.name)
    return ToolDenied(denial.text) if denial else ToolApproved(override_args=overridden(verdict))
