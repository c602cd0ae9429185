"""The command that serves the web console."""

import rich_click as click

from flyteplugins.agents import core

from .common import on_store, say


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=8040, show_default=True, help="0 takes any free port.")
@on_store
async def ui(store: str | None, port: int) -> None:
    """Serve the web console on this machine until Ctrl-C, and print a link with a new token."""
    from ..web._local import serve

    await serve(core.Runs(store), port=port, announce=lambda link: say(f"The console is at {link}"))


COMMANDS = (ui,)
