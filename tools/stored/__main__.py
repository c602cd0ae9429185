"""Write the archives that today's format lacks: `python -m stored [PACKAGE ...]`, from `tools/`."""

import asyncio
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from flyteplugins.agents.core import S
from flyteplugins.agents.core.testing import World, clean_environment

from . import scenario, write_cases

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
        os.environ[scenario.STORES[store]] = str(folder / "store")
        finished = await scenario.run(world, "finished")
        await world.command("export", "finished", f"--output={folder / 'finished.jsonl'}")
        world.crash_after("refund")
        path = str(scenario.FOLDER.parent)
        status, printed = await world.process(sys.executable, "-c", _ATTEMPT, package, PYTHONPATH=path)
        if (status, world.ran) != (-signal.SIGKILL, ["read_terms", "invoice", "refund"]):
            raise RuntimeError(f"The run was not killed in its refund:\n{printed}")
        expected = {"answer": finished.output, "key": world.executions[-1].args["key"]}
        (folder / "expected.json").write_text(json.dumps(expected))


async def current_format(scratch: Path) -> int:
    """The version in the first line of an export."""
    with World(scenario.driver("core"), scratch / "version") as world:
        await S.identity().run(run_id="empty")
        header = (await world.command("export", "empty")).splitlines()[0]
    return int(json.loads(header)["flyte_agents_export"])


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        os.environ.clear()  # Some SDKs read their settings as they are imported.
        os.environ.update(clean_environment(Path(temporary)))
        folder = scenario.FOLDER / f"format-{asyncio.run(current_format(Path(temporary)))}"
        for package in sys.argv[1:] or scenario.DRIVERS:
            for name, write in {package: record, f"{package}-cases": write_cases.record}.items():
                if (folder / f"{name}.zip").exists():
                    continue
                scratch = Path(temporary, name)
                for store in scenario.STORES:
                    asyncio.run(write(package, store, scratch, scratch / "archive"))
                print(shutil.make_archive(str(folder / name), "zip", scratch / "archive"))


if __name__ == "__main__":
    main()
