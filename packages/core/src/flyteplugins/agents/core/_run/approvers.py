"""Getting a decision from whoever makes it. Nothing but a clear yes approves."""

import asyncio
import copy
import dataclasses
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from .._codec import Json, dumps
from .._errors import ConfigError
from .._flyte import conditions
from .._flyte.context import current_task
from .._flyte.sync import call_any
from .._journal import questions
from .._journal.choice import current_store
from .._journal.protocol import Store
from .._text import logger, printable, shorten
from . import terminal
from .attempt import Attempt
from .options import ApprovalCallback, Decision
from .outcome import Outcome

if TYPE_CHECKING:
    from flyte.ai.agents import AgentTool

_POLL_SECONDS = 0.1
_REMOTE_POLL_SECONDS = 2
_PROMPT_LIMIT = 100_000


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A decision, with who made it and when. `extra` is the adapter's own, for what else its SDK's approver said."""

    approved: bool
    by: str
    reason: str | None = None
    at: float = field(default_factory=time.time)
    extra: Json = None

    def refusal(self, tool: str) -> Outcome | None:
        """What the model is told, if the call is denied."""
        if self.approved:
            return None
        reason = f" Reason: {self.reason}" if self.reason else ""
        return Outcome(value=f"This call to `{tool}` was denied, and did not run.{reason}", failed=True)


Ask: TypeAlias = Callable[[], Awaitable[Verdict | None]]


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


async def obtain(attempt: Attempt, question: Json, subject: Subject, ask: Ask | None) -> Verdict:
    async def own() -> Verdict | None:
        return await ask() if ask else None

    if ask and not _expired(question) and (verdict := await _first(attempt, question, own())):
        return verdict
    if callback := attempt.options.approval_callback:
        verdict = await _first(attempt, question, _from_callback(callback, subject))
        assert verdict is not None
        return verdict
    return await _from_people(attempt, question)


async def _from_callback(callback: ApprovalCallback, subject: Subject) -> Verdict:
    answer = await call_any(callback, subject.as_agent_tool(), copy.deepcopy(subject.args))
    decision = answer if isinstance(answer, Decision) else Decision(answer)
    if not isinstance(decision.approved, bool):
        logger.warning("The approval callback gave %r, which is no bool or Decision. The call is denied.", answer)
        decision = Decision(False, "The approver gave no clear answer.")
    reason = None if decision.reason is None else str(decision.reason)
    return Verdict(approved=decision.approved, reason=reason, by="approval_callback")


async def _from_people(attempt: Attempt, question: Json) -> Verdict:
    """Every answer, wherever it is given, goes through the store, so that only the first counts."""
    store, question_id = current_store(), question["id"]
    if standing := await questions.post(store.records, question):
        return Verdict(**standing)
    call = printable(f"{question['tool']}({dumps(question['args'])})")
    logger.warning(
        "Run %r is waiting for approval of %s\n  flyte agents approve %s%s\n  flyte agents deny %s%s [--reason TEXT]",
        *(attempt.run_id, call, question_id, store.option, question_id, store.option),
    )
    task = current_task()
    nearby = _from_condition(question, call) if task and task.on_cluster else _from_terminal(call)
    try:
        verdict = await _first(attempt, question, _from_store(store, question_id), nearby)
    except BaseException:
        if not attempt.recorder.identity.stored:  # No retry will come back for the answer.
            await questions.withdraw(store.records, [question_id])
        raise
    assert verdict is not None
    return Verdict(**await questions.answer(store.records, question_id, dataclasses.asdict(verdict)))


async def _from_store(store: Store, question_id: str) -> Verdict:
    while (standing := await questions.answer_to(store.records, question_id)) is None:  # noqa: ASYNC110
        await asyncio.sleep(_REMOTE_POLL_SECONDS if store.option else _POLL_SECONDS)
    return Verdict(**standing)


async def _from_condition(question: Json, call: str) -> Verdict:
    prompt = f"Approve {shorten(call, _PROMPT_LIMIT)}?"
    if len(call) > _PROMPT_LIMIT:
        prompt += " This is cut short. `flyte agents approvals` shows the whole call."
    name = f"approve-{question['tool']}-{question['id']}"
    approved = await conditions.confirm(name, prompt, question["expires"])
    return _too_late() if approved is None else Verdict(approved=approved, by=f"the Flyte condition {name}")


def _expired(question: Json) -> bool:
    return question["expires"] is not None and bool(time.time() >= question["expires"])


def _too_late() -> Verdict:
    return Verdict(approved=False, by="approval_timeout", reason="Nobody approved it in time.")


async def _from_terminal(call: str) -> Verdict | None:
    approved = await terminal.confirm(f"Approve {call}?")
    return None if approved is None else Verdict(approved=approved, by=questions.operator())


async def _first(attempt: Attempt, question: Json, *sources: Coroutine[Any, Any, Verdict | None]) -> Verdict | None:
    """The first verdict from any source, or a denial when the time is up. Raises if the attempt stops meanwhile."""
    tasks = [asyncio.ensure_future(source) for source in sources]
    waiting = set(tasks)
    try:
        while waiting:
            if _expired(question):
                return _too_late()
            done, waiting = await asyncio.wait(waiting, timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if verdict := next(filter(None, (task.result() for task in done)), None):
                return verdict
            attempt.check_all()
        return None
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
