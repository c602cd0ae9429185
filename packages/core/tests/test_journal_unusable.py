"""A journal that cannot be used stops the run with an error that names the file and the cause, and is left as it is."""

import contextlib
import json
import sqlite3
import tempfile
from pathlib import Path

import pytest

from flyteplugins.agents.core import JournalError
from flyteplugins.agents.core._journal import schema
from flyteplugins.agents.core._journal.database import database
from flyteplugins.agents.core._journal.sqlite import SqliteJournal
from flyteplugins.agents.core._records.entries import FORMAT, AttemptStarted, Value
from flyteplugins.agents.core.adapter import RunOptions, open_run

# Root ignores file modes, so this gives up root once its imports are done.
LIMITED_WRITER = """
import asyncio, json, os, pathlib, resource, sys
from flyteplugins.agents.core._errors import JournalError
from flyteplugins.agents.core._records.entries import Value
from flyteplugins.agents.core._journal.sqlite import SqliteJournal

home = pathlib.Path(sys.argv[1])
if os.getuid() == 0:
    for path in [home, *home.iterdir()]:
        os.chown(path, 65534, 65534)
    os.setgid(65534)
    os.setuid(65534)
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

async def main():
    written = 0
    try:
        async with SqliteJournal(home).open("run", "origin") as log:
            while written < 100:
                await log.append(Value(value="x" * 10_000))
                written += 1
    except JournalError as error:
        print(json.dumps([written, str(error)]))

asyncio.run(main())
"""


@pytest.fixture
async def file(monkeypatch):
    """A healthy journal with one finished run. Not under `tmp_path`, which only the current user can reach."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("FLYTE_AGENTS_HOME", folder)
        await run_agent()
        await append(Value(value="refund 100"), Value(value="large " * 10_000))
        await run_agent()
        yield database(Path(folder)).path


async def run_agent():
    async with open_run(sdk="test", name="agent", input="hello", options=RunOptions(run_id="run")) as run:
        run.finish("done", None)


def forecast():
    """An entry of a kind that only a later release knows."""
    entry = Value()
    vars(entry)["kind"] = "forecast"
    return entry


async def append_only(*entries):
    async with SqliteJournal().open("run", "origin") as log:
        for entry in entries:
            await log.append(entry)


async def append(*entries):
    """Returns all of the run's entries."""
    await append_only(*entries)
    return (await SqliteJournal().read("run")).entries


def sql(file, script):
    with contextlib.closing(sqlite3.connect(file)) as db:
        db.executescript(script)


async def assert_refused(file, cause):
    before = file.read_bytes()
    for _ in range(2):  # A retry must not get past it either.
        with pytest.raises(JournalError, match=cause) as caught:
            await run_agent()
        assert str(file) in str(caught.value)
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda content: b"These are my notes.\n" * 500, id="garbage"),
        pytest.param(lambda content: b"x", id="one-byte"),
        pytest.param(lambda content: content[:50], id="cut-in-the-header"),
        pytest.param(lambda content: content[: len(content) // 2], id="cut-in-half"),
        pytest.param(lambda content: content[:-1], id="last-byte-cut"),
        pytest.param(lambda content: content[:-100], id="cut-in-the-last-page"),
        pytest.param(lambda content: content.replace(b"refund 100", b"refund 900"), id="flipped-byte"),
        pytest.param(lambda content: content.replace(b"refund 100", b"refund \xff00"), id="flipped-to-bad-utf8"),
    ],
)
async def test_damaged_file_is_refused(file, damage):
    file.write_bytes(damage(file.read_bytes()))
    await assert_refused(file, "is damaged")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("DELETE FROM blobs", r"blob \w+ is missing or altered"),
        ("UPDATE blobs SET content = substr(content, 1, 20)", r"blob \w+ is missing or altered"),
        ("UPDATE blobs SET content = 'text'", r"blob \w+ is missing or altered"),
        ("DELETE FROM entries WHERE position = 2", "entry 2 of run 'run': it is missing"),
    ],
)
async def test_lost_record_is_refused(file, damage, cause):
    sql(file, damage)
    await assert_refused(file, f"is damaged .*{cause}")


@pytest.mark.parametrize(
    "script",
    [
        "CREATE TABLE invoices (id)",
        "CREATE TABLE runs (id); PRAGMA user_version = 1",
        "CREATE TABLE invoices (id); PRAGMA user_version = 9000",
        "PRAGMA application_id = 7",
    ],
)
async def test_another_programs_database_is_refused(file, script):
    file.unlink()
    sql(file, script)
    await assert_refused(file, "another program's database")


async def test_newer_schema_is_refused(file):
    newer = len(schema.MIGRATIONS) + 1
    sql(file, f"PRAGMA user_version = {newer}")
    await assert_refused(file, f"format version {newer}, newer than the {newer - 1} .* Upgrade")


@pytest.mark.parametrize("unknown", [[], [forecast()]], ids=["format", "with-a-new-kind"])
async def test_newer_entry_is_refused(file, unknown):
    await append_only(AttemptStarted(format=FORMAT + 1, sdk="test", agent="agent", input_digest=""), *unknown)
    await assert_refused(file, f"'run', which has format version {FORMAT + 1}, newer than the {FORMAT} .* Upgrade")


async def test_unknown_kind_of_entry_is_refused(file):
    await append_only(forecast())
    await assert_refused(file, "entry 7 of run 'run': it is not an entry of a run")


@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o400, 0o700), (0o600, 0o500), (0o400, 0o500)], ids=oct)
def test_read_only_journal_is_refused(file, python, file_mode, folder_mode):
    before = file.read_bytes()
    file.chmod(file_mode)
    file.parent.chmod(folder_mode)
    written, error = json.loads(python(LIMITED_WRITER, file.parent))
    assert written == 0
    assert f"{file} is read-only" in error
    assert file.read_bytes() == before


async def test_file_size_limit_keeps_every_confirmed_entry(file, python):
    before = await append()
    written, error = json.loads(python(LIMITED_WRITER, file.parent))
    assert str(file) in error
    assert "size limit" in error
    after = await append()
    assert after[: len(before)] == before
    assert len(after) - len(before) == written > 0


async def test_full_disk_refuses_the_write_and_takes_it_once_there_is_room(file):
    before, entry = await append(), Value(value="x" * 20_000)
    async with SqliteJournal().open("run", "origin") as log:
        # SQLite answers a write past this limit as it answers one to a full disk.
        await database(file.parent).run(lambda db: db.execute("PRAGMA max_page_count = 1").fetchall())
        with pytest.raises(JournalError, match="is on a full disk") as caught:
            await log.append(entry)
        assert str(file) in str(caught.value)
        assert (await SqliteJournal().read("run")).entries == before
    assert await append(entry) == [*before, entry]


async def test_no_flipped_bit_in_a_table_or_index_is_read_as_a_shorter_run(file):
    expected, content = await append(), file.read_bytes()
    used = [offset for offset in range(4096, len(content)) if content[offset]]
    refused = 0
    for offset in used[::5]:
        file.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        try:
            assert await append() == expected, f"byte {offset}"
        except JournalError:
            refused += 1
    assert refused > len(used) / 10
