"""The approval gate: one recorded decision for each call that needs one, which no later deploy changes."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from .._codec import Json, digest, jsonable
from .._errors import ConfigError
from .._folder.hold import pausing
from .._journal import questions
from .._records.entries import ApprovalDecided, ApprovalRequested
from .._records.paths import StepPath
from .._records.state import Approval
from . import approvers, posting
from .approvers import Subject
from .attempt import Attempt
from .branch import Branch, scope_of
from .failure import blame_provider
from .scope import CallScope, current_call, holding
from .steps import Call
from .verdict import Ask, Verdict

_NOT_NEEDED = Verdict(approved=True, by="nobody")


async def approve(
    call: Call,
    *,
    ask: Ask | None = None,
    branch: Branch | None = None,
    flagged: bool = True,
    defaults: Mapping[str, object] | None = None,
) -> Verdict:
    """Get the decision on a call of one of the SDK's own tools: the recorded one, or a new one once it is durable.

    Args:
        call: The tool's name and its exact arguments.
        ask: The SDK's own approver. If there is none, or it returns `None`, the run's approver is asked.
        branch: The branch that asked for the call, if this is not awaited within the call's `execute`.
        flagged: Whether the SDK wants the call approved. Call this even if it does not, because an earlier attempt may
            have asked: its denial stands, and its open request is waited for.
        defaults: The tool's default arguments. The approver is shown those that the call leaves out.
    """
    scope = scope_of(branch, call) if branch else current_call.get()
    if not flagged and not was_asked(scope):
        return _NOT_NEEDED
    shown = jsonable(dict(defaults)) | call.args if defaults and isinstance(call.args, dict) else call.args
    use = ToolUse.of(scope, call.name, [call.args])
    return await decide(use, Subject(name=call.name, args=shown), needed=flagged, ask=ask)


def was_asked(scope: CallScope | None) -> bool:
    """Whether any attempt has asked for approval within this call."""
    if scope is None or scope.attempt is None:
        return False
    return scope.address.path in scope.attempt.state.approvals or bool(_before_redo(scope.attempt, scope.address.path))


def _before_redo(attempt: Attempt, call: StepPath) -> list[Approval]:
    """What was asked in the earlier generations of the turn, or of the pipeline's step, that this call is in."""
    if call == call.without_generations():
        return []
    turn = _turn_of(call)
    return [
        approval
        for path, approvals in attempt.state.approvals.items()
        if (other := _turn_of(path)) != turn and other.without_generations() == turn.without_generations()
        for approval in approvals.values()
    ]


def _turn_of(path: StepPath) -> StepPath:
    while path.parent and path.without_generations().turn_number is None:
        path = path.parent
    return path


@dataclass(frozen=True)
class ToolUse:
    """One invocation of a tool within a call. Its request and decision are recorded at `path`."""

    scope: CallScope
    attempt: Attempt
    tool: str
    number: int
    path: StepPath

    @classmethod
    def of(cls, scope: CallScope | None, tool: str, covered: Sequence[object], number: int | None = None) -> "ToolUse":
        """Find a use, by default the tool's next.

        `covered` is what a decision holds for, followed by the ways in which earlier formats spelled that.
        """
        if scope is None or scope.attempt is None or not scope.address.path:
            raise ConfigError(
                f"`{tool}` needs approval, which only a tool call of a run can ask for. Give it to run_agent."
            )
        number = number or scope.totals.uses[tool] + 1
        paths = [scope.address.path.note(f"approval-{digest([tool, spelling, number])}") for spelling in covered]
        path = next((path for path in paths if scope.attempt.state.step(path).result), paths[0])
        return cls(scope, scope.attempt, tool, number, path)

    @property
    def approval(self) -> Approval | None:
        return self._in_call.get(self.path)

    @property
    def others(self) -> list[Approval]:
        """What was asked about this use when it had other arguments or `params`."""
        others = (approval for path, approval in self._in_call.items() if path != self.path)
        return [other for other in others if (other.request.tool, other.request.use) == (self.tool, self.number)]

    @property
    def _in_call(self) -> Mapping[StepPath, Approval]:
        return self.attempt.state.approvals.get(self.scope.address.path, {})


async def decide(
    use: ToolUse, subject: Subject, *, needed: bool | Callable[[], Awaitable[bool]], ask: Ask | None = None
) -> Verdict:
    """Get the decision on one use of a tool.

    Args:
        use: Which one.
        subject: What the approver is shown.
        needed: Whether today's code wants approval, or a function that says so. It cannot undo an earlier request.
        ask: The SDK's own approver.
    """
    attempt, own = use.attempt, use.approval
    earlier = [one for one in filter(None, [own, *use.others]) if needed or await _binds(attempt, one)]
    denied = [one for one in earlier if one.decision and not one.decision.approved]
    if standing := next((one for one in denied if one is own or _covers(one.request.args, subject.args)), None):
        return _replay(use, standing)
    if not (own and own.decision) and (denial := await _denial_before_redo(use, subject)):
        request = own.request if own else await attempt.write(_new_request(use, subject, replaces=[]))
        return await _record(use, request, denial)
    if own in earlier and own and _is_as_shown(attempt, own.request.args, subject.args):
        return _replay(use, own) if own.decision else await _ask(use, own.request, subject, ask)

    unanswered = [one.request for one in earlier if one.request.id in attempt.state.questions]
    for request in unanswered:
        given = await questions.answer_to(attempt.stores.shared.records, request.id)
        if given and not given["approved"] and (request.path == use.path or _covers(request.args, subject.args)):
            return await _record(use, request, Verdict(**given))
    if own in earlier or denied or unanswered or await _is_needed(use, needed):
        return await _ask(use, _new_request(use, subject, replaces=unanswered), subject, ask)
    return _NOT_NEEDED


