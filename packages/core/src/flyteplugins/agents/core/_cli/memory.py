"""Reading and deleting conversations."""

import rich_click as click

from .._codec import dumps
from .._errors import ConfigError
from .._journal import conversations, questions
from .._journal.protocol import Store
from .._text import counted
from .common import json_option, on_store, print_json, say


@click.group()
def memory() -> None:
    """Read or delete the conversation under a memory key."""


@memory.command()
@click.argument("key")
@json_option
@on_store
async def show(store: Store, key: str, as_json: bool) -> None:
    """Print a conversation, oldest exchange first."""
    exchanges = conversations.public(await conversations.read(store, key))
    if as_json:
        print_json(exchanges)
        return
    for exchange in exchanges:
        say(f"{questions.moment(exchange['time'])}  run {exchange['run']} ({exchange['sdk']})")
        for item in filter(None, [*exchange["messages"], exchange["state"]]):
            say(f"  {dumps(item)}")
    if not exchanges:
        say(f"No conversation has the key {key!r}.")


@memory.command()
@click.argument("key")
@on_store
async def delete(store: Store, key: str) -> None:
    """Delete a conversation."""
    if not (count := await conversations.delete(store, key)):
        raise ConfigError(f"No conversation has the key {key!r}. Keys differ by letter case.")
    say(f"Deleted {counted(count, 'exchange')}.")


COMMANDS = (memory,)
