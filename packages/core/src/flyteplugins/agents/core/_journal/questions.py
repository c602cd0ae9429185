"""What runs ask of people, and the answers. The first answer to a question stands."""

import getpass
import os
import socket
import time
import uuid
from datetime import UTC, datetime

from .._codec import Json
from .._errors import ConfigError
from .protocol import Records

APPROVAL, OUTCOME = "approval", "outcome"
_QUESTIONS, _ANSWERS = "questions", "answers"
_COMMANDS = {APPROVAL: "`approve` or `deny`", OUTCOME: "`resolve`"}


def new_id() -> str:
    """Random, so that an answer never outlives its run and settles another with the same name."""
    return uuid.uuid4().hex[:12]


def operator() -> str:
    """Who is at this terminal."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


async def post(records: Records, question: dict[str, Json]) -> Json:
    """Put a question, unless it has been put. Gives its answer, if it has one."""
    await records.create(_QUESTIONS, question["id"], question)
    return await answer_to(records, question["id"])


async def answer_to(records: Records, question_id: str) -> Json:
    return (await records.read(_ANSWERS, [question_id])).get(question_id)


async def answer(records: Records, question_id: str, given: dict[str, Json]) -> Json:
    """Give an answer, and return the one that stands."""
    return await records.create(_ANSWERS, question_id, given)


async def withdraw(records: Records, question_ids: list[str]) -> None:
    await records.delete(_QUESTIONS, question_ids)
    await records.delete(_ANSWERS, question_ids)


async def withdraw_of(records: Records, run_ids: set[str]) -> None:
    found = await records.read(_QUESTIONS, await records.names(_QUESTIONS))
    await withdraw(records, [name for name, question in found.items() if question["run"] in run_ids])


async def unanswered(records: Records, kind: str) -> list[Json]:
    """The questions of a kind that can still be answered, oldest first."""
    names = set(await records.names(_QUESTIONS)) - set(await records.names(_ANSWERS))
    found = (await records.read(_QUESTIONS, names)).values()
    return sorted((q for q in found if q["kind"] == kind and not _expired(q)), key=lambda q: (q["time"], q["id"]))


async def settle(records: Records, kind: str, prefix: str, given: dict[str, Json]) -> Json:
    """Answer, as this terminal's user, the one open question whose id starts with `prefix`. Gives the question."""
    wanted = prefix.strip().lower()
    matches = [name for name in await records.names(_QUESTIONS) if wanted and name.startswith(wanted)]
    if not matches:
        raise ConfigError(f"No request has the id {prefix!r}. Use the id that the run printed.")
    if len(matches) > 1:
        raise ConfigError(f"The id {prefix!r} is ambiguous: it starts {', '.join(matches)}. Give more of it.")
    (question,) = (await records.read(_QUESTIONS, matches)).values()
    if question["kind"] != kind:
        raise ConfigError(f"Request {question['id']} is answered with {_COMMANDS[question['kind']]}.")
    given = {**given, "by": operator(), "at": time.time()}
    standing = await answer_to(records, question["id"])
    if standing is None and _expired(question):
        raise ConfigError(f"Request {question['id']} expired at {moment(question['expires'])}, so it is denied.")
    if standing or (standing := await answer(records, question["id"], given))["at"] != given["at"]:
        verb = {True: "approved", False: "denied", None: "resolved"}[standing.get("approved")]
        raise ConfigError(
            f"Request {question['id']} was already {verb} by {standing['by']} at {moment(standing['at'])}. "
            "Nothing has changed."
        )
    return question


def _expired(question: Json) -> bool:
    return question.get("expires") is not None and time.time() >= question["expires"]
