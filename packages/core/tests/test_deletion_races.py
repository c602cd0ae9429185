"""On an object store, a run or a lock that is opened while it is being deleted starts afresh and stays whole."""

import asyncio
import itertools
import os

import pytest

from flyteplugins.agents.core import Runs
from flyteplugins.agents.core._journal import object_folder
from flyteplugins.agents.core._journal.bucket import Bucket
from flyteplugins.agents.core._journal.exclusive import exclusively
from flyteplugins.agents.core._journal.object_folder import RunFolder

LOCK = "\tlock"


@pytest.fixture
async def store(tmp_path):
    """A store with the log of a lock that was taken and let go, but has not been removed yet."""
    store = Runs(str(tmp_path / "store"))._store
    async with store.open(LOCK, ""):
        pass
    return store


async def names(store):
    return (await RunFolder.listed(store._bucket, LOCK)).names


def before(monkeypatch, method, actions):
    """Await the next of `actions` before each call of a method of `Bucket` on the lock's log."""
    original, actions, is_acting = getattr(Bucket, method), iter(actions), False

    async def patched(bucket, path, *arguments):
        nonlocal is_acting
        if object_folder.folder_name(LOCK) in path and not is_acting and (action := next(actions, None)):
            is_acting = True
            await action()
            is_acting = False
        return await original(bucket, path, *arguments)

    monkeypatch.setattr(Bucket, method, patched)


async def test_log_that_shrinks_during_each_of_several_reads_is_not_damaged(store, monkeypatch):
    folder = await RunFolder.listed(store._bucket, LOCK)

    async def begin():
        await folder.create(3, object_folder.seal({"deleted": []}))
        await store._bucket.delete(folder.path, ["000000001"])

    before(monkeypatch, "read", [begin, lambda: store._bucket.delete(folder.path, ["000000002", "000000003"])])
    async with store.open(LOCK, ""):
        assert await names(store) == ["000000001"]


async def test_claim_is_not_added_to_a_log_that_was_deleted_since_it_was_read(store, monkeypatch):
    before(monkeypatch, "create", [lambda: store.remove([LOCK])])
    async with store.open(LOCK, ""):
        assert await names(store) == ["000000001"]


async def test_slow_deletion_takes_nothing_from_the_next_log(store, monkeypatch):
    is_open, is_waiting, looks, original = asyncio.Event(), asyncio.Event(), itertools.count(1), Bucket.names

    async def hold():
        async with store.open(LOCK, ""):
            is_open.set()
            await removing
            return await names(store)

    async def counted(bucket, path):
        if asyncio.current_task() in holding and next(looks) > 3:
            is_waiting.set()
        return await original(bucket, path)

    async def let_the_next_holder_try():
        holding.append(asyncio.ensure_future(hold()))
        waits = [asyncio.ensure_future(event.wait()) for event in (is_open, is_waiting)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()

    holding = []
    monkeypatch.setattr(Bucket, "names", counted)
    before(monkeypatch, "delete", [let_the_next_holder_try])
    await (removing := asyncio.ensure_future(store.remove([LOCK])))
    assert await holding[0] == ["000000001"]


async def test_lock_whose_log_is_damaged_can_be_taken(store):
    await store._bucket.delete((await RunFolder.listed(store._bucket, LOCK)).path, ["000000001"])
    async with exclusively(store, LOCK):
        assert await names(store) == ["000000001"]
    assert await names(store) == []


async def test_log_can_be_started_while_its_empty_folder_is_being_removed(store, monkeypatch):
    await store.remove([LOCK])
    mkdir, refused = os.mkdir, []

    def removed_just_after(path, *arguments):
        if object_folder.folder_name(LOCK) in str(path) and not refused:
            refused.append(path)
            raise FileExistsError(path)
        mkdir(path, *arguments)

    monkeypatch.setattr(os, "mkdir", removed_just_after)
    async with store.open(LOCK, ""):
        assert (await names(store), len(refused)) == (["000000001"], 1)
