"""Write one store of a `*-cases.zip` archive: run the programs in a process, kill it, and act as an operator."""

import asyncio
import functools
import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

from flyteplugins.agents.core import OutcomeUnknownError
from flyteplugins.agents.core.testing import World

from . import scenario
from .cases import Programs


async def record(package: str, store: str, scratch: Path, archive: Path) -> None:
    (folder := archive / store).mkdir(parents=True)
    with World(scenario.driver(package), scratch / f"cases-{store}") as world:
        os.environ[scenario.STORES[store]] = str(folder / "store")
        command = (sys.executable, "-m", __name__, package, store, str(folder))
        status, printed = await world.process(*command, PYTHONPATH=str(scenario.FOLDER.parent))
        if status != -signal.SIGKILL:
            raise RuntimeError(f"The programs were not killed half way:\n{printed}")
        expected = json.loads((folder / "expected.json").read_text())

        requests = {one["args"]["order"]: one["id"] for one in json.loads(await world.command("approvals", "--json"))}
        await world.command("approve", requests["approved"])
        await world.command("deny", requests["denied"], "--reason=Not that one.")
        expected["open_request"] = requests["open"]
        if package == "core":
            try:
                await Programs(package, world).unsafe("unsafe-retried")
            except OutcomeUnknownError as error:
                (expected["unknown_outcome"],) = re.findall(r"flyte agents resolve (\w+)", str(error))

        runs = json.loads(await world.command("list", "--all", "--json"))
        expected["finished"] = {run["id"]: run["status"] == "finished" for run in runs}
        for run in json.loads(await world.command("list", "--json")):
            await world.command("export", run["id"], f"--output={folder / run['id']}.jsonl")
        (folder / "expected.json").write_text(json.dumps(expected))


async def _run_until_killed(package: str, store: str, folder: Path) -> None:
    with World(scenario.driver(package), Path.cwd() / "killed") as world:
        os.environ[scenario.STORES[store]] = str(folder / "store")
        programs = Programs(package, world, interrupt=True)
        starts: list[Any] = [programs.derived, functools.partial(programs.unsafe, "unsafe")]
        if package == "core":
            starts += [
                functools.partial(programs.unsafe, "unsafe-retried"),
                functools.partial(programs.pipeline, "desk", in_task=False),
                functools.partial(programs.pipeline, "task-desk", in_task=True),
                functools.partial(programs.fan_out, "reminders", in_task=False),
                functools.partial(programs.fan_out, "task-reminders", in_task=True),
            ]
        running: list[asyncio.Future[Any]] = []
        for start in starts:
            running.append(asyncio.ensure_future(start()))
            while len(programs.keys) < len(running):
                await _check_running(running[-1])
        running.append(asyncio.ensure_future(programs.approvals()))
        while len(json.loads(await world.command("approvals", "--json"))) < 3:
            await _check_running(running[-1])
        (folder / "expected.json").write_text(json.dumps({"keys": programs.keys}))
        os.kill(os.getpid(), signal.SIGKILL)


async def _check_running(program: asyncio.Future[Any]) -> None:
    if (await asyncio.wait([program], timeout=0.1))[0]:
        raise RuntimeError(f"A program ended before its half-way point: {program.result()}")


if __name__ == "__main__":
    asyncio.run(_run_until_killed(sys.argv[1], sys.argv[2], Path(sys.argv[3])))
