"""The records of a job's Flyte runs, as processes without a backend see them."""

from unittest import mock

import flyte
import pytest

from flyteplugins.agents.core import LaunchError, Runs, Worker
from flyteplugins.agents.core._cli.jobs import _work_once
from flyteplugins.agents.core._flyte.backend import FlyteRun
from flyteplugins.agents.core._inspect import launching
from flyteplugins.agents.core._journal import launches
from flyteplugins.agents.core._journal.choice import store_at
from flyteplugins.agents.core._worker import worker

env = flyte.TaskEnvironment("launches", image="unused")
paid = []


@env.task
async def pay() -> None:
    paid.append(1)


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("FLYTE_AGENTS_STORE", url := str(tmp_path / "store"))
    return store_at(url).records


def launch(number):
    run = FlyteRun(org="acme", project="shop", domain="test", name=f"job-{number}")
    return launches.Launch(number=number, task=pay.name, run=run, time=0)


async def test_worker_without_a_backend_leaves_a_job_that_flyte_runs(records):
    runs = Runs()
    for run_id in ("on-flyte", "local"):
        await runs.start(pay, {}, run_id=run_id)
    await launches.create(records, "on-flyte", launch(1))
    with pytest.raises(LaunchError, match=r"'on-flyte'.*not connected.*--launch"):
        await Worker([pay]).run_due()
    assert (paid, (await runs.get("on-flyte")).status, (await runs.get("local")).status) == ([1], "queued", "finished")


async def test_once_says_that_it_has_launched_a_job(records, monkeypatch, capsys):
    await Runs().start(pay, {}, run_id="t")
    monkeypatch.setattr(worker, "task_to_launch", lambda *_: pay.name)
    monkeypatch.setattr(launching, "launch", started := mock.AsyncMock())
    await _work_once(Worker([pay]))
    assert (capsys.readouterr().out, started.await_count) == ("Launched job t on Flyte.\n", 1)


async def test_mark_that_a_killed_deletion_has_left_does_not_hide_a_new_launch(records):
    await launches.end(records, "t", launch(2))
    await launches.create(records, "t", launch(1))
    assert await launches.latest(records, "t") == launch(1)
