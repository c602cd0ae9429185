"""The commands that answer a run's requests."""

import json
from typing import Any, NoReturn

import rich_click as click

from flyteplugins.agents import core

from .common import compact, format_time, json_option, on_store, print_json, say, wait_as_json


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
    runs = core.Runs(store)
    wait = await runs.approve(await runs.find_wait(request))
    say(f"Approved {_format_call(wait)} in run {wait.run_id}.")


@click.command()
@click.argument("request", metavar="ID")
@click.option("--reason", metavar="TEXT", help="What to tell the model.")
@on_store
async def deny(store: str | None, request: str, reason: str | None) -> None:
    """Refuse a waiting call. The start of its ID is enough."""
    runs = core.Runs(store)
    wait = await runs.deny(await runs.find_wait(request), reason=reason)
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
    wait = await runs.resolve(await runs.find_wait(request), **answer)
    say(f"Resolved {_format_call(wait)}. Start run {wait.run_id} again to go on.")


def _parse_result(text: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise core.ConfigError(f"--result takes JSON ({error}). Text needs quotes: --result '\"refunded\"'") from error


def _format_call(wait: "core.Wait") -> str:
    return f"{wait.tool}({compact(wait.args)})"


COMMANDS = (approvals, approve, deny, resolve)
