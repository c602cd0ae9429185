"""The commands that run, retry and cancel jobs."""

import asyncio
import contextlib
import dataclasses
import importlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

import rich_click as click

from flyteplugins.agents import core

from .common import counted, find_to_change, on_store, reporting_errors, say, store_option

_SECONDS = click.FloatRange(min=0)


@click.command()
@click.argument("names", metavar="FILE:NAME...", nargs=-1, required=True)
@click.option(
    "--once", is_flag=True, help="Do what is due, print what became of each job, and exit, with 0 even if one failed."
)
@click.option(
    "--launch", is_flag=True, help="Launch tasks on the backend of your Flyte config. In a pod, it always does."
)
@click.option("--concurrency", type=click.IntRange(min=1), help="How many jobs run at once. By default, 64.")
@click.option("--suspend-after", type=_SECONDS, metavar="SECONDS", help="When a waiting job is suspended: 30.")
@click.option("--drain", type=_SECONDS, metavar="SECONDS", help="How long running steps get after SIGTERM: 20.")
@click.option("--max-attempts", type=click.IntRange(min=1), help="Attempts in a row that may record no step: 5.")
@store_option
def work(names: tuple[str, ...], once: bool, launch: bool, store: str | None, **settings: Any) -> None:
    """Run queued jobs until SIGTERM or Ctrl-C, and then drain. FILE may also be a module's name."""
    if store:
        os.environ["FLYTE_AGENTS_STORE"] = store
    with reporting_errors():
        _connect(launch=launch)
        # Outside the event loop, as when Python runs the file.
        jobs = [_load(name) for name in names]
        worker = core.Worker(jobs, **{name: value for name, value in settings.items() if value is not None})
        asyncio.run(_work(worker, len(jobs), once=once))


def _connect(*, launch: bool) -> None:
    import flyte

    if "FLYTE_INTERNAL_EXECUTION_PROJECT" in os.environ and os.environ.get("_RUN_MODE") != "local":
        flyte.init_in_cluster()
    elif launch:
        config = click.get_current_context().obj  # That of the `flyte` command, with its --config and --endpoint.
        config.init() if config else flyte.init_from_config()
        if not flyte.is_control_plane_available():
            raise core.ConfigError("--launch needs a Flyte backend. Name one with `flyte create config`.")


async def _work(worker: "core.Worker", count: int, *, once: bool) -> None:
    async def serve() -> None:
        async with worker:
            say(f"Working on {counted(count, 'job')} from {core.Runs().location}.", to_stderr=True)
            await asyncio.Event().wait()

    def stop() -> None:
        if serving.cancelling() or serving.done():
            say("Stopping now. A sync tool cannot be cancelled, and gets ten more seconds.", to_stderr=True)
        else:
            say("Draining. Signal again to stop at once.", to_stderr=True)
        serving.cancel()

    serving = asyncio.ensure_future(_work_once(worker) if once else serve())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await serving


async def _work_once(worker: "core.Worker") -> None:
    runs, done = core.Runs(), await worker.run_due()
    for run_id, what in done.items():
        if what == "launched":
            say(f"Launched job {run_id} on Flyte.")
            continue
        try:
            say(f"Ran job {run_id}: {(await runs.get(run_id)).status}")
        except core.NotFoundError:
            say(f"Ran job {run_id}, which has been deleted since.")
    if not done:
        say(f"Ran no job, because none is due for this worker in {runs.location}.")


def _load(name: str) -> Any:
    where, _, attribute = name.rpartition(":")
    if not (where and attribute):
        raise core.ConfigError(f"Name a job as FILE:NAME, such as app.py:support, not {name!r}.")
    folder, module_name = _locate(Path(where)) if where.endswith(".py") else (Path.cwd(), where)
    if module_name.startswith("."):
        raise core.ConfigError(f"There is no module {module_name!r} here. Give the path of its file.")
    sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise core.ConfigError(f"There is no module {module_name!r} here. Give the path of its file.") from error
    if where.endswith(".py") and not (module.__file__ and Path(where).samefile(module.__file__)):
        raise core.ConfigError(f"{where} has the name of the module {module_name!r}, which is loaded. Rename it.")
    if not hasattr(module, attribute):
        raise core.ConfigError(f"{where} has no job called {attribute!r}.")
    return getattr(module, attribute)


def _locate(file: Path) -> tuple[Path, str]:
    """The folder to import a file from, and its name there."""
    if not file.is_file():
        raise core.ConfigError(f"There is no file {file}.")
    file = file.resolve()
    if "." in file.stem:
        raise core.ConfigError(f"{file.name} cannot be imported, because its name has a second dot. Rename it.")
    folder = next(parent for parent in file.parents if not (parent / "__init__.py").exists())
    return folder, ".".join(file.with_suffix("").relative_to(folder).parts).removesuffix(".__init__")


@click.command()
@click.argument("run_id", metavar="ID")
@click.option("--reason", metavar="TEXT", help="Why. It is recorded with the run.")
@on_store
async def cancel(store: str | None, run_id: str, reason: str | None) -> None:
    """End a run for good, with the runs that it started."""
    runs = core.Runs(store)
    run = await runs.cancel(await find_to_change(runs, run_id), reason=reason)
    if run.status == "finished":
        raise core.AgentError(f"Run {run.id} has already finished, so it was not cancelled.")
    say(f"Cancelled run {run.id}.")


@click.command()
@click.argument("run_id", metavar="ID")
@click.option("--cost", type=float, metavar="DOLLARS", help="The new budget's limit on cost.")
@click.option("--tokens", type=int, help="The new budget's limit on tokens.")
@click.option("--turns", type=int, help="The new budget's limit on turns.")
@click.option("--budget-key", "key", metavar="KEY", help="The key of the total that the new budget shares.")
@on_store
async def retry(store: str | None, run_id: str, **limits: Any) -> None:
    """Queue a failed job again. The flags change those parts of its budget."""
    runs = core.Runs(store)
    run = await runs.get(await find_to_change(runs, run_id))
    changes = {name: limit for name, limit in limits.items() if limit is not None}
    await runs.retry(run.id, budget=dataclasses.replace(run.budget or core.Budget(), **changes) if changes else None)
    say(f"Queued job {run.id}.")


COMMANDS = (work, cancel, retry)
