"""The check's command line."""

import asyncio
import tempfile
from pathlib import Path
from typing import Any

import flyte
import flyte.errors
import rich_click as click

from .._errors import AgentError, ConfigError
from .._flyte.image import agents_image
from .._flyte.private import scope_of_client
from .._journal.bucket import folder_at
from .._journal.choice import VARIABLE
from .._text import printable
from . import _tasks
from ._session import Session


@click.command()
@click.option("--store", metavar="URL", envvar=VARIABLE, required=True, help="A bucket that you and the pods reach.")
@click.option("--image", metavar="URI", help="An image that has this version of core.")
@click.option("--wheels", metavar="FOLDER", help="In place of --image, build one with core's wheel from this folder.")
@click.option("--git", metavar="URL", help="In place of --image, build one from https://HOST/ORG/REPO@COMMIT.")
@click.option("--config", type=click.Path(exists=True, dir_okay=False), help="By default, the one that Flyte finds.")
@click.option("--project", help="By default, that of the config.")
@click.option("--domain", help="By default, that of the config.")
@click.option(
    "--timeout",
    type=click.IntRange(min=1),
    default=600,
    metavar="SECONDS",
    help="The time limit, apart from building the image and cleaning up. By default, 600.",
)
def main(store: str, image: str | None, wheels: str | None, git: str | None, timeout: int, **where: str | None) -> None:
    """Kill a scripted agent on your Flyte backend, and report what held. It needs no model key.

    The exit status is 1 unless everything held. The check deploys four small tasks and starts five runs, which stay
    in Flyte's history. It deletes its records from the store, unless something failed.
    """
    if len([source for source in (image, wheels, git) if source]) != 1:
        raise click.UsageError("Give one of --image, --wheels and --git.")
    try:
        with tempfile.TemporaryDirectory() as folder:
            _connect(where, code := Path(folder).resolve(), image)
            session = Session(str(folder_at(store) or store), code, _say)
            if not image:
                _connect(where, code, _build(wheels, git))
            has_held = asyncio.run(session.run(timeout))
    except (AgentError, flyte.errors.BaseRuntimeError) as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        raise SystemExit(1) from error
    _say("Everything held." if has_held else "Not everything held.")
    raise SystemExit(0 if has_held else 1)


def _connect(where: dict[str, Any], code: Path, image: str | None) -> None:
    flyte.init_from_config(
        where["config"] and Path(where["config"]).absolute(),
        project=where["project"],
        domain=where["domain"],
        root_dir=code,
        images=(f"{_tasks.IMAGE}={image}",) if image else None,
        sync_local_sys_paths=False,
    )
    if not flyte.is_control_plane_available():
        raise ConfigError("The check needs a Flyte backend. Pass --config, or name one with `flyte create config`.")
    if not all(scope_of_client()[1:]):
        raise ConfigError("Your Flyte config names no project or no domain. Pass --project and --domain.")


def _build(wheels: str | None, git: str | None) -> str | None:
    image = agents_image(flyte.Image.from_debian_base(), [], wheels=wheels, git=git)
    _say("Building the image.")
    return flyte.build(image).uri


def _say(line: str) -> None:
    click.echo(printable(line))


if __name__ == "__main__":
    main(prog_name=f"python -m {__package__}")