async def _denial_before_redo(use: ToolUse, subject: Subject) -> Verdict | None:
    """The denial of the same call, if the model has asked for it again because its turn was redone."""
    for approval in _before_redo(use.attempt, use.scope.address.path):
        request = approval.request
        if request.tool == use.tool and _is_as_shown(use.attempt, request.args, subject.args):
            given = await questions.answer_to(use.attempt.stores.shared.records, request.id)
            verdict = _verdict(approval.decision) if approval.decision else given and Verdict(**given)
            if verdict and not verdict.approved:
                return verdict
    return None


async def _binds(attempt: Attempt, approval: Approval) -> bool:
    """Whether an earlier request counts where nothing flags the call. The SDK's own approver is asked by the SDK."""
    request = approval.request
    if approval.decision or not (request.by_callback and request.by_sdk) or attempt.options.approval_callback:
        return True
    return await questions.answer_to(attempt.stores.shared.records, request.id) is not None


async def _is_needed(use: ToolUse, needed: bool | Callable[[], Awaitable[bool]]) -> bool:
    if isinstance(needed, bool):
        return needed
    if use.path not in use.scope.totals.exempt and await needed():
        return True
    use.scope.totals.exempt.add(use.path)
    return False


def _is_as_shown(attempt: Attempt, shown: Json, now: Json) -> bool:
    """Whether every argument that the approver saw is still the same. A new optional parameter changes nothing."""
    if not (isinstance(shown, dict) and isinstance(now, dict)):
        return bool(shown == now)
    if attempt.state.first_attempt and attempt.state.first_attempt.format == 1:  # It showed a set in any order.
        shown, now = _unordered(shown), _unordered(now)
    return all(now.get(name, value) == value for name, value in shown.items())


def _unordered(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _unordered(part) for key, part in value.items()}
    return sorted(map(_unordered, value), key=digest) if isinstance(value, list) else value


def _covers(shown: Json, now: Json) -> bool:
    """Whether a denial holds for these arguments. In doubt it does, so keys and the order of lists may differ."""
    if isinstance(shown, dict) and isinstance(now, dict):
        return all(key not in now or _covers(value, now[key]) for key, value in shown.items())
    return bool(_unordered(shown) == _unordered(now))


def _replay(use: ToolUse, approval: Approval) -> Verdict:
    assert approval.decision is not None
    if approval.request.id not in use.attempt.decisions_reported:
        use.attempt.report(approval.request, replayed=True)
        use.attempt.report(approval.decision, replayed=True)
        use.attempt.decisions_reported.add(approval.request.id)
    return _verdict(approval.decision)


def _new_request(use: ToolUse, subject: Subject, replaces: list[ApprovalRequested]) -> ApprovalRequested:
    seconds = use.attempt.options._approval_seconds
    return ApprovalRequested(
        path=use.path,
        id=questions.new_id(),
        tool=use.tool,
        use=use.number,
        args=subject.args,
        expires=None if seconds is None else round(time.time() + seconds, 3),
        store=use.attempt.shared_url,
        replaces=[request.id for request in replaces] or None,
    )


async def _ask(use: ToolUse, request: ApprovalRequested, subject: Subject, ask: Ask | None) -> Verdict:
    attempt, verdict = use.attempt, None
    by_callback = bool(ask or attempt.options.approval_callback)
    try:
        request = await _open(attempt, replace(request, by_callback=by_callback, by_sdk=ask is not None))
        attempt.report(request)  # Only now, so that whoever hears of the request can answer it.
        if by_callback:
            async with pausing(attempt.holds.get(use.scope.address.path), is_wait=True):
                with holding(current_call, _approvers_scope(use)):
                    verdict = await approvers.ask_program(attempt, request, subject, ask)
            if not verdict:
                request = await _open(attempt, replace(request, by_callback=False))
        verdict = verdict or await approvers.ask_people(attempt, request)
    except Exception as error:  # Not a tool error: the model would take that for a denial, and go on.
        blame_provider(error)
        attempt.stop(error)
        raise
    return await _record(use, request, verdict)


def _approvers_scope(use: ToolUse) -> CallScope:
    """Number an approver's questions and runs by its request, since a retry skips the approvers that have decided."""
    own = CallScope.of(use.attempt, use.path)
    return replace(current_call.get() or use.scope, namespace=own.namespace, activity=own.activity)


async def _open(attempt: Attempt, request: ApprovalRequested) -> ApprovalRequested:
    """Have the log list this request as open, unless it does already."""
    if attempt.state.questions.get(request.id) != request:
        request = await attempt.write(request)
    await posting.withdraw_closed(attempt)
    if attempt.journal or not request.by_callback:
        await posting.publish(attempt, request)
    return request


async def _record(use: ToolUse, request: ApprovalRequested, verdict: Verdict) -> Verdict:
    decision = ApprovalDecided(path=request.path, id=request.id, tool=use.tool, **vars(verdict))
    decision = await use.attempt.write(decision)
    use.attempt.report(decision)
    use.attempt.decisions_reported.add(request.id)
    return _verdict(decision)


def _verdict(decision: ApprovalDecided) -> Verdict:
    return Verdict(
        approved=decision.approved, by=decision.by, reason=decision.reason, at=decision.at, extra=decision.extra
    )
