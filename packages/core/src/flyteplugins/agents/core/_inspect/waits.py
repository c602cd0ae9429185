"""Finds what runs are waiting for, and stores the answers."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from .._codec import Json
from .._errors import AlreadyDecidedError, ConfigError, NotFoundError, UnreadableRunError
from .._journal import questions, queue
from .._journal.choice import store_or
from .._journal.protocol import FoundRun, Index, Store
from .._records.entries import UnsafeStarted
from .._records.waits import Wait, as_wait, oldest_first, to_datetime
from .._text import format_time
from .tree import get_if_readable, is_running, locate, open_questions, warn_unreadable

_TAKEOVER_SECONDS = 5
_ANSWERED_WITH = {
    questions.APPROVAL: "`approve` or `deny`",
    questions.OUTCOME: "`resolve`",
    questions.QUESTION: "`answer`",
}


async def open_waits(store: Store) -> list[Wait]:
    """Return every open wait in a store, oldest first. The waits of a damaged run are left out, with a warning."""
    posted = await questions.unanswered(store.records)
    run_ids = [run_id async for batch in store.query(Index.ASKING) for run_id in batch]
    waits: list[Wait] = []
    for run_id in dict.fromkeys([*run_ids, *(question["run"] for question in posted)]):
        try:
            if found := await store.get(run_id, summary=True):
                outermost, abandoned = await locate(store, found.state)
                asking = [] if abandoned else await open_questions(store, found)
                waits += [as_wait(question, found.state, outermost) for question in asking]
            else:  # Its log is in another store, or is not stored.
                waits += [wait for q in posted if q["run"] == run_id and not _has_expired(wait := _posted_wait(q))]
        except UnreadableRunError as error:
            warn_unreadable(error)
    return oldest_first(waits)


async def complete_id(store: Store, prefix: str) -> str:
    """Return the id of the one request that starts with `prefix`, whether or not it is still open."""
    if not isinstance(prefix, str):
        raise _not_found(prefix)
    wanted = prefix.strip().lower()
    known = await questions.known_ids(store.records)
    if wanted not in known:
        known |= {name async for run in _runs_with_questions(store) for name in run.state.questions}
    matches = sorted(name for name in known if wanted and name.startswith(wanted))
    if not matches:
        raise _not_found(prefix)
    if len(matches) > 1:
        raise ConfigError(f"The id {prefix!r} is ambiguous: it starts {', '.join(matches)}. Give more of it.")
    return matches[0]


async def asked_by(store: Store, wait_id: str) -> str:
    if run_id := await questions.asker(store.records, wait_id):
        return run_id
    async for found in _runs_with_questions(store):  # It was never posted here.
        if wait_id in found.state.questions:
            return found.state.id
    raise _not_found(wait_id)


async def decision(store: Store, wait_id: str) -> dict[str, Any] | None:
    if not (questions.is_id(wait_id) and (answer := await questions.answer_to(store.records, wait_id))):
        return None
    outcome = "expired" if answer["by"] in ("timeout", "approval_timeout") else _verb(answer)
    return {"outcome": outcome, "by": answer["by"], "at": to_datetime(answer["at"]), "reason": answer.get("reason")}


async def settle(store: Store, wait_id: str, kind: str, answer: dict[str, Json], by: str | None) -> Wait:
    """Answer an open wait, and return it."""
    if not isinstance(by, str | None):
        raise ConfigError(f"by= takes the name of whoever decides, not {by!r}.")
    if not questions.is_id(wait_id):
        raise _not_found(wait_id)
    if posted := await questions.posted(store.records, wait_id):
        wait, answer_store = await _find_posted(store, posted), store
    else:
        wait, answer_store = await _find_in_logs(store, wait_id)
    if earlier := await questions.answer_to(answer_store.records, wait_id):
        raise _already_decided(wait_id, earlier)
    if wait is None:
        raise _not_found(wait_id)
    if wait.kind == "sleep":
        raise ConfigError(f"{wait_id} is a sleep, which ends by itself and takes no answer.")
    if wait.kind != kind:
        raise ConfigError(f"Request {wait_id} is answered with {_ANSWERED_WITH[wait.kind]}.")
    if wait.until and _has_expired(wait):
        consequence = ", so it is denied" if kind == questions.APPROVAL else ""
        raise AlreadyDecidedError(f"Request {wait_id} expired at {format_time(wait.until.timestamp())}{consequence}.")
    if kind == questions.QUESTION:
        from . import answers  # jsonschema is slow to import.

        answers.check(wait, answer["value"])
    if (outermost := await store.get(wait.run_id, summary=True)) and outermost.state.job:
        await queue.add(store.records, wait.run_id, outermost.state.job.name, wait=wait_id)
    answer = {**answer, "by": by or questions.operator(), "at": time.time()}
    if (first := await questions.answer(answer_store.records, wait_id, answer))["at"] != answer["at"]:
        raise _already_decided(wait_id, first)
    queue.announce()
    return wait


async def _find_posted(store: Store, posted: Json) -> Wait | None:
    """Return the wait for a posted question, unless its run has gone on without it. The wait may have expired."""
    if (found := await store.get(posted["run"], summary=True)) is None:
        return _posted_wait(posted)
    (outermost, abandoned), question = await locate(store, found.state), found.state.questions.get(posted["id"])
    if question is None or abandoned:
        return None
    wait = as_wait(question, found.state, outermost)
    return wait if not isinstance(question, UnsafeStarted) or wait.args else _posted_wait(posted, outermost)


async def _find_in_logs(store: Store, wait_id: str) -> tuple[Wait | None, Store]:
    """Return the wait for a question that is not posted here, and the store in which its run looks for the answer.

    On a cluster, a log may be kept with its Flyte run's data, while the answers are in the shared store.
    """
    async for found in _runs_with_questions(store):
        if question := found.state.questions.get(wait_id):
            answer_store = store_or(question.store, store)
            if isinstance(question, UnsafeStarted):
                found = await _after_takeover(store, found, question)
            outermost, abandoned = await locate(store, found.state)
            # An approval can always be decided. An unsafe call cannot be resolved while it may still finish.
            answerable = await open_questions(store, found) if isinstance(question, UnsafeStarted) else [question]
            waits = (as_wait(one, found.state, outermost) for one in answerable if one.id == wait_id)
            return None if abandoned else next(waits, None), answer_store
    return None, store


async def _after_takeover(store: Store, found: FoundRun, question: UnsafeStarted) -> FoundRun:
    """Read a run again while its call seems to be running, as it does between a retry's claim and first entry."""
    deadline = time.monotonic() + _TAKEOVER_SECONDS
    while question.id in found.state.questions and is_running(found, question) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
        found = await store.get(found.state.id, summary=True) or found
    return found


