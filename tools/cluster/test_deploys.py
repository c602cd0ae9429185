"""A job goes on with the right records, and in the right place, when its deployment changes."""

import dataclasses
import itertools
from unittest import mock

import flyte
import pytest
from cluster.test_cluster import paid
from cluster.test_jobs import PATIENCE, connected, flyte_runs, jobs  # noqa: F401 - fixtures

from flyteplugins.agents.core import RunFailedError, Runs, Worker
from flyteplugins.agents.core._journal import launches
from flyteplugins.agents.core.testing._world import calling


async def test_agents_in_a_called_task_repeat_nothing_after_the_task_is_mended(cluster, connected):  # noqa: F811
    world, runs, source = cluster.world, Runs(), cluster.world.folder / "shop_jobs.py"
    world.script = calling("lookup")
    cluster.backend.deploy(connected.twice)
    await runs.start(connected.twice, {}, run_id="t")
    with pytest.raises(RunFailedError, match="A bug"):
        await runs.result("t", timeout=PATIENCE)
    assert (world.ran, paid(cluster)) == (["lookup"], 2)

    source.write_text(source.read_text().replace('raise ValueError(f"A bug after {answer}")', "return answer"))
    cluster.backend.deploy(connected.twice, "v2")
    await runs.retry("t")
    await runs.result("t", timeout=PATIENCE)
    assert (world.ran, paid(cluster)) == (["lookup"] * 2, 4)  # Only the second call is new.


async def fail_without_a_pod(cluster, job):
    """Have a job fail, as when its Flyte run is aborted while it is queued."""
    cluster.backend.executor.max_roots = 0
    await Runs().start(job, {"number": 7}, run_id="t")
    await cluster.backend.abort(flyte_runs(cluster)[0].name, "Not now.")
    await Worker([job]).run_due()
    assert (await Runs().get("t")).status == "failed"


async def test_job_stays_in_its_domain_when_a_client_of_another_launches_it(cluster, connected):  # noqa: F811
    await fail_without_a_pod(cluster, connected.count)
    await flyte.init_from_config.aio(cluster.backend.client_environment["FLYTECTL_CONFIG"], domain="development")
    await Runs().retry("t")
    assert [request.run_id.domain for request in cluster.backend.runs.requests] == ["test", "test"]


async def test_retry_launches_a_job_whose_pod_is_still_ending(cluster, connected):  # noqa: F811
    await fail_without_a_pod(cluster, connected.count)
    looks, latest = itertools.count(), launches.latest

    async def not_ended_at_first(*arguments):
        found = await latest(*arguments)
        return found if next(looks) > 2 else dataclasses.replace(found, has_ended=False)

    with mock.patch.object(launches, "latest", not_ended_at_first):
        await Runs().retry("t")
    assert len(flyte_runs(cluster)) == 2
