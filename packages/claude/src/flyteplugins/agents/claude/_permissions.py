"""Use the user's `can_use_tool` as the approver for core's gate, so that it decides once on each call."""

from collections.abc import Awaitable, Callable

import claude_agent_sdk as sdk

from flyteplugins.agents.core.adapter import Json, Verdict

_BY = "can_use_tool"


async def ask(decide: Callable[[], Awaitable[sdk.PermissionResult]]) -> Verdict:
    result = await decide()
    if isinstance(result, sdk.PermissionResultAllow):
        updates = [update.to_dict() for update in result.updated_permissions or ()]
        return Verdict(approved=True, by=_BY, extra={"input": result.updated_input, "permissions": updates})
    if isinstance(result, sdk.PermissionResultDeny):
        return Verdict(approved=False, by=_BY, reason=result.message, extra={"interrupt": result.interrupt})
    return Verdict(approved=False, by=_BY, reason="The approver gave no clear answer.")


def to_result(verdict: Verdict) -> sdk.PermissionResult:
    extra: Json = verdict.extra or {}
    if not verdict.approved:
        return sdk.PermissionResultDeny(message=verdict.reason or "", interrupt=extra.get("interrupt", False))
    updates = [sdk.PermissionUpdate.from_dict(update) for update in extra["permissions"]]
    return sdk.PermissionResultAllow(updated_input=extra["input"], updated_permissions=updates or None)
