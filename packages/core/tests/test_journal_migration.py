"""Indexing a format 1 store loses nothing wherever it is killed, and a newer format is refused and left untouched."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from flyteplugins.agents.core import JournalError, Runs, delete_memory, read_memory
from flyteplugins.agents.core._journal import conversations, object_log
from flyteplugins.agents.core._journal.choice import Stores
from flyteplugins.agents.core._records.entries import FORMAT, AttemptEnded, AttemptStarted
from flyteplugins.agents.core.testing import clean_environment

ARCHIVE = Path(__file__).parents[3] / "tools/stored/format-1/core-cases.zip"
VARIABLES = {"sqlite": "FLYTE_AGENTS_HOME", "objects": "FLYTE_AGENTS_STORE"}
BOTH_VERSIONS = f"format version {FORMAT + 1}, newer than the {FORMAT} "

# For each store in argv, forks a reader that is killed just before its nth write. Prints the exit statuses.
KILLER = """
import asyncio, itertools, os, signal, sqlite3, sys
from flyteplugins.agents.core import Runs
from flyteplugins.agents.core._journal import objects, sqlite_index

sqlite_index._PAGE = 5  # So that the index takes several transactions.
connect, link = sqlite3.connect, os.link

def write():
    if next(writes) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)

def traced_connect(*arguments, **options):
    db = connect(*arguments, **options)
    db.set_trace_callback(lambda statement: statement.startswith(("SELECT", "--")) or write())
    return db

sqlite3.connect, os.link = traced_connect, lambda *paths: write() or link(*paths)
for store in sys.argv[2:]:
    os.environ[sys.argv[1]], fatal, writes = store, int(store.rpartition("-")[2]), itertools.count(1)
    if not (child := os.fork()):
        asyncio.run(Runs().list(limit=1))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE, folder := tmp_path_factory.mktemp("released"))
    return folder


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def contents(kind, store):
    """All that format 1 stored, read without our code."""
    if kind == "objects":
        return {path.relative_to(store): content for path, content in files(store).items()}.items()
    with contextlib.closing(sqlite3.connect(store / "journal.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return {
            row for table in ("runs", "entries", "blobs", "records") for row in db.execute(f"SELECT * FROM {table}")
        }


async def seen(kind, store):
    os.environ[VARIABLES[kind]] = str(store)
    runs = Runs()
    pages = [await runs.list(limit=None, **options) for options in ({"nested": True}, {}, {"status": "unfinished"})]
    return *pages, await runs.waits()


@pytest.mark.parametrize("kind", VARIABLES)
@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.exhaustive)])
async def test_killed_migration_loses_nothing(released, tmp_path, kind, stride):
    def copy(name):
        return shutil.copytree(released / kind / "store", tmp_path / name)

    original, expected = contents(kind, copy("original")), await seen(kind, copy("whole"))
    finished = json.loads((released / kind / "expected.json").read_text())["finished"]
    assert {run.id: run.status == "finished" for run in expected[0]} == finished
    assert all(expected)

    stores = [copy(f"store-{write}") for write in range(8, 120, stride)]
    statuses = subprocess.check_output(  # noqa: ASYNC221
        [sys.executable, "-c", KILLER, VARIABLES[kind], *stores], env=clean_environment(tmp_path), timeout=300
    ).split()
    killed = list(itertools.takewhile(lambda status: int(status) == -signal.SIGKILL, statuses))
    assert len(killed) >= 3
    assert set(statuses[len(killed) :]) == {b"0"}, "The kills did not reach the end of the migration."
    for store in stores[: len(killed)]:
        assert await seen(kind, store) == expected, store
        assert contents(kind, store) >= original


async def test_runs_that_an_older_release_adds_are_listed_once_the_format_object_is_deleted(released, tmp_path):
    expected = await seen("objects", shutil.copytree(released / "objects/store", tmp_path / "whole"))
    (store := tmp_path / "store").mkdir()
    (store / "format").write_text(str(FORMAT))
    shutil.copytree(released / "objects/store", store, dirs_exist_ok=True)
    assert (await seen("objects", store))[0] == []
    (store / "format").unlink()
    assert await seen("objects", store) == expected


def hello():
    return "hello"


async def add_newer_attempt(run_id, said_by):
    """A later release says its format in the attempt's entry, and on an object store in its claim too."""
    with mock.patch.object(object_log, "FORMAT", FORMAT + (said_by == "claim")):
        async with Stores().shared.open(run_id, "") as log:
            started = replace(log.state.last_attempt, format=FORMAT + (said_by == "entry"))
            assert isinstance(await log.append(started), AttemptStarted)
            if said_by == "entry":
                await log.append(AttemptEnded())
            else:
                log.state.ending = None  # No summary of this release's is left.


@pytest.mark.parametrize(("kind", "said_by"), [("objects", "entry"), ("objects", "claim"), ("sqlite", "entry")])
async def test_newer_run_is_refused_and_left_untouched(call_tool, tmp_path, caplog, kind, said_by):
    os.environ[VARIABLES[kind]] = str(store := tmp_path / "store")
    for run_id in ("newer", "other"):
        await call_tool(hello, run_id=run_id)
    await add_newer_attempt("newer", said_by)
    before, runs = files(store), Runs()
    for work in (
        lambda: call_tool(hello, run_id="newer"),
        lambda: call_tool(hello, run_id="newer", input="Another.", on_drift="rerun"),
        lambda: runs.get("newer"),
        lambda: runs.export("newer"),
        lambda: runs.delete("newer"),
        lambda: runs.prune(["newer"], unfinished=True),
    ):
        with pytest.raises(JournalError, match=BOTH_VERSIONS):
            await work()
    assert [run.id for run in await runs.list()] == ["other"]
    assert BOTH_VERSIONS in caplog.text
    assert files(store) == before


async def test_newer_object_store_is_refused_and_left_untouched(call_tool, tmp_path):
    os.environ["FLYTE_AGENTS_STORE"] = str(store := tmp_path / "store")
    store.mkdir()
    (store / "format").write_text(str(FORMAT + 1))
    for work in (lambda: call_tool(hello, run_id="r"), Runs().list, Runs().prune):
        with pytest.raises(JournalError, match=BOTH_VERSIONS):
            await work()
    assert list(files(store)) == [store / "format"]


async def test_store_that_a_newer_release_has_upgraded_keeps_its_older_records(call_tool, tmp_path):
    os.environ["FLYTE_AGENTS_STORE"] = str(store := tmp_path / "store")
    await call_tool(hello, run_id="r", memory_key="ann")
    (store / "format").write_text(str(FORMAT + 1))
    before = files(store)
    for work in (lambda: delete_memory("ann"), lambda: Runs().diff("r", "r")):
        with pytest.raises(JournalError, match=BOTH_VERSIONS):
            await work()
    assert files(store) == before


async def test_newer_memory_is_refused_and_left_untouched(call_tool, tmp_path):
    os.environ["FLYTE_AGENTS_STORE"] = str(store := tmp_path / "store")
    await Stores().shared.records.create(conversations.folder_of("ann"), "000000001-v3-0", {"format": FORMAT + 1})
    before = files(store)
    for work in (lambda: call_tool(hello, memory_key="ann"), lambda: read_memory("ann")):
        with pytest.raises(JournalError, match=BOTH_VERSIONS):
            await work()
    assert files(store) == before
