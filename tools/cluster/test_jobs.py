"""A job that is a Flyte task runs as Flyte runs, which a launcher starts."""

import asyncio
import contextlib
import importlib
import os
import shutil
import socket
import sys
from pathlib import Path
from unittest import mock

import flyte
import pytest
from cluster.test_cluster import holding, paid
from connectrpc.code import Code
from connectrpc.errors import ConnectError

from flyteplugins.agents.core import (
    Budget,
    ConfigError,
    JournalError,
    LaunchError,
    RunCancelledError,
    RunFailedError,
    Runs,
    Worker,
)
from flyteplugins.agents.core._worker import launcher
from flyteplugins.agents.core.testing._suite.base import once
from flyteplugins.agents.core.testing._world import calling

PATIENCE = 200


@pytest.fixture
def jobs(cluster, monkeypatch):
    """The module of the jobs. This process has their store, but is not connected to the backend."""
    shutil.copy(Path(__file__).with_name("shop_jobs.py"), cluster.world.folder)
    monkeypatch.syspath_prepend(cluster.world.folder)
    monkeypatch.setattr(launcher, "_SECONDS_BETWEEN_LOOKS", 1)
    os.environ["FLYTE_AGENTS_STORE"] = f"{cluster.backend.store}/agents"
    with mock.patch("flyte._initialize._init_config", None):
        yield importlib.import_module("shop_jobs")
    del sys.modules["shop_jobs"]


@pytest.fixture
async def connected(cluster, jobs):
    await flyte.init_from_config.aio(cluster.backend.client_environment["FLYTECTL_CONFIG"])
    for task in (jobs.ticket, jobs.count, jobs.manage):
        cluster.backend.deploy(task)
    return jobs


def flyte_runs(cluster):
    return list(cluster.backend.runs.created.values())


def phases(cluster):
    return [run.phase for run in flyte_runs(cluster)]


@pytest.mark.parametrize("sdk", ["openai", "claude", "pydanticai", "adk"])
async def test_job_waits_with_no_pod_and_a_new_flyte_run_finishes_it(cluster, connected):
    world, runs, worker = cluster.world, Runs(), Worker([connected.ticket], suspend_after=0)
    world.script = calling("lookup", "refund")
    await worker.run_due()
    await runs.start(connected.ticket, {"tools": ["lookup", "gated"]}, run_id="Ticket #42")
    output = await flyte_runs(cluster)[0].output()
    (wait,) = await runs.waits()
    assert f"suspended, and waits for approval {wait.id}" in output
    await worker.run_due()
    assert (phases(cluster), cluster.backend.live_workers, world.ran) == (["SUCCEEDED"], [], ["lookup"])
    assert ((await runs.get("Ticket #42")).status, cluster.backend.actions("approve")) == ("waiting", [])

    await runs.approve(wait.id)
    await worker.run_due()
    _, second = flyte_runs(cluster)
    assert await second.output() == await runs.result("Ticket #42") == world.provider.answered[-1].reply.text
    assert (world.ran, paid(cluster), world.provider.refused) == (["lookup", "refund"], 3, [])
    assert world.executions[-1].pid == cluster.workers("refund")[0].pid
    assert (await runs.get("Ticket #42")).flyte_run == second.name


async def test_wait_inside_a_tools_task_keeps_no_pod_either(cluster, connected):
    world, runs, worker = cluster.world, Runs(), Worker([connected.escalate], suspend_after=0)
    outer, inner = once("consult"), calling("lookup", "refund")
    world.script = lambda conversation: (inner if conversation.prompts == ["Inner."] else outer)(conversation)
    cluster.backend.deploy(connected.escalate)
    await worker.run_due()
    await runs.start(connected.escalate, {}, run_id="t")
    output = await flyte_runs(cluster)[0].output()
    (wait,) = await runs.waits()
    assert (f"waits for approval {wait.id}" in output, cluster.backend.live_workers) == (True, [])
    assert ((await runs.get("t")).status, wait.run_id, world.ran) == ("waiting", "t", ["lookup"])

    await runs.approve(wait.id)
    await worker.run_due()
    await runs.result("t", timeout=PATIENCE)
    assert (world.ran, paid(cluster), len(flyte_runs(cluster))) == (["lookup", "refund"], 5, 2)
    assert world.last.results[0].text.startswith("All done")


