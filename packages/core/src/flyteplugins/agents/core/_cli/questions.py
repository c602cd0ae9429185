"""The commands that answer a run's requests."""

import contextlib
import json
import math
from decimal import Decimal
from typing import Any, NoReturn

import rich_click as click

from flyteplugins.agents import core

from .common import (
    compact,
    counted,
    format_time,
    how_to_settle,
    json_option,
    label_option,
    on_store,
    print_json,
    say,
    wait_as_json,
)

_TEXT = {"type": "string"}


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@label_option
@json_option
@on_store
async def waits(store: str | None, run_id: str | None, labels: dict[str, str], as_json: bool) -> None:
    """List the approvals, questions, sleeps and unknown outcomes that runs are waiting for, oldest first."""
    runs = core.Runs(store)
    waiting = await runs.waits(run_id=None if run_id is None else await runs.find(run_id), labels=labels)
    if as_json:
        print_json([wait_as_json(wait) for wait in waiting])
        return
    for wait in waiting:
        _print_wait(wait, store)
    if not waiting:
        say("No run is waiting.")


@click.command(context_settings={"ignore_unknown_options": True})  # An answer may be a negative number.
@click.argument("request", metavar="ID")
@click.argument("text", metavar="ANSWER")
@on_store
async def answer(store: str | None, request: str, text: str) -> None:
    """Answer a question. ANSWER is JSON, or else plain text, yes or no, as the question needs."""
    runs = core.Runs(store)
    wait_id = await _find_request(store, request)
    schema = next((wait.schema for wait in await runs.waits() if wait.id == wait_id), None) or {}
    wait = await runs.answer(wait_id, value := _parse_answer(text, schema))
    say(f"Answered {wait.prompt!r} with {compact(value)} in run {wait.run_id}.")


@click.command()
@json_option
@on_store
async def approvals(store: str | None, as_json: bool) -> None:
    """List the calls that are waiting for a decision."""
    waiting = [wait for wait in await core.Runs(store).waits() if wait.kind == "approval"]
    if as_json:
        print_json([wait_as_json(wait) for wait in waiting])
        return
    for wait in waiting:  # Not a table, which would cut or fold the arguments.
        until = f", expires {format_time(wait.until)}" if wait.until else ""
        say(f"{wait.id}  run {wait.run_id}, asked {format_time(wait.since)}{until}")
        say(f"  {_format_call(wait)}")
    if not waiting:
        say("No call is waiting for approval.")


@click.command()
@click.argument("request", metavar="ID")
@on_store
async def approve(store: str | None, request: str) -> None:
    """Let a waiting call run. The start of its ID is enough."""
    wait = await core.Runs(store).approve(await _find_request(store, request))
    say(f"Approved {_format_call(wait)} in run {wait.run_id}.")


@click.command()
@click.argument("request", metavar="ID")
@click.option("--reason", metavar="TEXT", help="What to tell the model.")
@on_store
async def deny(store: str | None, request: str, reason: str | None) -> None:
    """Refuse a waiting call. The start of its ID is enough."""
    wait = await core.Runs(store).deny(await _find_request(store, request, decision="deny"), reason=reason)
    say(f"Denied {_format_call(wait)} in run {wait.run_id}.")


@click.command()
@click.argument("request", metavar="ID")
@click.option("--result", metavar="JSON", help="The call took effect: give the model this as its result.")
@click.option("--retry", is_flag=True, help="The call took no effect: run it again, with the same idempotency key.")
@on_store
async def resolve(store: str | None, request: str, result: str | None, retry: bool) -> None:
    """Settle an interrupted call that is not retry-safe. Its ID is in the run's OutcomeUnknownError."""
    if retry == (result is not None):
        raise core.ConfigError("Give either --result JSON or --retry.")
    answer: dict[str, Any] = {"retry": True} if result is None else {"result": _parse_result(result)}
    runs = core.Runs(store)
    wait = await runs.resolve(await _find_request(store, request), **answer)
    say(f"Resolved {_format_call(wait)} in run {wait.run_id}.")
    try:
        resume = (await runs.describe(wait.run_id))["resume"]
    except core.NotFoundError:  # Its log is in another store. A job's would be in this one.
        resume = "Start the run again."
    if resume:
        say(f"To resume: {resume}")