async def _runs_with_questions(store: Store) -> AsyncIterator[FoundRun]:
    async for batch in store.query(Index.ASKING):
        for run_id in batch:
            if found := await get_if_readable(store, run_id):
                yield found


def _posted_wait(question: Json, outermost: str | None = None) -> Wait:
    return Wait(
        id=question["id"],
        kind=question["kind"],
        run_id=outermost or question.get("outermost") or question["run"],
        tool=question["tool"],
        args=question["args"],
        prompt=question.get("prompt"),
        schema=question.get("schema"),
        since=to_datetime(question["time"]),
        until=None if question.get("expires") is None else to_datetime(question["expires"]),
        asked_by=question["run"],
        agent=question["agent"],
        path=question["path"],
    )


def _has_expired(wait: Wait) -> bool:
    return wait.until is not None and to_datetime(time.time()) >= wait.until


def _not_found(wait_id: object) -> NotFoundError:
    return NotFoundError(
        f"No request has the id {wait_id!r}, or its run no longer waits for it. To see what a run is waiting for: "
        "flyte agents show RUN_ID"
    )


def _verb(answer: Json) -> str:
    if "approved" in answer:
        return "approved" if answer["approved"] else "denied"
    return "answered" if "value" in answer else "resolved"


def _already_decided(wait_id: str, answer: Json) -> AlreadyDecidedError:
    verb = _verb(answer)
    return AlreadyDecidedError(
        f"Request {wait_id} was already {verb} by {answer['by']} at {format_time(answer['at'])}. Nothing has changed."
    )
