"""The approval gate: one recorded decision for each call that needs one."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from .._codec import digest
from .._errors import ConfigError
from .._journal import questions
from .._records.entries import ApprovalDecided, ApprovalRequested
from .._records.paths import StepPath
from . import approvers, asking
from .approvers import Subject
from .attempt import Attempt
from .branch import Branch, scope_of
from .failure import blame_provider
from .scope import CallScope, current_call
from .steps import Call
from .verdict import Ask, Verdict

_EXEMPT = Verdict(approved=True, by="nobody")


async def approve(call: Call, *, ask: Ask | None = None, branch: Branch | None = None) -> Verdict:
    """Get the decision on a call that the SDK has flagged: the recorded one, or a new one once it is durable.

    Args:
        call: The tool's name and its exact arguments.
        ask: The SDK's own approver. If there is none, or it returns `None`, the run's approver is asked.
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
    """Get the decision on one use of a tool within a call.

    Args:
        scope: The call.
        subject: What the approver is shown.
        covered: A decision holds only while this stays the same.
        use: Which invocation of the tool within the call this is. By default, the next.
        needed: Says whether this use needs approval. By default it does.
        ask: The SDK's own approver.
    """
    if scope is None or scope.attempt is None or not scope.address.path:
        raise ConfigError(
            f"`{subject.name}` needs approval, which only a tool call of a run can ask for. Give it to run_agent."
        )
    verdicts, use = scope.totals.verdicts, use or scope.totals.uses[subject.name] + 1
    path = scope.address.path.note(f"approval-{digest([subject.name, covered, use])}")
    if path not in verdicts:
        if scope.attempt.state.step(path).result is None and needed and not await needed():
            verdicts[path] = _EXEMPT
        else:
            verdicts[path] = await _decide(scope.attempt, path, subject, ask)
    return verdicts[path]


async def _decide(attempt: Attempt, path: StepPath, subject: Subject, ask: Ask | None) -> Verdict:
    recorded = attempt.state.step(path).result
    if isinstance(recorded, ApprovalDecided):
        request = ApprovalRequested(path=path, id=recorded.id, tool=subject.name, args=subject.args)
        attempt.report(request, replayed=True)
        attempt.report(decision := recorded, replayed=True)
    else:
        request = recorded if isinstance(recorded, ApprovalRequested) else _new_request(attempt, path, subject)
        try:
            verdict = await _obtain(attempt, request, subject, ask)
        except Exception as error:  # Not a tool error: the model would take that for a denial, and go on.
            blame_provider(error)
            attempt.stop(error)
            raise
        decision = await attempt.write(ApprovalDecided(path=path, id=request.id, tool=subject.name, **vars(verdict)))
        attempt.report(decision)
    return Verdict(
        approved=decision.approved, by=decision.by, reason=decision.reason, at=decision.at, extra=decision.extra
    )


def _new_request(attempt: Attempt, path: StepPath, subject: Subject) -> ApprovalRequested:
    seconds = attempt.options._approval_seconds
    return ApprovalRequested(
        path=path,
        id=questions.new_id(),
        tool=subject.name,
        args=subject.args,
        expires=None if seconds is None else round(time.time() + seconds, 3),
        store=attempt.shared_url,
    )


async def _obtain(attempt: Attempt, request: ApprovalRequested, subject: Subject, ask: Ask | None) -> Verdict:
    by_callback = bool(ask or attempt.options.approval_callback)
    request = await _open(attempt, replace(request, by_callback=by_callback))
    attempt.report(request)  # Only now, so that whoever hears of the request can answer it.
    if by_callback and (verdict := await approvers.ask_program(attempt, request, subject, ask)):
        return verdict
    if by_callback:
        request = await _open(attempt, replace(request, by_callback=False))
    return await approvers.ask_people(attempt, request)


async def _open(attempt: Attempt, request: ApprovalRequested) -> ApprovalRequested:
    """Have the log list this request as open, unless it does already."""
    if attempt.state.questions.get(request.id) != request:
        request = await attempt.write(request)
    await asking.withdraw_closed(attempt)
    if attempt.journal or not request.by_callback:
        await asking.publish(attempt, request)
    return request