@pytest.mark.timeout(900)
async def test_two_launchers_start_each_job_once_although_one_is_killed(cluster, jobs):
    backend, runs, numbers = cluster.backend, Runs(), range(50)
    backend.deploy(jobs.count)
    backend.executor.max_roots = 3
    for number in numbers:
        await runs.start(jobs.count, {"number": number}, run_id=f"job-{number}")
    both_are_asking, is_killed = asyncio.Event(), asyncio.Event()

    async def before_create(_):
        number = len(backend.runs.requests)
        if number > 4:  # The first launcher has only four places.
            both_are_asking.set()
        await both_are_asking.wait()
        if number <= 2:  # These have their records, and their launcher dies before they reach the backend.
            await is_killed.wait()
            raise ConnectError(Code.CANCELED, "The client has gone.")

    async def start_launcher(name):
        command = ("agents", "work", "--launch", "--concurrency=4", "shop_jobs.py:count")
        variables = backend.client_environment | {"FLYTE_AGENTS_STORE": os.environ["FLYTE_AGENTS_STORE"]}
        return await backend.pods.start(name, [str(Path(sys.executable).with_name("flyte")), *command], variables)

    backend.runs.before_create = before_create
    first = await start_launcher("first")
    await cluster.until(lambda: len(backend.runs.requests) == 4)
    await start_launcher("second")
    await cluster.until(lambda: len(backend.runs.created) >= 25)
    first.kill()
    await first.process.wait()
    is_killed.set()
    assert [await runs.result(f"job-{number}", timeout=PATIENCE * 3) for number in numbers] == list(numbers)
    assert sorted(execution.args["number"] for execution in cluster.world.executions) == list(numbers)
    assert (len(backend.runs.created), len(cluster.workers("count"))) == (50, 50)
    assert {request.run_id.name for request in backend.runs.requests} == backend.runs.created.keys()


@pytest.mark.parametrize("client", ["connected", "with only the store"])
async def test_cancelling_aborts_the_flyte_run_and_its_children(cluster, connected, client):
    cluster.world.script, (arrived, released) = once("pay", {"order": "7"}), holding(cluster, "pay")
    await (runs := Runs()).start(connected.ticket, {"tools": ["pay"]}, run_id="t")
    await cluster.until(arrived.is_set)
    with contextlib.nullcontext() if client == "connected" else mock.patch("flyte._initialize._init_config", None):
        await runs.cancel("t")
    await cluster.until(lambda: not cluster.backend.live_workers)
    await Worker([connected.ticket]).run_due()
    assert (phases(cluster), cluster.world.ran) == (["ABORTED"], ["cancelled"])
    released.set()
    with pytest.raises(RunCancelledError):
        await runs.result("t")


async def test_refused_abort_is_named_and_tried_again(cluster, connected):
    runs, worker, refusal = Runs(), Worker([connected.count]), ConnectError(Code.PERMISSION_DENIED, "Not allowed.")
    cluster.backend.executor.max_roots = 0
    await runs.start(connected.count, {"number": 7}, run_id="t")
    with mock.patch.object(cluster.backend.service, "delete", side_effect=refusal):
        await runs.cancel("t")
        with pytest.raises(LaunchError, match=r"'t' is cancelled, but its Flyte run is not aborted yet.*Not allowed"):
            await worker.run_due()
    await worker.run_due()
    assert phases(cluster) == ["ABORTED"]


async def test_job_goes_on_through_lost_pods_and_waits_for_an_unknown_outcome(cluster, connected):
    world, runs = cluster.world, Runs()
    world.script, (arrived, released) = calling("lookup", "pay"), holding(cluster, "pay")
    await runs.start(connected.ticket, {"tools": ["lookup", "unsafe"]}, run_id="t")
    await cluster.until(arrived.is_set)
    cluster.kill("ticket")
    cluster.kill("pay")
    released.set()
    assert "waits for outcome" in await flyte_runs(cluster)[0].output()
    (wait,) = await runs.waits()
    await runs.resolve(wait.id, result="paid by hand")
    await Worker([connected.ticket]).run_due()
    await runs.result("t", timeout=PATIENCE)
    assert (world.ran, paid(cluster), world.last.results[-1].text) == (["lookup", "pay"], 3, "paid by hand")
    assert (len(flyte_runs(cluster)), len(cluster.workers("ticket")), len(cluster.workers("pay"))) == (2, 3, 2)


