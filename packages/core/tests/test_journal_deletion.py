"""A deletion that is killed at any write is finished by running it again."""

import asyncio
import contextlib
import itertools
import os
import shutil
import sqlite3
import zlib
from unittest import mock

import pytest

from flyteplugins.agents.core import Runs, S, delete_memory, tool
from flyteplugins.agents.core._journal.bucket_folder import FolderObjects
from flyteplugins.agents.core._journal.database import Database

VARIABLES = {"sqlite": "FLYTE_AGENTS_HOME", "objects": "FLYTE_AGENTS_STORE"}


class KilledError(Exception):
    pass


@contextlib.asynccontextmanager
async def killed_at(number):
    """From this write on, none happens. Yields a list that then has an item."""
    writes, killed = itertools.count(), []
    real = FolderObjects.put, FolderObjects.delete, Database.write, FolderObjects.replace

    def write():
        if next(writes) >= number:
            killed.append(number)
            raise KilledError

    async def delete(self, paths):
        for path in paths:
            write()
            await real[1](self, [path])

    tasks = asyncio.all_tasks()
    with (
        mock.patch.multiple(FolderObjects, put=lambda *arguments: write() or real[0](*arguments), delete=delete),
        mock.patch.object(FolderObjects, "replace", lambda *arguments: write() or real[3](*arguments)),
        mock.patch.object(Database, "write", lambda *arguments, **options: write() or real[2](*arguments, **options)),
    ):
        with contextlib.suppress(KilledError):
            yield killed
        await asyncio.gather(*(asyncio.all_tasks() - tasks), return_exceptions=True)


def leftovers(kind, store):
    if kind == "objects":
        return sorted(str(path.relative_to(store)) for path in store.rglob("*") if path.is_file())
    with contextlib.closing(sqlite3.connect(store / "journal.db")) as db:
        return [*db.execute("SELECT id FROM runs"), *db.execute("SELECT folder, name FROM records ORDER BY 1, 2")]


@pytest.mark.parametrize("kind", VARIABLES)
@pytest.mark.parametrize(
    ("how", "stride"),
    [
        ("prune ID", 9),
        *(pytest.param(how, 2, marks=pytest.mark.exhaustive) for how in ("prune ID", "prune --memory", "delete")),
    ],
)
async def test_killed_deletion_is_finished_by_the_next(desk, command, tmp_path, kind, how, stride):
    async def ask(text: str) -> str:
        return (await desk(name="inner").run.aio(text)).summary

    async def run():
        agent = desk(tool(ask, requires_approval=True))
        await agent.run.aio("Go.", run_id="order", memory_key="ann", approval_callback=lambda *_: True)

    async def delete():
        if how == "prune ID":
            assert (await command("prune", "order")).exit_code == 0
        else:
            await (Runs().delete("order") if how == "delete" else Runs().prune(memory=True))

    def use(name, source="original"):
        os.environ[VARIABLES[kind]] = str(shutil.copytree(tmp_path / source, tmp_path / name))
        return tmp_path / name

    os.environ[VARIABLES[kind]] = str(tmp_path / "original")
    await desk().run.aio("The secret.", memory_key="ann", durable=False)
    await run()
    if how != "prune --memory":
        await delete_memory("ann")
    whole = use("whole")
    await delete()

    for number in itertools.count(1, stride if kind == "objects" else 1):
        store = use(f"killed-{number}")
        async with killed_at(number) as killed:
            await delete()
        if not killed:
            break
        use(f"started-again-{number}", store.name)
        await run()
        assert (await Runs().get("order")).status == "finished"
        await Runs().prune([])  # This finishes the killed deletion, which must spare the newer attempt.
        assert (await Runs().get("order")).status == "finished"

        os.environ[VARIABLES[kind]] = str(store)
        await delete()
        assert leftovers(kind, store) == leftovers(kind, whole), number
    assert number > 3


@pytest.mark.parametrize(
    ("kind", "stride"),
    [
        ("sqlite", 5),
        pytest.param("sqlite", 1, marks=pytest.mark.exhaustive),
        pytest.param("objects", 7, marks=pytest.mark.exhaustive),
        pytest.param("objects", 1, marks=pytest.mark.slow),
    ],
)
async def test_killed_erasure_is_finished_by_the_next(tmp_path, kind, stride):
    def contents(store):
        files = [file for file in store.rglob("*") if file.is_file()]
        return b"".join(zlib.decompress(f.read_bytes()) if "blob-" in f.name else f.read_bytes() for f in files)

    os.environ[VARIABLES[kind]] = str(original := tmp_path / "original")
    secret, labels = S.set(**{"user:card": "swordfish " * 4000}), {"customer": "ann"}
    await secret.run(run_id="ann", memory_key="team")
    await secret.run(run_id="ann", memory_key="team", labels=labels)  # So only its log leads to its exchange.
    await S.set(**{"user:n": 1}).run(run_id="reader", memory_key="team")
    exported = await Runs().export("reader")
    await Runs().delete("reader")
    await Runs().import_(exported)
    for number in itertools.count(stride // 2, stride):
        os.environ[VARIABLES[kind]] = str(store := shutil.copytree(original, tmp_path / str(number)))
        async with killed_at(number) as killed:
            await Runs().erase(labels=labels)
        await Runs().erase(labels=labels)
        assert b"swordfish" not in contents(store), number
        assert [(run.id, run.output) for run in await Runs().list()] == [("reader", {"user:n": 1})]
        assert not [name for name in map(str, leftovers(kind, store)) if "erasures" in name or "clean-ups" in name]
        if not killed:
            break
    assert number > stride // 2
