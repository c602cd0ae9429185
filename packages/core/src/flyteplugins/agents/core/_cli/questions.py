"""Answering what runs ask of people."""

import json
from typing import NoReturn

import rich_click as click

from .._codec import Json, dumps
from .._errors import ConfigError
from .._journal import questions
from .._journal.protocol import Store
from .common import json_option, on_store, print_json, say

_SHOWN = ("id", "run", "tool", "args", "agent", "path", "time", "expires")


@click.command()
@json_option
@on_store
async def approvals(store: Store, as_json: bool) -> None:
    """List the calls that are waiting for a decision."""
    waiting = await questions.unanswered(store.records, questions.APPROVAL)
    if as_json:
        print_json([{name: question[name] for name in _SHOWN} for question in waiting])
        return
    for question in waiting:  # Not a table, which would cut or fold the arguments.
        until = f", expires {questions.moment(question['expires'])}" if question["expires"] else ""
        say(f"{question['id']}  run {question['run']}, asked {questions.moment(question['time'])}{until}")
        say(f"  {_call(question)}")
    if not waiting:
        say("No call is waiting for approval.")


@click.command()
@click.argument("request", metavar="ID")
@on_store
async def approve(store: Store, request: str) -> None:
    """Let a waiting call run. The start of its ID is enough."""
    question = await questions.settle(store.records, questions.APPROVAL, request, {"approved": True})
    say(f"Approved {_call(question)} in run {question['run']}.")


@click.command()
@click.argument("request", metavar="ID")
@click.option("--reason", metavar="TEXT", help="What to tell the model.")
@on_store
async def deny(store: Store, request: str, reason: str | None) -> None:
    """Refuse a waiting call. The start of its ID is enough."""
    question = await questions.settle(store.records, questions.APPROVAL, request, {"approved": False, "reason": reason})
    say(f"Denied {_call(question)} in run {question['run']}.")


@click.command()
@click.argument("request", metavar="ID")
@click.option("--result", metavar="JSON", help="The call took effect: give the model this as its result.")
@click.option("--retry", is_flag=True, help="The call took no effect: run it again, with the same idempotency key.")
@on_store
async def resolve(store: Store, request: str, result: str | None, retry: bool) -> None:
    """Settle an interrupted call that is not retry-safe. Its ID is in the run's OutcomeUnknownError."""
    if retry == (result is not None):
        raise ConfigError("Give either --result JSON or --retry.")
    answer = {"retry": True} if result is None else {"result": _parsed(result)}
    question = await questions.settle(store.records, questions.OUTCOME, request, answer)
    say(f"Resolved {_call(question)}. Start run {question['run']} again to go on.")


def _parsed(text: str) -> Json:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no JSON value")

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"--result takes JSON ({error}). Text needs quotes: --result '\"refunded\"'") from error


def _call(question: Json) -> str:
    return f"{question['tool']}({dumps(question['args'])})"


COMMANDS = (approvals, approve, deny, resolve)
