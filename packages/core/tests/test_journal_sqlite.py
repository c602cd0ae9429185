"""The local journal's file, and its claims between processes."""

import asyncio
import contextlib
import os
import sqlite3
import stat
import sys
from unittest import mock

import pytest

from flyteplugins.agents.core import JournalError, RunConflictError
from flyteplugins.agents.core._journal import schema
from flyteplugins.agents.core._journal.database import database
from flyteplugins.agents.core._journal.sqlite import SqliteJournal
from flyteplugins.agents.core._records.entries import CallStarted, Value
from flyteplugins.agents.core.testing import clean_environment

HOLDER = """
import asyncio, os, pathlib, sys
from flyteplugins.agents.core._records.entries import Value
from flyteplugins.agents.core._journal.sqlite import SqliteJournal

async def main():
    async with SqliteJournal(pathlib.Path(sys.argv[1])).open("run", "origin") as log:
        await log.append(Value(value="before the kill"))
        if os.fork():  # The forked child outlives the kill, as a tool's worker process may.
            print("holding", flush=True)
        else:
            os.close(1)
        sys.stdin.read()
        os._exit(0)

asyncio.run(main())
"""


@pytest.fixture
def home(tmp_path):
    return tmp_path / "journal"


def sql(home, statement):
    with contextlib.closing(sqlite3.connect(home / "journal.db")) as db:
        return db.execute(statement).fetchall()


async def append(home, *values, run_id="run"):
    """Gives all of the run's values."""
    async with SqliteJournal(home).open(run_id, "origin") as log:
        for value in values:
            await log.append(Value(value=value))
    return [entry.value for entry in (await SqliteJournal(home).read(run_id)).entries]


async def test_journal_lives_in_the_home_folder_unless_a_variable_moves_it(tmp_path, monkeypatch):
    await append(None, "default")
    monkeypatch.setenv("FLYTE_AGENTS_HOME", str(tmp_path / "moved"))
    await append(None, "moved")
    assert await append(tmp_path / ".flyte/agents") == ["default"]
    assert await append(tmp_path / "moved") == ["moved"]


async def test_every_connection_uses_wal_and_syncs_each_commit(home):
    def settings(db):
        return [db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous", "fullfsync")]

    for _ in ("new file", "existing file"):
        async with SqliteJournal(home).open("run", "origin"):
            assert await database(home).run(settings) == ["wal", 2, 1]  # 2 is FULL.


async def test_start_of_a_call_keeps_its_place_and_never_blocks_the_event_loop(home):
    async with SqliteJournal(home).open("run", "origin") as log:
        await log.append(Value(value="first"))
        await log.append(CallStarted(tool="idle"))
        assert sql(home, "SELECT count(*) FROM entries") == [(2,)]
        await asyncio.gather(log.append(Value(value="queued")), log.append(CallStarted(tool="behind")))
        with contextlib.closing(sqlite3.connect(home / "journal.db", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            waiting = asyncio.ensure_future(log.append(CallStarted(tool="locked out")))
            assert (await asyncio.wait([waiting], timeout=0.05))[1] == {waiting}
        await waiting
        await log.append(Value(value="last"))
        query = "SELECT * FROM pragma_synchronous, pragma_busy_timeout"
        assert await database(home).run(lambda db: db.execute(query).fetchone()) == (2, 60_000)
        assert await database(home).run(lambda db: db.execute("PRAGMA wal_autocheckpoint").fetchone()) == (128,)
    entries = (await SqliteJournal(home).read("run")).entries
    names = [entry.value if isinstance(entry, Value) else entry.tool for entry in entries]
    assert names == ["first", "idle", "queued", "behind", "locked out", "last"]


async def test_only_the_owner_can_read_the_journal_whatever_the_umask(home):
    umask = os.umask(0)
    try:
        async with SqliteJournal(home).open("run", "origin") as log:
            await log.append(Value())
            modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [home, *home.iterdir()]}
    finally:
        os.umask(umask)
    files = ["journal.db", "journal.db-wal", "journal.db-shm", "claims.lock"]
    assert modes == {"journal": 0o700} | dict.fromkeys(files, 0o600)


async def test_large_value_is_stored_once_as_a_blob(home):
    large = "x" * 100_000
    await append(home, "small", large)
    await append(home, large, run_id="other")
    assert sql(home, "SELECT count(*) FROM blobs") == [(1,)]
    assert sql(home, "SELECT count(blob), max(length(body)) < 1000 FROM entries") == [(2, True)]


async def test_new_file_gets_every_migration(home):
    await append(home)
    assert sql(home, "PRAGMA user_version") == [(len(schema.MIGRATIONS),)]
    assert sql(home, "PRAGMA application_id") == [(schema.APPLICATION_ID,)]


async def test_older_file_gets_only_the_migrations_it_lacks_and_keeps_its_entries(home):
    await append(home, "old")
    later = (*schema.MIGRATIONS, ("CREATE TABLE later (n)",), ("INSERT INTO later VALUES (1)",))
    with mock.patch.object(schema, "MIGRATIONS", later):
        assert await append(home, "new") == await append(home) == ["old", "new"]
    assert sql(home, "PRAGMA user_version") == [(len(later),)]
    assert sql(home, "SELECT n FROM later") == [(1,)]


async def test_failed_migration_changes_nothing(home):
    await append(home, "old")
    broken = (*schema.MIGRATIONS, ("DELETE FROM entries", "DROP TABLE absent"))
    with mock.patch.object(schema, "MIGRATIONS", broken), pytest.raises(JournalError, match="absent"):
        await append(home)
    assert await append(home) == ["old"]


async def test_live_process_keeps_its_run_and_a_killed_one_never_delays_a_resume(home, tmp_path):
    journal = SqliteJournal(home)
    read_end, write_end = os.pipe()
    holder = await asyncio.create_subprocess_exec(
        sys.executable,
        "-c",
        HOLDER,
        home,
        env=clean_environment(tmp_path),
        stdin=read_end,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        assert await holder.stdout.readline() == b"holding\n"
        with pytest.raises(RunConflictError, match="another live process"):
            await append(home, "intruder")
        assert await journal.with_origin("origin") == []
        assert await append(home, "free", run_id="other") == ["free"]

        holder.kill()
        await holder.wait()
        with mock.patch("asyncio.sleep", side_effect=AssertionError("The resume waited.")):
            assert await append(home, "resumed") == ["before the kill", "resumed"]
    finally:
        os.close(read_end)
        os.close(write_end)
        await holder.wait()
