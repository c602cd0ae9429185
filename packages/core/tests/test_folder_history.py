"""Captured files in `flyte agents files`, forks, exports, the report and deletions."""

import asyncio
import json
import zlib
from pathlib import Path

import flyte
import pytest

from flyteplugins.agents.core import ConfigError, JournalError, Runs
from flyteplugins.agents.core._codec import digest
from flyteplugins.agents.core._journal.exclusive import exclusively
from flyteplugins.agents.core._journal.object_folder import RunFolder
from flyteplugins.agents.core.testing import replaying
from flyteplugins.agents.core.testing._suite.folders import files_in

TURNS = ("echo edited > a.txt", "rm b.txt; printf '<b>\\033[2J' > c.txt; printf '\\0' > d.bin", "echo x >> log")


def texts(folder):
    return {name: content.decode() for name, (content, _) in files_in(folder).items()}


async def contents(runs):
    chunks = runs._store.chunks
    return sorted(map(zlib.decompress, (await chunks.get(await chunks.names())).values()))


async def test_command_lists_writes_and_compares(coder, command, tmp_path):
    await coder.run(folder := coder.folder(), *TURNS)
    assert json.loads((await command("files", "cod", "--json")).stdout) == {
        "turn-1/call-1": {"a.txt": "changed"},
        "turn-2/call-1": {"b.txt": "deleted", "c.txt": "added", "d.bin": "added"},
        "turn-3/call-1": {"log": "added"},
    }
    assert "deleted" in (await command("files", "coding")).stdout
    start, edited = {"a.txt": "one\n", "b.txt": "two\n"}, {"a.txt": "edited\n", "b.txt": "two\n"}
    for number, (at, expected) in enumerate({"start": start, "1": start, "turn-1/call-1": edited, "2": edited}.items()):
        assert (await command("files", "coding", "--at", at, "--output", tmp_path / str(number))).exit_code == 0
        assert texts(tmp_path / str(number)) == expected
    await command("files", "coding", "-o", tmp_path / "last")
    assert texts(tmp_path / "last") == texts(folder)
    shown = (await command("files", "coding", "--at", "turn-1/call-1", "--diff")).stdout
    assert shown == "--- a/a.txt\n+++ b/a.txt\n@@ -1 +1 @@\n-one\n+edited\n"
    shown = (await command("files", "coding", "--at", "2", "--diff")).stdout
    assert all(part in shown for part in ("-two\n", "+<b>\\x1b[2J\n", "Binary or large")), shown


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["coding", "-o", "repo"], "is not empty, and nothing in it was touched"),
        (["coding", "--at", "turn-9", "--diff"], "has no step 'turn-9'"),
        (["coding", "--at", "1"], "--at needs --output"),
        (["plain"], "had no folder="),
    ],
)
async def test_command_explains_bad_input(coder, command, monkeypatch, arguments, problem):
    await coder.run(coder.folder(), TURNS[0])
    await coder.run(None, run_id="plain")
    monkeypatch.chdir(coder.top)
    done = await command("files", *arguments)
    assert (done.exit_code, problem in done.stderr) == (1, True), done.output


async def test_report_and_events_show_each_calls_files(coder, runs, in_task):
    async def body():
        await coder.run(coder.folder(), *TURNS)
        return Path(flyte.ctx().output_path, "report.html")

    live = (await in_task(body)).read_text()
    for page in (live, await runs.report("coding")):
        assert all(part in page for part in ("<h4>Files</h4>", "-one\n+edited", "+&lt;b&gt;\\x1b[2J"))
    events = [(event.path, event.data["files"]) async for event in runs.watch("coding") if event.type == "files"]
    assert events[:2] == [("turn-1/call-1", ["a.txt"]), ("turn-2/call-1", ["b.txt", "c.txt", "d.bin"])]


@pytest.mark.parametrize("place", ["repo", "empty"])
@pytest.mark.parametrize("at", [2, "turn-2/call-1"])
async def test_fork_gets_the_files_of_its_step(coder, runs, place, at):
    await coder.run(coder.folder(), *TURNS)
    fork = await runs.fork("coding", at)
    await runs.delete("coding")
    await coder.run(coder.top / place, TURNS[0], "echo other > e.txt", run_id=fork.id)
    assert texts(coder.top / place) == {"a.txt": "edited\n", "b.txt": "two\n", "e.txt": "other\n"}


async def test_export_carries_the_files_to_another_store(coder, runs, object_store, monkeypatch):
    await coder.crash(first := coder.folder(), *TURNS)
    exported = await runs.export("coding")
    await Runs(object_store).import_(exported)
    monkeypatch.setenv("FLYTE_AGENTS_STORE", object_store)
    await coder.run(coder.top / "empty", *TURNS)
    assert (texts(coder.top / "empty"), coder.ran) == (texts(first), list(TURNS))


