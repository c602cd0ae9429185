"""A journal of format 1, which is migrated and resumed between kills. `tools/stored` has the archives."""

import json
import zipfile
from pathlib import Path
from typing import Any, cast
from unittest import mock

from stored import scenario

from flyteplugins.agents.core import Runs
from flyteplugins.agents.core.testing import Conversation, Driver

from . import briefing
from .job import Job
from .journal import Journal
from .oracle import Oracle
from .recorded import Recorded


class _World:
    """The part of the test kit's `World` that the stored program uses."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    async def run(self, prompt: str, **keywords: Any) -> Any:
        driver = self._driver
        return await driver.adapter.run_agent_result(prompt, **driver.built(driver.model_names[0]), **keywords)


async def _act(tool: str, key: str = "", **_: str) -> str:
    briefing.report("ran", order=tool, key=key)
    return tool


async def resume(driver: Driver) -> str:
    """In an attempt: list the stored runs, which migrates the index, and finish the one that was interrupted."""
    runs, world = Runs(), cast(Any, _World(driver))
    listed = sorted(run.id for run in await runs.list())
    with mock.patch.object(scenario, "act_async", _act):
        await scenario.run(world, "interrupted")
    ended = {run.id: [run.status, (await runs.get(run.id)).status] for run in await runs.list()}
    return json.dumps([listed, ended, (await scenario.run(world, "finished")).output])


class MigrationOracle(Oracle):
    """Unpacks the archive into `journal`. Its interrupted run has one approved call and one turn left to do."""

    def __init__(self, job: Job, journal: Journal) -> None:
        super().__init__(job)
        store = "sqlite" if job.store == "SQLite" else "objects"
        with zipfile.ZipFile(scenario.FOLDER / f"format-1/{job.kind}.zip") as archive:
            self._expected = json.loads(archive.read(f"{store}/expected.json"))
            for name in archive.namelist():
                if name.startswith(f"{store}/store/") and not name.endswith("/"):
                    file = journal.disk / Path(name).relative_to(store)
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(archive.read(name))
        self.inspect(journal.read(job), power_cut=True)
        self._stored_turns = self._count("turn", self.recorded)
        self._stored_outcomes = self._count("outcome", self.recorded)

    def _count(self, kind: str, recorded: Recorded) -> int:
        return sum(entry.kind == kind for entry in recorded.runs.get("interrupted", ()))

    def requested(self, conversation: Conversation) -> None:
        self.require(len(conversation.results) == 2, "a stored turn was asked again")
        self.require(self._count("turn", self.recorded) == self._stored_turns, "the recorded turn was asked again")
        self.counts["requests repeated"] += self.counts["requests"] > 0
        self.counts["requests"] += 1

    def ran(self, order: str, key: str, attempt: int) -> None:
        self.require((order, key) == ("refund", self._expected["key"]), f"{order} ran with the key {key!r}")
        is_finished = self.counts["requests"] or self._count("outcome", self.recorded) > self._stored_outcomes
        self.require(not is_finished, f"the finished call {order} ran again")
        self.counts["tool runs repeated"] += self.counts["tool runs"] > 0
        self.counts["tool runs"] += 1

    def finished(self, output: str) -> None:
        names = ["finished", "interrupted"]
        expected = [names, {name: ["finished"] * 2 for name in names}, self._expected["answer"]]
        self.require(json.loads(output) == expected, f"the runs are {output}, and should be {expected}")
        self.require(self.counts["tool runs"], "the approved call never ran")
        self.require(self.recorded.remembered == 2, f"memory has {self.recorded.remembered} exchanges")

    def _check_acted_on(self, now: Recorded, before: Recorded) -> None:
        self.require(now.runs.keys() >= {"finished", "interrupted"}, f"the journal has the runs {list(now.runs)}")
