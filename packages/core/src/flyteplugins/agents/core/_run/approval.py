"""The gate: one recorded decision for each call that needs one."""

import dataclasses
import time
from collections.abc import Awaitable, Callable

from .._codec import digest
from .._errors import ConfigError, mark_fault
from .._journal import questions
from .._journal.protocol import Entry
from . import approvers
from .approvers import Ask, Subject, Verdict
from .attempt import Attempt
from .branch import Branch, scope_of
from .scope import CallScope, current_call
from .steps import Call

_EXEMPT = Verdict(approved=True, by="nobody")


async def approve(call: Call, *, ask: Ask | None = None, branch: Branch | None = None) -> Verdict:
    """The decision on a call that the SDK has flagged for approval: the recorded one, or a new one once it is durable.

    Args:
        call: The tool's name and its exact arguments.
        ask: The SDK's own approver. If there is none, or it gives `None`, the run's approver is asked.
        branch: The branch that asked for the call, if this is not awaited within the call's `execute`.
    """
    scope = scope_of(branch, call) if branch else current_call.get()
    return await decide(scope, Subject(name=call.name, args=call.args), call.args, ask=ask)


async def decide(
    scope: CallScope | None,
    subject: Subject,
    covered: object,
    *,
    use: int | None = None,
    needed: Callable[[], Awaitable[bool]] | None = None,
    ask: Ask | None = None,
) -> Verdict:
    """A decision holds for one `use` of the tool within the call, by default the next, while `covered` is the same."""
    if scope is None or scope.attempt is None or not scope.path:
        raise ConfigError(
            f"`{subject.name}` needs approval, which only a tool call of a run can ask for. Give it to run_agent."
        )
    path = f"{scope.path}/$approval-{digest([subject.name, covered, use or scope.uses[subject.name] + 1])}"
    if path not in scope.verdicts:
        entry = scope.attempt.recorder.history.step(path).result
        if entry is None and needed and not await needed():
            scope.verdicts[path] = _EXEMPT
        else:
            scope.verdicts[path] = await _decide(scope.attempt, scope.path, path, entry, subject, ask)
    return scope.verdicts[path]


async def _decide(
    attempt: Attempt, call_path: str, path: str, entry: Entry | None, subject: Subject, ask: Ask | None
) -> Verdict:
    if entry is None:
        seconds = attempt.options._approval_seconds
        expires = None if seconds is None else time.time() + seconds
        data = {"id": questions.new_id(), "tool": subject.name, "expires": expires}
        entry = await attempt.recorder.write(Entry(kind="request", path=path, data=data, value=subject.args))
    replayed, named = entry.kind == "decision", {"id": entry.data["id"], "tool": subject.name}
    attempt.emit("approval_request", call_path, replayed=replayed, args=subject.args, **named)
    if not replayed:
        where = {"run": attempt.run_id, "agent": attempt.name, "path": call_path, "time": entry.time}
        question = {"kind": questions.APPROVAL, **entry.data, "args": entry.value, **where}
        try:
            verdict = await approvers.obtain(attempt, question, subject, ask)
        except Exception as error:  # No tool error: the model would take it for a denial, and go on.
            mark_fault(error)
            attempt.stop(error)
            raise
        entry = await attempt.recorder.write(
            Entry(kind="decision", path=path, data=named, value=dataclasses.asdict(verdict))
        )
    verdict = Verdict(**entry.value)
    facts = {"approved": verdict.approved, "reason": verdict.reason, "by": verdict.by, "at": verdict.at}
    attempt.emit("approval_decision", call_path, replayed=replayed, **named, **facts)
    return verdict