async def test_evicted_pod_lets_its_running_tool_finish(cluster, connected):
    cluster.world.script, (arrived, released) = calling("lookup"), holding(cluster, "lookup")
    await (runs := Runs()).start(connected.ticket, {"tools": ["lookup"]}, run_id="t")
    await cluster.until(arrived.is_set)
    cluster.pods("ticket")[0].evict()
    released.set()
    await runs.result("t", timeout=PATIENCE)
    assert (cluster.world.ran, paid(cluster), len(flyte_runs(cluster))) == (["lookup"], 2, 1)


async def test_flyte_run_that_dies_is_launched_again_but_not_for_ever(cluster, connected):
    runs, backend = Runs(), cluster.backend
    backend.executor.max_restarts = 0
    (broken := cluster.world.folder / "shop_jobs.py").rename(kept := broken.with_suffix(".kept"))
    async with Worker([connected.count], max_attempts=2):
        await runs.start(connected.count, {"number": 7}, run_id="t")
        with pytest.raises(RunFailedError, match=r"Its Flyte run job-t-\w+ ended as failed: The pod ended with 1\."):
            await runs.result("t", timeout=PATIENCE)
        assert (phases(cluster), cluster.world.ran) == (["FAILED"] * 2, [])

        kept.rename(broken)
        backend.executor.max_roots = 0
        await runs.retry("t")
        await cluster.until(lambda: len(flyte_runs(cluster)) == 3)
        await backend.abort(flyte_runs(cluster)[-1].name, "Not now.")
        with pytest.raises(RunFailedError, match=r"ended as aborted: Not now\."):
            await runs.result("t", timeout=PATIENCE)
    backend.executor.max_roots = None
    await runs.retry("t")
    assert (await runs.result("t", timeout=PATIENCE), cluster.world.ran) == (7, ["count"])


async def test_tasks_that_a_job_calls_count_in_its_budget_and_repeat_nothing(cluster, connected):
    world, runs, worker = cluster.world, Runs(), Worker([connected.manage], suspend_after=0)
    world.script = calling("lookup")
    await worker.run_due()
    await runs.start(connected.manage, {}, run_id="t", budget=Budget(turns=1))
    with pytest.raises(Exception, match="1 of 1 turn"):
        await flyte_runs(cluster)[0].output()
    assert (paid(cluster), (await runs.get("t")).error) == (1, "BudgetExceededError")
    await runs.retry("t", budget=Budget(turns=2))
    await flyte_runs(cluster)[1].output()
    await runs.answer((await runs.waits())[0].id, "No.")
    await worker.run_due()
    assert await runs.result("t", timeout=PATIENCE) == f"{world.provider.answered[-1].reply.text} No."
    assert (world.ran, paid(cluster), (await runs.get("t")).usage.requests) == (["count", "lookup"], 2, 2)


async def test_job_that_cannot_be_launched_stays_queued(cluster, jobs):
    backend, runs, worker = cluster.backend, Runs(), Worker([jobs.count])
    await flyte.init_from_config.aio(backend.client_environment["FLYTECTL_CONFIG"])
    with pytest.raises(LaunchError, match=r"`jobs.count` is not deployed in project 'shop'") as failed:
        await runs.start(jobs.count, {"number": 7})

    async def refuse(_):
        raise ConnectError(Code.PERMISSION_DENIED, "The project is over its quota.")

    backend.deploy(jobs.count)
    backend.runs.before_create = refuse
    with pytest.raises(LaunchError, match="over its quota"):
        await worker.run_due()
    assert ((await runs.get(failed.value.run_id)).status, flyte_runs(cluster)) == ("queued", [])

    backend.runs.before_create = None
    await worker.run_due()
    assert (await runs.result(failed.value.run_id, timeout=PATIENCE), len(flyte_runs(cluster))) == (7, 1)


async def test_store_that_pods_cannot_reach_is_refused(cluster, connected):
    del os.environ["FLYTE_AGENTS_STORE"]
    with pytest.raises(ConfigError, match="FLYTE_AGENTS_STORE"):
        await Runs().start(connected.count, {"number": 7})
    with socket.create_server(("127.0.0.1", 0)) as unused:
        endpoint = f"http://127.0.0.1:{unused.getsockname()[1]}"
    storage = flyte.storage.S3(endpoint=endpoint, access_key_id="dummy", secret_access_key="dummy", retries=0)
    await flyte.init_from_config.aio(cluster.backend.client_environment["FLYTECTL_CONFIG"], storage=storage)
    with pytest.raises(JournalError, match="s3://down/agents"):
        await Runs("s3://down/agents").start(connected.count, {"number": 7})
    assert cluster.backend.runs.requests == []
