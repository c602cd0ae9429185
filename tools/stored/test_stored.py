import json
import os
import shutil

import pytest

from flyteplugins.agents.core import read_memory
from flyteplugins.agents.core._run.history import FORMAT
from flyteplugins.agents.core.testing import World, replaying
from stored import scenario


@pytest.mark.parametrize("package", scenario.DRIVERS)
async def test_every_format_replays(package, tmp_path):
    for number in range(1, FORMAT + 1):
        shutil.unpack_archive(scenario.FOLDER / f"format-{number}/{package}.zip", unpacked := tmp_path / str(number))
        for store, variable in {"sqlite": "FLYTE_AGENTS_HOME", "objects": "FLYTE_AGENTS_STORE"}.items():
            with World(scenario.driver(package), unpacked / store / "world") as world:
                os.environ[variable] = str(unpacked / store / "store")
                await check(world, unpacked / store)


async def check(world, folder):
    expected = json.loads((folder / "expected.json").read_text())
    listed = json.loads(await world.command("list", "--json"))
    assert {run["id"] for run in listed} == {"finished", "interrupted"}

    assert (await scenario.run(world, "finished")).output == expected["answer"]
    with replaying(folder / "finished.jsonl"):
        assert (await scenario.run(world, "finished")).output == expected["answer"]
    assert world.steps == 0

    # Asked again, the approver would deny.
    resumed = await scenario.run(world, "interrupted")
    assert [(one.tool, one.args) for one in world.executions] == [("refund", {"key": expected["key"]})]
    assert (resumed.usage.requests, len(world.provider.answered)) == (2, 1)

    await scenario.run(world, "later")
    assert list(world.last.prompts) == list(scenario.PROMPTS.values())
    terms, refunded = (result.text.strip() for result in world.last.results)
    assert (terms.count("Caveat émptor."), refunded) == (3000, "Refunded 42 after invoice #1 done: 42")
    assert (len(await read_memory("ann")), world.provider.refused) == (3, [])
