"""Helpers for the commands. They use only core's public API, which is imported when a command first needs it."""

import asyncio
import contextlib
import functools
import json
import re
import shlex
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import rich_click as click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from flyteplugins.agents import core

# The ids that we make, and UUIDs. An id of digits alone is somebody's number.
_RANDOM_ID = re.compile(r"(?!\d+$)[0-9a-f]{20,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
store_option = click.option(
    "--store",
    metavar="URL",
    envvar="FLYTE_AGENTS_STORE",
    help="The object store or folder to use. By default, the local journal.",
)
label_option = click.option(
    "--label",
    "labels",
    metavar="KEY=VALUE",
    multiple=True,
    callback=lambda _context, _option, given: _parse_labels(given),
    help="Only the runs with this label. It can be given several times.",
)
output_option = click.option(
    "--output", "-o", type=click.Path(path_type=Path), help="The file to write. By default, standard output."
)


def on_store(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Turn an async function into a command's callback, and pass it the value of `--store` as its first argument."""

    @store_option
    @functools.wraps(command)
    def run(store: str | None, **arguments: Any) -> None:
        with reporting_errors():
            asyncio.run(command(store, **arguments))

    return run


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Print an `AgentError` without a traceback, and end the command with exit status 1."""
    try:
        yield
    except core.AgentError as error:
        # Printed directly, because click's error panel would wrap a long id or path.
        click.echo(f"Error: {printable(str(error))}", err=True)
        raise SystemExit(1) from error


async def find_to_change(runs: "core.Runs", given: str, *, within_word: bool = False) -> str:
    """As `Runs.find`, for a command that changes a run. It takes the start only of a random id.

    The start of another id may be the whole id of a run that is gone: `order-1` must not cancel `order-12`.
    `within_word` also takes a start that breaks off between two letters, as `ord` does.
    """
    run_id = await runs.find(given)
    breaks_word = run_id[len(given) - 1 : len(given) + 1].isalpha()
    if not (run_id == given or _RANDOM_ID.fullmatch(run_id) or (within_word and breaks_word)):
        raise core.NotFoundError(f"No run has the id {given!r}. If you mean {run_id!r}, give its whole id.")
    return run_id


def _parse_labels(given: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, equals, value in (text.partition("=") for text in given):
        if not (key and equals):
            raise click.BadParameter(f"write KEY=VALUE, such as customer=c7, not {key + equals + value!r}.")
        if labels.setdefault(key, value) != value:
            raise click.BadParameter(f"a run has only one value for {key!r}.")
    return labels


def printable(text: str) -> str:
    """Escape control and invisible characters, so that a terminal shows them and does not obey them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_time(moment: datetime) -> str:
    return moment.strftime("%Y-%m-%d %H:%M:%S UTC")


def store_flag(store: str | None) -> str:
    return f" --store {shlex.quote(store)}" if store else ""


def wait_as_json(wait: "core.Wait") -> dict[str, Any]:
    where = {"run": wait.asked_by, "agent": wait.agent, "path": wait.path}
    when = {"time": wait.since.timestamp(), "expires": wait.until and wait.until.timestamp()}
    what = {"tool": wait.tool, "args": wait.args, "prompt": wait.prompt, "schema": wait.schema}
    return {"id": wait.id, "kind": wait.kind, **what, "outermost": wait.run_id, **where, **when}


def how_to_settle(wait: "core.Wait", store: str | None, *, decision: str = "approve") -> str:
    """What a run waits for, with the command that answers it. `decision` is the command for an approval."""
    if wait.kind == "sleep" and wait.until:
        return f"It sleeps until {format_time(wait.until)}."
    if wait.kind == "question":
        return f"{wait.prompt!r} needs: flyte agents answer {wait.id} ANSWER{store_flag(store)}"
    verb = decision if wait.kind == "approval" else "resolve"
    return f"`{wait.tool}` needs: flyte agents {verb} {wait.id}{store_flag(store)}"


def say(text: str, *, to_stderr: bool = False) -> None:
    click.echo(printable(text), err=to_stderr)


def write_file(path: Path | None, content: bytes) -> None:
    if path is None:
        click.echo(content, nl=False)
        return
    try:
        path.write_bytes(content)
    except OSError as error:
        raise core.ConfigError(f"Cannot write {path}: {error.strerror}.") from error
    say(f"Wrote {path}", to_stderr=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading == "ID")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=100_000)).print(table)
