"""The stand-in backend is as awkward as the other tests assume."""

import asyncio

import pytest
from cluster.backend import SCOPE
from cluster.runs import RunFailedError
from connectrpc.code import Code
from connectrpc.errors import ConnectError
from flyteidl2.actions.actions_service_connect import ActionsServiceClient
from flyteidl2.actions.actions_service_pb2 import EnqueueRequest


async def test_request_that_breaks_its_protos_rules_is_refused(cluster):
    action = {"action_id": {"name": "ask", "run": {"name": "run", **SCOPE}}, "condition": {"prompt": "x" * 4097}}
    async with ActionsServiceClient(f"http://{cluster.backend.endpoint}") as client:
        with pytest.raises(ConnectError) as refused:
            await client.enqueue(EnqueueRequest(action=action))
    assert refused.value.code == Code.INVALID_ARGUMENT
    assert "action.condition.prompt" in cluster.backend.invalid_requests[0]


async def test_name_of_a_run_starts_its_task_again_only_once_it_is_forgotten(cluster):
    backend, task = cluster.backend, cluster.shop.double
    assert await asyncio.gather(*(backend.run(task, "run", text="a") for _ in range(2))) == ["aa", "aa"]
    assert cluster.world.ran == ["double"]
    backend.service.forget_finished()
    await backend.run(task, "run", text="a")
    await backend.actions("double")[1].ended.wait()
    assert cluster.world.ran == ["double", "double"]


async def test_cached_output_serves_another_run(cluster):
    task = cluster.shop.double.override(cache="auto")
    assert [await cluster.backend.run(task, name, text="a") for name in ("first", "second")] == ["aa", "aa"]
    assert cluster.world.ran == ["double"]


async def test_evicted_pod_starts_again_on_an_empty_disk_without_retries(cluster):
    def evict(pod):
        (pod.folder / "left-behind").touch()
        pod.evict()

    cluster.kill_after("double", evict)
    assert await cluster.backend.run(cluster.shop.double, "run", text="a") == "aa"
    first, second = cluster.pods("double")
    assert [pod.environment["FLYTE_ATTEMPT_NUMBER"] for pod in (first, second)] == ["0", "0"]
    assert not (second.folder / "left-behind").exists()
    probe = await cluster.backend.pods.start("probe", ["-c", "import socket; print(socket.gethostname())"], {})
    await probe.process.wait()
    assert probe.log.read_text() == "3-probe\n"


async def test_run_beyond_the_limit_stays_queued_until_it_is_aborted(cluster):
    backend = cluster.backend
    backend.executor.max_roots = 0
    running = asyncio.ensure_future(backend.run(cluster.shop.double, "run", text="a"))
    await cluster.until(lambda: backend.runs.created)
    assert backend.runs.created["run"].phase == "QUEUED"
    await backend.abort("run", "Not needed.")
    with pytest.raises(RunFailedError, match="ABORTED: Not needed"):
        await running
    assert backend.pods.started == []