async def _find_request(store: str | None, text: str, *, decision: str = "approve") -> str:
    """Complete a request's id. Given a run's id, list that run's open requests and end the command with status 1."""
    runs, run_id = core.Runs(store), None
    with contextlib.suppress(core.NotFoundError, core.ConfigError):
        if await runs.find_wait(text) == text:
            return text
    with contextlib.suppress(core.NotFoundError, core.ConfigError):
        run_id = await runs.find(text)
    if run_id != text:  # The run "42" must not be taken for a request whose id happens to start with that.
        try:
            return await runs.find_wait(text)
        except core.NotFoundError:
            if run_id is None and not any(wait.run_id == text for wait in await runs.waits()):
                raise
    # A run whose log is in another store has only its requests here.
    waiting = [wait for wait in await runs.waits(run_id=run_id) if run_id or wait.run_id == text]
    mistake = f"{run_id or text!r} is the id of a run, and this command takes the id of a request."
    if not (requests := [wait for wait in waiting if wait.kind != "sleep"]):
        raise core.NotFoundError(f"{mistake} That run has no open request.")
    say(f"Error: {mistake} That run has {counted(len(requests), 'open request')}:", to_stderr=True)
    for wait in requests:
        _print_wait(wait, store, decision=decision, to_stderr=True)
    raise SystemExit(1)


def _print_wait(wait: "core.Wait", store: str | None, *, decision: str = "approve", to_stderr: bool = False) -> None:
    until = f", expires {format_time(wait.until)}" if wait.until and wait.kind != "sleep" else ""
    lines = [f"{wait.id}  {wait.kind} in run {wait.run_id}, since {format_time(wait.since)}{until}"]
    if wait.tool or wait.schema not in (None, _TEXT):
        lines.append(f"  {_format_call(wait)}" if wait.tool else f"  The answer must fit {compact(wait.schema)}")
    for line in (*lines, f"  {how_to_settle(wait, store, decision=decision)}"):
        say(line, to_stderr=to_stderr)


def _parse_answer(text: str, schema: dict[str, Any]) -> Any:
    """What a person means by `text`, given the types that the question takes."""
    definitions = {f"#/$defs/{name}": one for name, one in schema.get("$defs", {}).items()}
    choices = [definitions.get(one.get("$ref"), one) for one in schema.get("anyOf", [schema])]
    types = [one.get("type") for one in choices]
    try:
        value = _parse_json(text)
    except (ValueError, RecursionError):
        for name, kind in (("integer", int), ("number", float), ("boolean", click.BOOL)):
            if name in types and "string" not in types and text.strip():
                with contextlib.suppress(ValueError, click.BadParameter):
                    return _finite(kind(text), text)
        return text
    if isinstance(value, str) or (value is None and "null" in types):
        return value
    # A `Decimal` takes a number or a text, and only the text keeps all its digits.
    loses_digits = "string" in types and isinstance(value, float) and Decimal(text) != Decimal(repr(value))
    if loses_digits or all(name in ("string", "null") for name in types):  # Such as an order's number.
        return text
    return _finite(value, text)


def _finite(value: Any, text: str) -> Any:
    return text if isinstance(value, float) and not math.isfinite(value) else value


def _parse_json(text: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON value")

    return json.loads(text, parse_constant=refuse)


def _parse_result(text: str) -> Any:
    try:
        return _parse_json(text)
    except (ValueError, RecursionError) as error:
        raise core.ConfigError(f"--result takes JSON ({error}). Text needs quotes: --result '\"refunded\"'") from error


def _format_call(wait: "core.Wait") -> str:
    return f"{wait.tool}({compact(wait.args)})"


COMMANDS = (waits, approvals, approve, deny, answer, resolve)
