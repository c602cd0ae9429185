"""Agents in a Flyte app, whose replicas share a store and no disk."""

import asyncio
import contextlib
import importlib.util
import json
import re
import shutil
import sys
import tarfile
import uuid
from pathlib import Path

import httpx
import pytest
from cluster import objects
from cluster.backend import SCOPE
from flyte._internal.runtime.task_serde import translate_task_to_wire
from flyte.app._runtime.app_serde import translate_app_env_to_idl
from flyte.models import CodeBundle, SerializationContext
from flyteidl2.task import task_definition_pb2

from flyteplugins.agents.core import Runs
from flyteplugins.agents.core._journal.database import FILE_NAME
from flyteplugins.agents.core.testing import Hangup
from flyteplugins.agents.core.testing._world import calling

ADDRESS = re.compile(r"Uvicorn running on (http://127.0.0.1:\d+) ")


async def deployed(cluster, monkeypatch):
    """Deploy the app's task, and return the app's container. The code is uploaded, and the wheels are not."""
    (laptop := cluster.world.folder / "laptop").joinpath("wheels").mkdir(parents=True)
    for name in ("core", "openai"):
        (laptop / f"wheels/flyteplugins_agents_{name}-0.1.0-py3-none-any.whl").touch()
    source = Path(shutil.copy(Path(__file__).with_name("desk_app.py"), laptop))
    with tarfile.open(archive := laptop / "code.tar.gz", "w:gz") as bundle:
        bundle.add(source, source.name)
    await objects.write(uploaded := f"{cluster.backend.store}/{archive.name}", archive.read_bytes())
    spec = importlib.util.spec_from_file_location("desk_app", source)
    monkeypatch.setitem(sys.modules, "desk_app", module := importlib.util.module_from_spec(spec))
    with contextlib.chdir(laptop):
        spec.loader.exec_module(module)
        code = CodeBundle(tgz=uploaded, computed_version="v1")
        context = SerializationContext(version="v1", root_dir=laptop, code_bundle=code, **SCOPE)
        task = task_definition_pb2.TaskIdentifier(name=module.support.name, version="v1", **SCOPE)
        cluster.backend.tasks.add(task, translate_task_to_wire(module.support, context))
        return (await translate_app_env_to_idl.aio(module.desk, context)).spec.container


@pytest.fixture
async def replica(cluster, monkeypatch):
    """Starts a pod of the app, and gives an HTTP client that has it as `pod`."""
    container = await deployed(cluster, monkeypatch)
    assert container.command[0] == "fserve"

    async def start(*, raw_data_path=None, **env_vars):
        # As in app/internal/k8s/app_client.go: the cluster's defaults, the app's own variables, and its project and
        # domain. That backend names no organisation, and leaves `{{.rawOutputDataPrefix}}` as it is.
        variables = {
            **{name: value for name, value in cluster.backend.pod_variables.items() if name != "_U_ORG_NAME"},
            **{variable.key: variable.value for variable in container.env},
            **env_vars,
            "INTERNAL_APP_ENDPOINT_PATTERN": "http://{app_fqdn}-shop-test.flyte.svc.cluster.local",
            "FLYTE_AGENTS_HOME": "",  # The test's own process has one, and a user's image has none.
        }
        filled = {"{{.rawOutputDataPrefix}}": raw_data_path} if raw_data_path else {}
        arguments = [filled.get(argument, argument) for argument in [*container.command[1:], *container.args]]
        pod = await cluster.backend.pods.start("desk", ["-m", "flyte._bin.serve", *arguments], variables)
        await cluster.until(lambda: ADDRESS.search(pod.log.read_text()) or pod.process.returncode is not None)
        address = ADDRESS.search(pod.log.read_text())
        assert address, pod.log.read_text()
        client = await stack.enter_async_context(httpx.AsyncClient(base_url=address[1], timeout=120))
        client.pod = pod
        return client

    async with contextlib.AsyncExitStack() as stack:
        yield start
    assert not [*cluster.world.folder.rglob(FILE_NAME)]


