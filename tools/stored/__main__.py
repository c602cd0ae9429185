"""Write today's format for each agent kind that has no archive of it: `python -m stored`, from `tools/`."""

import asyncio
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from flyteplugins.agents.core._run.history import FORMAT
from flyteplugins.agents.core.testing import World, clean_environment

from . import scenario

_ATTEMPT = """
import asyncio, sys
from stored import scenario
from flyteplugins.agents.core.testing import World

world = World(scenario.driver(sys.argv[1]), None)
asyncio.run(scenario.run(world, "interrupted", approves=True))
"""


async def record(package: str, store: str, scratch: Path, archive: Path) -> None:
    """A finished run with its export, and one that was killed in an approved call."""
    with World(scenario.driver(package), scratch / store) as world:
        (folder := archive / store).mkdir(parents=True)
        os.environ["FLYTE_AGENTS_HOME" if store == "sqlite" else "FLYTE_AGENTS_STORE"] = str(folder / "store")
        finished = await scenario.run(world, "finished")
        await world.command("export", "finished", f"--output={folder / 'finished.jsonl'}")
        world.crash_after("refund")
        path = str(scenario.FOLDER.parent)
        status, printed = await world.process(sys.executable, "-c", _ATTEMPT, package, PYTHONPATH=path)
        if (status, world.ran) != (-signal.SIGKILL, ["read_terms", "invoice", "refund"]):
            raise RuntimeError(f"The run was not killed in its refund:\n{printed}")
        expected = {"answer": finished.output, "key": world.executions[-1].args["key"]}
        (folder / "expected.json").write_text(json.dumps(expected))


def main() -> None:
    for package in scenario.DRIVERS:
        if (target := scenario.FOLDER / f"format-{FORMAT}" / f"{package}.zip").exists():
            continue
        with tempfile.TemporaryDirectory() as scratch:
            os.environ.clear()  # Some SDKs read their settings as they are imported.
            os.environ.update(clean_environment(Path(scratch)))
            for store in ("sqlite", "objects"):
                asyncio.run(record(package, store, Path(scratch), Path(scratch, "archive")))
            print(shutil.make_archive(str(target.with_suffix("")), "zip", Path(scratch, "archive")))


if __name__ == "__main__":
    main()
