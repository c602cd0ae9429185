import asyncio
import json
import os
import re
import shutil

import pytest

from flyteplugins.agents.core import DriftError, OutcomeUnknownError, Runs, S, read_memory, tool
from flyteplugins.agents.core.testing import World, replaying
from stored import scenario
from stored.cases import Programs, Quote


@pytest.mark.parametrize("package", scenario.DRIVERS)
async def test_every_format_replays(package, tmp_path):
    formats = sorted(scenario.FOLDER.glob("format-*"))
    assert formats
    for archives in formats:
        shutil.unpack_archive(archives / f"{package}.zip", unpacked := tmp_path / archives.name)
        for store, variable in scenario.STORES.items():
            with World(scenario.driver(package), unpacked / store / "world") as world:
                os.environ[variable] = str(unpacked / store / "store")
                await check(world, unpacked / store)

        shutil.unpack_archive(archives / f"{package}-cases.zip", unpacked := unpacked / "cases")
        await check_store(package, unpacked, "sqlite")
        exports = await check_store(package, unpacked, "objects")
        # Import the exports that the release wrote, and then those that today's code made of its runs.
        await check_imports(package, unpacked, "sqlite", list((unpacked / "sqlite").glob("*.jsonl")))
        await check_imports(package, unpacked, "objects", exports, into="objects" if package == "core" else "sqlite")


@pytest.mark.exhaustive
@pytest.mark.parametrize("package", scenario.DRIVERS)
async def test_erased_exchange_leaves_the_copies_of_format_1(package, tmp_path):
    shutil.unpack_archive(scenario.FOLDER / "format-1" / f"{package}.zip", tmp_path)
    store = "objects" if package in ("core", "claude") else "sqlite"
    with World(scenario.driver(package), tmp_path / store / "world") as world:
        os.environ[scenario.STORES[store]] = str(tmp_path / store / "store")
        runs, prompt, labels = Runs(), scenario.PROMPTS["finished"], {"customer": "ann"}
        world.script = scenario.script
        tools = [scenario.read_terms, tool(scenario.refund, requires_approval=True)]
        await world.run(prompt, tools=tools, memory_key="ann", run_id="finished", labels=labels)
        assert prompt.encode() in await runs.export("interrupted")

        erased = await runs.erase(labels=labels)
        assert (erased.runs, erased.exchanges, erased.edited_runs) == (["finished"], 1, ["interrupted"])
        left = [file.read_bytes() for file in (tmp_path / store / "store").rglob("*") if file.is_file()]
        for content in (*left, await runs.export("interrupted")):
            assert (prompt.encode() in content, b"Caveat" in content) == (False, False)

        await scenario.run(world, "interrupted")
        await scenario.run(world, "later")
        assert list(world.last.prompts) == [scenario.PROMPTS["interrupted"], scenario.PROMPTS["later"]]
        assert ([one.tool for one in world.executions], world.provider.refused) == (["refund"], [])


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


async def check_store(package, unpacked, store):
    """Read and resume the runs of a stored journal. Returns their exports, as they were before they resumed."""
    expected = json.loads((unpacked / store / "expected.json").read_text())
    with World(scenario.driver(package), unpacked / store / "world") as world:
        os.environ[scenario.STORES[store]] = str(unpacked / store / "store")
        exports = await check_reading(world, expected)
        assert [request["id"] for request in await printed(world, "approvals")] == [expected["open_request"]]
        await world.command("approve", expected["open_request"])
        await check_resuming(Programs(package, world), expected, imported=False)
    return exports


async def check_imports(package, unpacked, store, exports, into="sqlite"):
    expected = json.loads((unpacked / store / "expected.json").read_text())
    with World(scenario.driver(package), unpacked / store / "imported") as world:
        os.environ[scenario.STORES[into]] = str(world.folder / "store")
        for file in exports:
            await world.command("import", str(file))
        assert await finished(world) == expected["finished"]
        await check_resuming(Programs(package, world), expected, imported=True)


async def printed(world, *arguments):
    return json.loads(await world.command(*arguments, "--json"))


async def finished(world):
    return {run["id"]: run["status"] == "finished" for run in await printed(world, "list", "--all")}


