"""People's answers to what runs ask, which any process may add. The first answer to a question is the one that counts.

A question is open for as long as its run's log says so. A copy is posted here, so that it can be found by its id, and
by people whose store does not have that log: the run may be unstored, or lie with its Flyte run's data.
"""

import asyncio
import getpass
import os
import socket
import uuid
from collections.abc import Iterable

from .._codec import Json
from .._errors import JournalError, UnreadableRunError
from .._text import logger
from . import signals
from .protocol import Records, Store

APPROVAL, OUTCOME, QUESTION = "approval", "outcome", "question"
_QUESTIONS, _ANSWERS, _ASKERS = "questions", "answers", "askers"


def new_id() -> str:
    """Random, so that an answer never outlives its run and settles another with the same name."""
    return uuid.uuid4().hex[:12]


def is_id(text: object) -> bool:
    """Whether this could be a question's id, or the start of one. Nothing else may become part of a record's path."""
    return isinstance(text, str) and 0 < len(text) <= 64 and set(text) <= set("0123456789abcdef")


def operator() -> str:
    """The name of this process's user, for an answer that names nobody else."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"


async def post(records: Records, question: dict[str, Json]) -> None:
    await records.create(_QUESTIONS, question["id"], question)
    await records.create(_ASKERS, question["id"], {"run": question["run"]})


async def asker(records: Records, question_id: str) -> str | None:
    """The id of the run that has posted a question. It is kept for as long as the answer is."""
    found = await records.read(_ASKERS, [question_id]) if is_id(question_id) else {}
    return found[question_id]["run"] if found else None


async def posted(records: Records, question_id: str) -> Json:
    return (await records.read(_QUESTIONS, [question_id])).get(question_id)


async def unanswered(records: Records) -> list[Json]:
    """The posted questions that have no answer. A damaged one is left out, with a warning."""
    if names := set(await records.names(_QUESTIONS)):
        names -= set(await records.names(_ANSWERS))
    return await _readable(records, sorted(names)) if names else []


async def _readable(records: Records, names: list[str]) -> list[Json]:
    try:
        return list((await records.read(_QUESTIONS, names)).values())
    except UnreadableRunError as error:
        if len(names) > 1:
            return [question for name in names for question in await _readable(records, [name])]
        logger.warning("The copy of a request is left out. %s", error)
        return []


async def known_ids(records: Records) -> set[str]:
    """The ids of all questions that are posted or have an answer."""
    return {*await records.names(_QUESTIONS), *await records.names(_ANSWERS)}


async def answers_to(records: Records, question_ids: Iterable[str]) -> dict[str, Json]:
    wanted = list(filter(is_id, question_ids))
    return await records.read(_ANSWERS, wanted) if wanted else {}


async def answer_to(records: Records, question_id: str) -> Json:
    return (await answers_to(records, [question_id])).get(question_id)


async def answer(records: Records, question_id: str, given: dict[str, Json]) -> Json:
    """Give an answer, and return the one that counts."""
    first = await records.create(_ANSWERS, question_id, given)
    signals.ring(_ANSWERS)
    return first


async def wait_for_answer(store: Store, question_id: str) -> Json:
    found = asyncio.Queue[Json | JournalError]()
    with signals.expecting(store, _ANSWERS, question_id, found.put_nowait):
        if isinstance(given := await found.get(), JournalError):
            raise given
        return given


async def withdraw(records: Records, question_ids: Iterable[str], *, keep_answers: bool = False) -> None:
    wanted = list(filter(is_id, question_ids))
    await records.delete(_QUESTIONS, wanted)
    if not keep_answers:
        await records.delete(_ANSWERS, wanted)
        await records.delete(_ASKERS, wanted)
