"""Filtering runs and finding one by its id do not make SQLite walk the whole store."""

import contextlib
import sqlite3

import pytest

from flyteplugins.agents.core import ConfigError, Runs
from flyteplugins.agents.core._journal import sqlite_index
from flyteplugins.agents.core._journal.choice import Stores
from flyteplugins.agents.core._journal.protocol import StoredRun
from flyteplugins.agents.core.adapter import RunOptions, open_run
from flyteplugins.agents.core.testing import World


async def record(run_id, ending, tenant):
    options = RunOptions(run_id=run_id, labels={"tenant": tenant, "shop": "teapots"})
    with contextlib.suppress(EOFError):
        async with open_run(sdk="test", name="reader", input="Read.", options=options) as run:
            if ending != "finished":
                raise EOFError
            run.finish("Done.", None)
    if ending == "cancelled":
        await Runs().cancel(run_id)


@pytest.mark.parametrize("status", ["failed", "cancelled"])
@pytest.mark.parametrize("labels", [{}, {"tenant": "a"}, {"shop": "teapots", "tenant": "a"}])
async def test_work_for_a_rare_status_does_not_grow_with_the_finished_runs(status, labels, tmp_path, monkeypatch):
    instructions, real_page = [], sqlite_index.page

    def counted_page(db: sqlite3.Connection, **arguments):
        db.set_progress_handler(lambda: instructions.append(None), 1)
        try:
            return real_page(db, **arguments)
        finally:
            db.set_progress_handler(None, 1)

    monkeypatch.setattr(sqlite_index, "page", counted_page)
    with World(None, tmp_path):
        for ending in ("failed", "cancelled", "finished"):
            for tenant in "ab":
                await record(f"{ending}-{tenant}", ending, tenant)
        store, work = Stores().shared, []
        entries = (await store.read("finished-a")).entries
        for numbers in (range(10), range(10, 500)):
            await store.add([StoredRun(f"copy-{n}", "", entries) for n in numbers])
            instructions.clear()
            found = {run.id for run in await Runs().list(status=status, labels=labels)}
            assert found == {f"{status}-{tenant}" for tenant in labels.get("tenant", "ab")}
            work.append(len(instructions))
    assert 0 < work[1] < 2 * work[0]


async def test_an_id_that_starts_very_many_runs_is_refused_without_counting_them_all(tmp_path):
    with World(None, tmp_path):
        await record("first", "finished", "a")
        store = Stores().shared
        entries = (await store.read("first")).entries
        await store.add([StoredRun(f"copy-{number:04}", "", entries) for number in range(1100)])
        with pytest.raises(ConfigError, match=r"starts copy-0000, .* copy-0004 and at least 1000 more\."):
            await Runs().find("copy-")
        with pytest.raises(ConfigError, match=r"copy-1004 and 95 more\."):
            await Runs().find("copy-1")
