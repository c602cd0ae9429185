"""Waits that survive a restart: for a person's answer, and for a time."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar, overload

import pydantic

from .._codec import Json, digest, dumps
from .._errors import ConfigError, drift_error
from .._journal import questions
from .._journal.choice import store_flag
from .._records.entries import Asked, Value
from .._records.paths import ROOT, VALUE
from .._records.state import DURABLE_STEP
from .._text import logger, printable
from . import posting, waiting
from .attempt import Attempt
from .finishing import current_trail
from .identity import Caller
from .notices import warn_unstored
from .order import Place
from .scope import current_call, step_around
from .single import SingleStep, single_step
from .step import Step, run_step
from .trail import Spot

T = TypeVar("T")

_ASKED = ROOT.note("asked")
_LONGEST_SECONDS = 100 * 366 * 86_400


@overload
async def ask_user(prompt: str, *, timeout: float | timedelta | None = None) -> str: ...
@overload
async def ask_user(prompt: str, *, answer_type: type[T], timeout: float | timedelta | None = None) -> T: ...
@overload
async def ask_user(prompt: str, *, answer_type: Any, timeout: float | timedelta | None = None) -> Any: ...
async def ask_user(prompt: str, *, answer_type: Any = str, timeout: float | timedelta | None = None) -> Any:
    """Ask a person once, and return the same answer in every attempt. Use it in a tool, a job or a task.

    The person answers with `Runs.answer` or `flyte agents answer`. A job is suspended while it waits, and the code
    before this call runs again when it wakes, so put whatever must not repeat in a `durable_step`.

    Args:
        prompt: The question. Another prompt is another question, so keep it the same in every attempt.
        answer_type: Any type that pydantic can validate from JSON.
        timeout: Seconds or a `timedelta`, counted from when the question was first asked.

    Raises:
        TimeoutError: Nobody answered in time. Later attempts raise it too.

    Example:
        ```py
        days = await ask_user("How many days may the customer keep it?", answer_type=int)
        ```
    """
    if not (isinstance(prompt, str) and prompt.strip()):
        raise ConfigError(f"ask_user takes the question as text, not {prompt!r}.")
    seconds = None if timeout is None else _as_seconds("timeout=", timeout)
    try:
        adapter = pydantic.TypeAdapter[Any](answer_type)
        schema = adapter.json_schema()
    except pydantic.PydanticUserError as error:
        raise ConfigError(f"answer_type= takes a type that JSON can hold, not {answer_type!r}: {error}") from error

    async def execute(_: int) -> Value:
        attempt = step.attempt
        async with _attempting(step):
            question = await _open(attempt, seconds, prompt, schema)
            while (answer := await _answer_to(attempt, question, step.place)) and (
                problem := _problem(adapter, answer)
            ):
                # The store checks only the schema, and not the type's own validators.
                again = f"{prompt}\n(The last answer was refused: {problem})"
                question = replace(question, id=questions.new_id(), prompt=again, schema=schema, time=time.time())
                question = await attempt.write(question)
            step.place.ends_at(answer.get("at"))
            await step.place.let_earlier_waits_lead()
            attempt.emit("answer", id=question.id, **answer)
            return await step.finish(answer)

    async with single_step(_caller("ask_user", ["ask", prompt])) as step:
        entry, _ = await run_step(step.attempt, Step(path=VALUE, action="ask_user", execute=execute))
    if "value" not in entry.value:
        raise TimeoutError(printable(f"Nobody answered in time: {prompt}"))
    if problem := _problem(adapter, entry.value):
        raise drift_error(
            printable(f"The recorded answer to {prompt!r} does not fit today's answer_type= ({problem})."),
            "Change the prompt too, and the question is asked anew.",
        )
    return adapter.validate_json(dumps(entry.value["value"]))


async def durable_sleep(seconds: float | timedelta) -> None:
    """Sleep until a deadline that is recorded once, so that a restart sleeps only the rest.

    Use it in a tool, a job or a task. A job is suspended while it sleeps, and the code before this call runs again when
    it wakes, so put whatever must not repeat in a `durable_step`.

    Args:
        seconds: A number of seconds, or a `timedelta`.
    """
    length = _as_seconds("durable_sleep", seconds)

    async def execute(_: int) -> Value:
        attempt = step.attempt
        async with _attempting(step):
            sleep = await _open(attempt, length)
            step.place.ends_at(sleep.expires)
            async with waiting.suspendable(attempt, sleep):
                with contextlib.suppress(waiting.ExpiredError):
                    await waiting.first(attempt, sleep.expires, asyncio.Event().wait())
            await step.place.let_earlier_waits_lead()
            return await step.finish(None)

    # The length is only a hint, since a program may compute it from the clock or at random.
    async with single_step(_caller("durable_sleep", ["sleep"], digest(length))) as step:
        await run_step(step.attempt, Step(path=VALUE, action="durable_sleep", execute=execute))


def _caller(name: str, key: list[str], length: str = "") -> Caller:
    """Branches that run side by side may wait alike, so each wait is also known by the run that it follows."""
    trail, input_digest = current_trail(), digest([*key, *step_around()], 20)
    return Caller(name=name, input_digests=[input_digest], hint=Spot(trail.run_id, length).hint, trail=trail)


def _as_seconds(name: str, given: object) -> float:
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds <= _LONGEST_SECONDS:
        raise ConfigError(f"{name} takes seconds or a timedelta, from 0 to 100 years, not {given!r}.")
    return seconds


@contextlib.asynccontextmanager
async def _attempting(step: SingleStep) -> AsyncIterator[None]:
    attempt, call = step.attempt, current_call.get()
    if attempt.journal is None and call is None:
        warn_unstored()
    async with step.attempting():
        if call:
            attempt.listeners = call.listeners
            attempt.emit("agent_start", sdk=DURABLE_STEP, input=None, parent=[call.address.run_id, call.address.path])
        try:
            yield
        except asyncio.CancelledError:
            # The job's own code has given up on this wait, as when it races a question against a sleep.
            attempt.withdraws = bool(attempt.outer and attempt.outer.state.job and not attempt.outer.fault)
            raise
        finally:
            attempt.emit("agent_end", usage=attempt.usage)


async def _open(attempt: Attempt, seconds: float | None, prompt: str | None = None, schema: Json = None) -> Asked:
    """Have the log list the wait as open, with the id and the deadline that it had the first time."""
    asked = attempt.state.step(_ASKED).result
    if not isinstance(asked, Asked):
        expires = None if seconds is None else math.ceil((time.time() + seconds) * 1000) / 1000
        asked = Asked(
            path=_ASKED, id=questions.new_id(), expires=expires, prompt=prompt, schema=schema, store=attempt.shared_url
        )
    return asked if asked.id in attempt.state.questions else await attempt.write(asked)


async def _answer_to(attempt: Attempt, question: Asked, place: Place) -> dict[str, Json]:
    """The answer, with who gave it and when. It has no `value` if the time ran out."""
    store = attempt.stores.shared
    if answer := await questions.answer_to(store.records, question.id):
        return dict(answer)
    place.ends_at(question.expires)
    await posting.publish(attempt, question)
    attempt.emit("question", id=question.id, prompt=question.prompt, schema=question.schema)
    logger.warning(
        "Run %r is waiting for an answer to: %s\n  flyte agents answer %s ANSWER%s",
        *(attempt.outermost_id, printable(question.prompt or ""), question.id, store_flag(store)),
    )
    async with waiting.suspendable(attempt, question):
        try:
            answer = await waiting.first(attempt, question.expires, questions.wait_for_answer(store, question.id))
        except waiting.ExpiredError:  # Through the store, so that an answer at the last moment either counts or fails.
            answer = await questions.answer(store.records, question.id, {"by": "timeout", "at": time.time()})
    assert answer is not None
    return dict(answer)


def _problem(adapter: pydantic.TypeAdapter[Any], answer: dict[str, Json]) -> str | None:
    try:
        if "value" in answer:
            adapter.validate_json(dumps(answer["value"]))
    except pydantic.ValidationError as error:
        return "; ".join(detail["msg"] for detail in error.errors())
    return None
