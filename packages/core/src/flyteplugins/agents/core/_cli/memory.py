"""The commands that read and delete conversations."""

from datetime import UTC, datetime

import rich_click as click

from flyteplugins.agents import core

from .common import compact, counted, format_time, json_option, on_store, print_json, say


@click.group()
def memory() -> None:
    """Read or delete the conversation under a memory key."""


@memory.command()
@click.argument("key")
@json_option
@on_store
async def show(store: str | None, key: str, as_json: bool) -> None:
    """Print a conversation, oldest exchange first."""
    exchanges = await core.read_memory(key, store=store)
    if as_json:
        print_json(exchanges)
        return
    for exchange in exchanges:
        say(f"{format_time(datetime.fromtimestamp(exchange['time'], UTC))}  run {exchange['run']} ({exchange['sdk']})")
        for item in filter(None, [*exchange["messages"], exchange["state"]]):
            say(f"  {compact(item)}")
    if not exchanges:
        say(f"No conversation has the key {key!r}.")


@memory.command()
@click.argument("key")
@on_store
async def delete(store: str | None, key: str) -> None:
    """Delete a conversation."""
    if not (count := await core.delete_memory(key, store=store)):
        raise core.ConfigError(f"No conversation has the key {key!r}. Keys differ by letter case.")
    say(f"Deleted {counted(count, 'exchange')}.")


COMMANDS = (memory,)