async def test_replaying_an_export_touches_no_folder(coder, runs, tmp_path):
    await coder.run(coder.folder(), *TURNS)
    (tmp_path / "run.jsonl").write_bytes(await runs.export("coding"))
    with replaying(tmp_path / "run.jsonl"):
        await coder.run(fresh := coder.folder("fresh"), *TURNS)
    assert texts(fresh) == {"a.txt": "one\n", "b.txt": "two\n"}


async def altered_export(coder, runs, alter):
    await coder.crash(coder.folder(), TURNS[0])
    header, *records, _ = map(json.loads, (await runs.export("coding")).splitlines())
    await runs.delete("coding")
    changes = [record for record in records if record.get("kind") == "files"][-1]["value"]
    alter(changes, changes["a.txt"], records)
    return "\n".join(map(json.dumps, [header, *records, {"end": digest(records, 16)}])).encode()


@pytest.mark.parametrize("path", ["../out", "/tmp/out", "a/../../out", "a//b", ".", "nul\0", "\ud800"])
async def test_import_refuses_a_path_outside_the_folder(coder, runs, path):
    export = await altered_export(coder, runs, lambda changes, node, _: changes.update({path: node}))
    with pytest.raises(ConfigError, match=r"line \d+: This line has a bad record of files.*Nothing was imported"):
        await runs.import_(export)
    assert (await runs.list(), await contents(runs)) == ([], [])


async def test_import_refuses_files_without_their_content(coder, runs):
    with pytest.raises(ConfigError, match="lacks the content of a file"):
        await runs.import_(await altered_export(coder, runs, lambda _, __, records: records.pop()))


async def test_imported_run_writes_through_no_link_and_plants_no_hook(coder, runs):
    outside = coder.folder("outside", ":")

    def alter(changes, node, _):
        changes["out"] = ["link", 0, 0, str(outside)]
        changes |= dict.fromkeys(["out/file", ".git/hooks/pre-commit", ".git/config", ".GIT/CONFIG"], node)

    await runs.import_(await altered_export(coder, runs, alter))
    await coder.run(coder.top / "empty", TURNS[0])
    await runs.write_files("coding", coder.top / "written")
    for folder in ("empty", "written"):
        files = [name for name, found in files_in(coder.top / folder).items() if found != "folder"]
        assert sorted(files) == ["a.txt", "b.txt", "out/file"]
    assert files_in(outside) == {}


@pytest.mark.parametrize("how", ["prune", "delete", "erase"])
async def test_deleting_a_run_removes_the_content_that_only_it_has(coder, either_store, runs, how):
    await coder.run(coder.folder(), "echo private > a.txt", labels={"customer": "c7"})
    await coder.crash(coder.folder("other"), run_id="other")
    work = {"prune": runs.prune, "delete": lambda: runs.delete("coding")}
    await work.get(how, lambda: runs.erase(labels={"customer": "c7"}))()
    assert await contents(runs) == [b"one\n", b"two\n"]
    await runs.delete("other")
    assert await contents(runs) == []


async def test_content_of_a_run_that_died_in_its_first_capture_is_removed(coder, runs, monkeypatch):
    put = type(runs._store.chunks).put

    async def dying(*arguments):
        await put(*arguments)
        raise coder.Crash

    monkeypatch.setattr(type(runs._store.chunks), "put", dying)
    await coder.crash(coder.folder())
    assert await contents(runs) == [b"one\n", b"two\n"]
    await runs.delete("coding")
    assert await contents(runs) == []


async def test_run_that_starts_during_a_sweep_keeps_its_content(coder, either_store, runs, monkeypatch):
    await coder.run(coder.folder())
    delete, second = type(runs._store.chunks).delete, []

    async def slowly(*arguments):
        second.append(asyncio.ensure_future(coder.run(coder.folder("second"), run_id="second")))
        await asyncio.wait(second, timeout=0.3)
        await delete(*arguments)

    monkeypatch.setattr(type(runs._store.chunks), "delete", slowly)
    await runs.delete("coding")
    await second[0]
    assert await contents(runs) == [b"one\n", b"two\n"]


async def test_lock_that_is_removed_while_it_is_being_read_is_taken(tmp_path, monkeypatch):
    store, batches, removed = Runs(str(tmp_path / "store"))._store, RunFolder.batches, []
    async with store.open("\tlock", ""):
        pass

    async def after_the_holder_has_tidied_up(folder):
        monkeypatch.setattr(RunFolder, "batches", batches)
        await store._bucket.delete(folder.path, folder.names)
        removed.extend(folder.names)
        return await batches(folder)

    monkeypatch.setattr(RunFolder, "batches", after_the_holder_has_tidied_up)
    async with exclusively(store, "\tlock"):
        assert "000000001" in removed


async def test_lost_content_is_named_and_nothing_is_written(coder, runs):
    await coder.crash(coder.folder(), TURNS[0])
    await runs._store.chunks.delete(await runs._store.chunks.names())
    with pytest.raises(JournalError, match=r"content of `a\.txt` is missing or altered"):
        await coder.run(fresh := coder.folder("fresh"), TURNS[0])
    assert texts(fresh) == {"a.txt": "one\n", "b.txt": "two\n"}