async def test_run_is_watched_approved_and_resumed_through_another_replica(cluster, replica):
    world, run = cluster.world, {"run_id": "ticket-7"}
    world.script = calling("lookup", "refund", "lookup")
    store = f"{cluster.backend.store}/agents"
    first, second = await asyncio.gather(*(replica(FLYTE_AGENTS_STORE=store) for _ in range(2)))

    def kill_after_the_refund(_):
        if world.steps == 4:
            world.before_step = lambda _: None
            first.pod.kill()
            raise Hangup

    world.before_step, seen = kill_after_the_refund, []
    asking = asyncio.ensure_future(first.post("/ask", params=run))
    await cluster.until(lambda: world.ran or asking.done())
    async with second.stream("GET", "/events", params=run) as events:
        async for event in (json.loads(line) async for line in events.aiter_lines()):
            seen.append((event["type"], event["path"]))
            if event["type"] == "approval_request":
                assert world.ran == ["lookup"]
                assert (await second.post("/approve", params=run)).json() == "refund"
                with pytest.raises(httpx.TransportError):
                    await asking
                assert (await second.post("/ask", params=run)).json() == world.provider.answered[-1].reply.text
    assert world.ran == ["lookup", "refund", "lookup"]
    assert [execution.pid for execution in world.executions] == [app.pod.process.pid for app in (first, first, second)]
    assert (len(world.provider.answered), world.provider.refused) == (4, [])
    assert [path for kind, path in seen if kind == "tool_end"] == [f"turn-{n}/call-1" for n in (1, 2, 3)]
    assert seen[-1] == ("agent_end", "")


async def test_job_that_one_replica_launches_is_approved_and_launched_again_by_another(cluster, replica):
    world, backend, run = cluster.world, cluster.backend, {"run_id": "ticket-7"}
    world.script, store = calling("lookup", "refund"), f"{backend.store}/agents"
    first, second = await asyncio.gather(*(replica(FLYTE_AGENTS_STORE=store, DESK_LAUNCHES_JOBS="1") for _ in range(2)))
    assert (await first.post("/start", params=run)).json() == "ticket-7"
    first.pod.kill()
    await cluster.until(lambda: backend.runs.created)
    (waiting,) = backend.runs.created.values()
    await waiting.output()
    assert (world.ran, backend.live_workers, backend.actions("approve")) == (["lookup"], [], [])
    assert (await second.post("/approve", params=run)).json() == "refund"
    assert await Runs(store).result("ticket-7", timeout=120) == world.provider.answered[-1].reply.text
    assert (world.ran, len(world.provider.answered), len(backend.runs.created)) == (["lookup", "refund"], 3, 2)
    assert [execution.pid for execution in world.executions] == [worker.pid for worker in cluster.workers("support")]


async def test_app_uses_the_store_of_its_tasks_if_the_backend_gives_a_raw_data_path(cluster, replica, s3):
    if not s3:
        pytest.skip("An app derives its store only from a bucket.")
    cluster.world.script, run_id = calling("lookup"), uuid.uuid4().hex
    app = await replica(raw_data_path=f"{cluster.backend.store}/raw/desk")
    answer = (await app.post("/ask", params={"run_id": run_id})).json()
    assert answer == cluster.world.provider.answered[-1].reply.text
    assert await Runs(cluster.shared_store).result(run_id, timeout=0) == answer


async def test_app_without_a_store_names_the_variable_and_still_runs_what_is_not_stored(cluster, replica):
    world, app = cluster.world, await replica()
    world.script = calling("lookup")
    for path in ("/ask", "/approve"):
        error = (await app.post(path, params={"run_id": "ticket-7"})).json()
        assert (error.startswith("ConfigError"), "FLYTE_AGENTS_STORE" in error, world.steps) == (True, True, 0)
    assert ((await app.post("/ask")).json(), world.ran) == (world.provider.answered[-1].reply.text, ["lookup"])
