"""Send each call through core's approval gate, with the user's `can_use_tool` as the approver."""

import dataclasses
import functools
import logging

import claude_agent_sdk as sdk

from flyteplugins.agents.core import AgentError
from flyteplugins.agents.core.adapter import Call, Json, Outcome, Verdict, approve

from . import _cli
from ._calls import Step
from ._model import Conversation

logger = logging.getLogger("flyteplugins.agents")

_BY = "can_use_tool"


def denying_on_error(can_use_tool: sdk.CanUseTool) -> sdk.CanUseTool:
    """Return a callback that denies the call if `can_use_tool` raises, as the SDK does. The denial is recorded."""

    async def ask(name: str, args: Json, context: sdk.ToolPermissionContext) -> sdk.PermissionResult:
        try:
            return await can_use_tool(name, args, context)
        except AgentError:
            raise
        except Exception as error:
            logger.warning("can_use_tool raised, so the call of `%s` is denied.", name, exc_info=True)
            return sdk.PermissionResultDeny(message=f"{_cli.FAILED_PERMISSION_REQUEST}{error}")

    return ask


async def decide(
    can_use_tool: sdk.CanUseTool,
    conversation: Conversation,
    step: Step,
    name: str,
    args: Json,
    context: sdk.ToolPermissionContext,
    *,
    has_own_gate: bool,
) -> sdk.PermissionResult:
    """Answer the CLI's question about a call, from the record or else from `can_use_tool`.

    The decision on a tool that `has_own_gate` is recorded under another name, so that neither stands in for the other.
    """
    asked = next(iter(await conversation.notes.read(_note_name(step))), None)
    if not (step.was_finished or asked):
        suggestions = [suggestion.to_dict() for suggestion in context.suggestions]
        asked = {"args": args, "context": vars(context) | {"suggestions": suggestions}}
        asked |= {"name": f"{step.call.name} ({_BY})"} if has_own_gate else {}
        await conversation.notes.add(_note_name(step), asked)
    ask = functools.partial(_ask, can_use_tool, name, args, context)
    call, branch = _as_asked(step, asked, args), conversation.run.branch()
    verdict = await approve(call, ask=ask, branch=branch, flagged=not step.was_finished)
    extra: Json = verdict.extra or {}
    if not verdict.approved:
        return sdk.PermissionResultDeny(message=verdict.reason or "", interrupt=extra.get("interrupt", False))
    updates = list(map(sdk.PermissionUpdate.from_dict, extra.get("permissions", ())))
    return sdk.PermissionResultAllow(updated_input=extra.get("input"), updated_permissions=updates or None)


async def earlier_verdict(
    can_use_tool: sdk.CanUseTool | None, conversation: Conversation, step: Step, event: Json, *, gates_itself: bool
) -> Verdict | None:
    """Return the decision on a call that an earlier attempt asked about, even if nothing would ask about it today.

    A request that is still open is answered first. `gates_itself` says that the tool looks at the record when it runs.
    """
    asked = next(iter(await conversation.notes.read(_note_name(step))), None)
    if not asked and (gates_itself or step.was_finished):
        return None
    args, fields = (asked["args"], asked["context"]) if asked else (event["tool_input"], {})
    fields |= {"suggestions": list(map(sdk.PermissionUpdate.from_dict, fields.get("suggestions", ())))}
    context = sdk.ToolPermissionContext(**fields | {"tool_use_id": step.call.id, "agent_id": event.get("agent_id")})
    ask = can_use_tool and functools.partial(_ask, can_use_tool, event["tool_name"], args, context)
    gate = functools.partial(approve, branch=conversation.run.branch())
    call = dataclasses.replace(step.call, args=args)
    verdict = await gate(_as_asked(step, asked, args), ask=ask, flagged=bool(asked) and not step.was_finished)
    if verdict.approved and not step.was_finished and not gates_itself and asked and "name" in asked:
        own = await gate(call, flagged=False)
        verdict = verdict if own.approved else own
    if verdict.approved and not step.was_finished and call.name.startswith("mcp__"):
        # `requires_approval` knows a tool by its name without the server's.
        own = await gate(dataclasses.replace(call, name=call.name.split("__", 2)[-1]), flagged=False)
        verdict = verdict if own.approved else own
    return verdict if verdict.by == _BY or asked or not verdict.approved else None


def denial(verdict: Verdict, tool: str) -> Outcome:
    """Return the outcome of a denied call, in the words that the model would have got at the time."""
    refusal = verdict.refusal(tool)
    assert refusal is not None
    text = verdict.reason if verdict.by == _BY and (verdict.reason or "").strip() else refusal.value
    return Outcome(value=text, failed=True, extra={"is_error": True, "refused": True})


def interrupts(verdict: Verdict) -> bool:
    """Whether `can_use_tool` denied a call and interrupted the response too."""
    return not verdict.approved and bool((verdict.extra or {}).get("interrupt"))


def _as_asked(step: Step, asked: Json, args: Json) -> Call:
    return dataclasses.replace(step.call, name=(asked or {}).get("name", step.call.name), args=args)


def _note_name(step: Step) -> str:
    """The name of the note that says that `can_use_tool` was asked about a call, and with which arguments."""
    return f"asked-{step.key}"


async def _ask(can_use_tool: sdk.CanUseTool, name: str, args: Json, context: sdk.ToolPermissionContext) -> Verdict:
    result = await can_use_tool(name, args, context)
    if isinstance(result, sdk.PermissionResultAllow):
        updates = [update.to_dict() for update in result.updated_permissions or ()]
        return Verdict(approved=True, by=_BY, extra={"input": result.updated_input, "permissions": updates})
    if isinstance(result, sdk.PermissionResultDeny):
        return Verdict(approved=False, by=_BY, reason=result.message, extra={"interrupt": result.interrupt})
    return Verdict(approved=False, by=_BY, reason="The approver gave no clear answer.")