async def check_reading(world, expected):
    assert await finished(world) == expected["finished"]
    exports = []
    for run in await printed(world, "list"):
        shown = await printed(world, "show", run["id"])
        assert (shown["id"], bool(shown["steps"])) == (run["id"], True)
        assert run["agent"] in await world.command("report", run["id"])
        exports.append(world.folder / f"{run['id']}.jsonl")
        await world.command("export", run["id"], f"--output={exports[-1]}")
    return exports


async def check_resuming(programs, expected, *, imported):
    await check_derived(programs)
    await check_approvals(programs, imported=imported)
    await check_unsafe(programs, "unsafe")
    if programs.package == "core":
        await check_unsafe(programs, "unsafe-retried", None if imported else expected["unknown_outcome"])
        for prefix, in_task in {"": False, "task-": True}.items():
            await check_pipeline(programs, f"{prefix}desk", in_task)
            await check_fan_out(programs, f"{prefix}reminders", in_task)
    assert programs.keys == {name: key for name, key in expected["keys"].items() if not name.startswith("ship")}
    assert programs.world.provider.refused == []
    assert (await finished(programs.world)).items() >= dict.fromkeys(expected["finished"], True).items()


async def counted(programs, work):
    """What `work` returns, what it executed, and how many model turns it paid for."""
    ran, turns = len(programs.ran), len(programs.world.provider.answered)
    result = await work
    return result, programs.ran[ran:], len(programs.world.provider.answered) - turns


async def check_derived(programs):
    (greeting, ann, bob), ran, turns = await counted(programs, programs.derived())
    assert (ran, turns) == (["lookup bob"], 2), "The runs of a task did not resume where they stopped."
    assert (greeting, "ann of acme" in ann, "bob of acme" in bob) == ("Hello.", True, True)


async def check_approvals(programs, *, imported):
    world, answered = programs.world, []
    resumed = asyncio.ensure_future(counted(programs, programs.approvals()))
    while not (await asyncio.wait([resumed], timeout=0.05))[0]:
        for request in await printed(world, "approvals"):
            answered.append(order := request["args"]["order"])
            command = ["deny", "--reason=Not that one."] if order == "denied" else ["approve"]
            await world.command(*command, request["id"])
    answer, ran, turns = await resumed
    assert (sorted(ran), turns) == (["pay approved EUR", "pay open EUR"], 1)
    assert "Not that one." in answer
    # An export of format 1 lacks the decisions that were made while its run was down, so those are asked for again.
    assert "open" in answered if imported else answered == []


async def check_unsafe(programs, run_id, request=None):
    async def resolve_and_resume():
        await programs.world.command("resolve", request or await stop(), '--result="Shipped by hand"')
        return await programs.unsafe(run_id)

    async def stop():
        with pytest.raises(OutcomeUnknownError) as raised:
            await programs.unsafe(run_id)
        return re.search(r"flyte agents resolve (\w+)", str(raised.value))[1]

    answer, ran, turns = await counted(programs, resolve_and_resume())
    assert ("Shipped by hand" in answer, ran, turns) == (True, [], 1)


async def check_pipeline(programs, name, in_task):
    before = len(programs.ran)
    with pytest.raises(DriftError, match="fewer steps called `note`"):
        await programs.pipeline(name, in_task=in_task, new_step=True)
    assert programs.ran[before:] == []
    states, ran, turns = await counted(programs, programs.pipeline(name, in_task=in_task))
    assert (ran, turns) == ([f"lookup {name}", "note second", "bill 6"], 1)
    keys = ("price", "found", "bill", "user:tickets", "app:tickets")
    assert [[state[key] for key in keys] for state in states] == [
        [Quote(cents=5), "Found first", "Billed 5", 1, 1],
        [Quote(cents=6), "Found second", "Billed 6", 2, 2],
    ]
    kept = await S.identity().run(name=name, memory_key=name, run_id=f"{name}-later")
    assert kept == {"user:tickets": 2, "app:tickets": 2}


async def check_fan_out(programs, name, in_task):
    results, ran, _ = await counted(programs, programs.fan_out(name, in_task=in_task))
    assert ran == [f"remind 43 {name}", "remind 44 kind"]
    assert results == {str(order): Quote(cents=100 + order) for order in range(41, 45)}
