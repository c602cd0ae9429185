"""Getting a decision from whoever makes it. Nothing but a clear yes approves."""

import copy
import dataclasses
import inspect
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from .._codec import Json, dumps
from .._errors import ConfigError
from .._flyte import conditions
from .._flyte.context import current_task
from .._flyte.sync import call_any
from .._journal import questions
from .._journal.choice import store_flag
from .._journal.protocol import Store
from .._records.entries import ApprovalRequested
from .._records.waits import Wait
from .._text import logger, printable
from . import terminal, waiting
from .attempt import Attempt
from .options import ApprovalCallback, Decision
from .verdict import Ask, Verdict

if TYPE_CHECKING:
    from flyte.ai.agents import AgentTool

_Source: TypeAlias = Coroutine[Any, Any, Verdict | None]


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What an approver is shown."""

    name: str
    args: Json
    description: str = ""
    parameters: dict[str, Json] = field(default_factory=dict)
    target: object = None

    def as_agent_tool(self) -> "AgentTool":
        from flyte.ai.agents import AgentTool

        async def execute(_: object) -> NoReturn:
            raise ConfigError(f"An approval callback decides on `{self.name}`; it does not run it. Return True.")

        if isinstance(self.target, AgentTool):
            return self.target
        return AgentTool(self.name, self.description, self.parameters, execute, True, target=self.target)


async def ask_program(
    attempt: Attempt, request: ApprovalRequested, subject: Subject, ask: Ask | None
) -> Verdict | None:
    """Ask the SDK's own approver, and then the run's callback. Return `None` if it is left to people."""

    async def decide() -> Verdict | None:
        if ask and (verdict := await ask()):
            return verdict
        callback = attempt.options.approval_callback
        return await _from_callback(callback, subject, waiting.wait_for(attempt, request)) if callback else None

    if attempt.journal is None:  # Nothing of this run is stored, so nobody else can know of the request.
        return await _first(attempt, request, decide())
    store = attempt.stores.shared
    if given := await questions.answer_to(store.records, request.id):
        return Verdict(**given)
    verdict = await _first(attempt, request, decide(), meanwhile=_from_store(store, request.id))
    return verdict and await _submit(store, request, verdict)


async def ask_people(attempt: Attempt, request: ApprovalRequested) -> Verdict:
    store = attempt.stores.shared
    if given := await questions.answer_to(store.records, request.id):
        return Verdict(**given)
    call, flag = printable(f"{request.tool}({dumps(request.args)})"), store_flag(store)
    logger.warning(
        "Run %r is waiting for approval of %s\n  flyte agents approve %s%s\n  flyte agents deny %s%s [--reason TEXT]",
        *(attempt.outermost_id if attempt.is_in_job else attempt.run_id, call, request.id, flag, request.id, flag),
    )
    task = current_task()
    nearby: _Source | None = None
    # A wait that may be suspended outlives its terminal or its Flyte run, and an answer given there would be lost.
    if not attempt.is_in_job and attempt.options.on_wait == "block":
        nearby = _from_condition(request, call, flag) if task and task.on_cluster else _from_terminal(call)
    async with waiting.suspendable(attempt, request):
        verdict = await _first(attempt, request, _from_store(store, request.id), meanwhile=nearby)
        assert verdict is not None
        return await _submit(store, request, verdict)


async def _submit(store: Store, request: ApprovalRequested, verdict: Verdict) -> Verdict:
    """Every answer goes through the store, wherever it was given, so that only the first one counts."""
    return Verdict(**await questions.answer(store.records, request.id, dataclasses.asdict(verdict)))


async def _from_callback(callback: ApprovalCallback, subject: Subject, wait: Wait) -> Verdict:
    more = {"request": copy.deepcopy(wait)} if _takes_request(callback) else {}
    answer = await call_any(callback, subject.as_agent_tool(), copy.deepcopy(subject.args), **more)
    decision = answer if isinstance(answer, Decision) else Decision(answer)
    if not isinstance(decision.approved, bool):
        logger.warning("The approval callback gave %r, which is not a bool or a Decision. The call is denied.", answer)
        decision = Decision(False, "The approver gave no clear answer.")
    reason = None if decision.reason is None else str(decision.reason)
    return Verdict(approved=decision.approved, reason=reason, by=str(decision.by or "approval_callback"))


def _takes_request(callback: ApprovalCallback) -> bool:
    try:
        parameter = inspect.signature(callback).parameters.get("request")
    except ValueError:  # Some built-in functions have no signature.
        return False
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY


async def _from_store(store: Store, request_id: str) -> Verdict:
    return Verdict(**await questions.wait_for_answer(store, request_id))


async def _from_condition(request: ApprovalRequested, call: str, flag: str) -> Verdict | None:
    name = f"approve-{request.tool}-{request.id}"
    try:
        approved = await conditions.confirm(name, _condition_prompt(call, flag), request.expires)
    except conditions.ConditionLostError as error:
        logger.warning(
            "The call to `%s` cannot be approved in the Flyte UI (%s). It is still waiting.\n"
            "  flyte agents approve %s%s\n  flyte agents deny %s%s [--reason TEXT]",
            *(request.tool, str(error).rstrip("."), request.id, flag, request.id, flag),
        )
        return None
    return _too_late() if approved is None else Verdict(approved=approved, by=f"the Flyte condition {name}")


def _condition_prompt(call: str, flag: str) -> str:
    if len(whole := f"Approve {call}?") <= conditions.PROMPT_LIMIT:
        return whole
    note = f"...?\n\nThis is cut short. To read all {len(call):,} characters of the call: flyte agents approvals{flag}"
    return whole[: conditions.PROMPT_LIMIT - len(note)] + note


def _too_late() -> Verdict:
    return Verdict(approved=False, by="approval_timeout", reason="Nobody approved it in time.")


async def _from_terminal(call: str) -> Verdict | None:
    approved = await terminal.confirm(f"Approve {call}?")
    return None if approved is None else Verdict(approved=approved, by=questions.operator())


async def _first(
    attempt: Attempt, request: ApprovalRequested, source: _Source, *, meanwhile: _Source | None = None
) -> Verdict | None:
    try:
        return await waiting.first(attempt, request.expires, source, meanwhile=meanwhile)
    except waiting.ExpiredError:
        return _too_late()
