"""What the commands share."""

import asyncio
import functools
import json
from collections.abc import Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any

import rich_click as click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .._codec import Json
from .._errors import AgentError, ConfigError
from .._journal.choice import VARIABLE, store_at
from .._journal.sqlite import SqliteJournal
from .._text import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
output_option = click.option("--output", "-o", type=click.Path(path_type=Path), help="By default, standard output.")


def on_store(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Make a command of a coroutine whose first argument is the store. Our errors end it with their message."""

    @click.option("--store", metavar="URL", envvar=VARIABLE, help="A cluster's store, in place of the local journal.")
    @functools.wraps(command)
    def run(store: str | None, **arguments: Any) -> None:
        try:
            asyncio.run(command(store_at(store) if store else SqliteJournal(), **arguments))
        except AgentError as error:
            # Not click's exception, whose panel would break a long id or path across lines.
            click.echo(f"Error: {printable(str(error))}", err=True)
            raise SystemExit(1) from error

    return run


def say(text: str, *, aside: bool = False) -> None:
    click.echo(printable(text), err=aside)


def write_file(path: Path | None, content: str) -> None:
    if path is None:
        click.echo(content.encode(), nl=False)
        return
    try:
        path.write_bytes(content.encode())
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
    say(f"Wrote {path}", aside=True)


def print_json(value: Json) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading == "ID")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=100_000)).print(table)
