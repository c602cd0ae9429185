"""The check that users run against their own backend, here against the stand-in."""

import asyncio
import contextlib
import re
import sys

import pytest
from connectrpc.code import Code
from connectrpc.errors import ConnectError

from flyteplugins.agents.core._journal.bucket import Bucket


class Check:
    def __init__(self, cluster):
        self.backend, self.folder = cluster.backend, cluster.world.folder
        self.store = Bucket(f"{self.backend.store}/mine")

    async def run(self, *options, source=("--image", "example.com/agents:1"), **variables):
        command = [sys.executable, "-m", "flyteplugins.agents.core.check", "--store", self.store.url, *source, *options]
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=self.folder,
            env=self.backend.client_environment | variables,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        try:
            self.output = (await process.communicate())[0].decode()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        print(self.output)
        assert "Traceback" not in self.output
        return process.returncode

    def lines(self, verdict):
        return sorted(re.findall(rf"^{verdict} +([\w-]+): (.*)", self.output, re.MULTILINE))

    async def objects(self):
        return await Bucket(self.backend.store).names("mine")

    @property
    def phases(self):
        return sorted(run.phase for run in self.backend.runs.created.values())


@pytest.fixture
def check(cluster):
    return Check(cluster)


@pytest.mark.timeout(400)
async def test_everything_holds_and_only_the_checks_records_are_deleted(check):
    await check.store.create("runs/of-the-user", b"Kept.")
    assert await check.run("--timeout", "300") == 0
    assert [name for name, _ in check.lines("held")] == ["approval", "approval", "cancel", "lost-child", "lost-parent"]
    assert check.phases == ["ABORTED", *["SUCCEEDED"] * 4]
    assert all(name in check.output.partition("Left in Flyte")[2] for name in check.backend.runs.created)
    assert [pod.process.returncode for pod in check.backend.pods.started].count(137) == 2
    assert len(check.backend.actions("pay_and_die")[0].pods) == 2
    assert (await check.objects(), check.backend.live_workers) == (["runs/of-the-user"], [])
    assert check.backend.invalid_requests == []


@pytest.mark.timeout(400)
async def test_each_scenario_fails_where_its_promise_is_broken(check, monkeypatch):
    """The store loses records whenever a pod is lost, and the backend refuses a second run and an abort."""
    backend, start = check.backend, check.backend.pods.start

    async def start_after_losses(name, arguments, variables):
        store, lost = Bucket(variables["FLYTE_AGENTS_STORE"]), []
        if "lost" in name and any(
            pod.environment["HOSTNAME"].partition("-")[2] == name for pod in backend.pods.started
        ):
            if "lost-child" in name:
                lost = [f"tasks/{path}" for path in await store.names("tasks") if path.endswith("-used")]
            else:
                objects = await store.read("runs", await store.names("runs"))
                logs = {path.partition("/")[0] for path, content in objects.items() if b'"die_once"' in content}
                logs &= {path.partition("/")[0] for path, content in objects.items() if b"lost-parent" in content}
                lost = [f"runs/{path}" for path in objects if path.partition("/")[0] in logs]
            assert lost
        await store.delete("", lost)
        return await start(name, arguments, variables)

    async def refuse_a_second_run(request):
        if "approval" in request.run_id.name and any("approval" in name for name in backend.runs.created):
            raise ConnectError(Code.PERMISSION_DENIED, "The quota is used up.")

    def refuse_an_abort(key, delete=backend.service.delete):
        if key[1] == "a0":
            raise ConnectError(Code.PERMISSION_DENIED, "Nobody may abort a run.")
        return delete(key)

    monkeypatch.setattr(backend.pods, "start", start_after_losses)
    monkeypatch.setattr(backend.service, "delete", refuse_an_abort)
    backend.runs.before_create = refuse_a_second_run
    assert await check.run("--timeout", "300") == 1
    failures = dict(check.lines("FAILED"))
    assert "`look_up` ran 2 times, not 1." in failures["lost-parent"]
    assert "'pay_and_die': 2" in failures["lost-child"]
    assert "The quota is used up." in failures["approval"]
    assert "should have aborted" in failures["cancel"]
    assert [name for name, _ in check.lines("held")] == ["approval"]
    assert f"Left in the store: {check.store.url}/check-" in check.output
    assert await check.objects()


async def test_time_limit_ends_the_check_and_aborts_its_runs(check):
    check.backend.executor.max_roots = 0
    assert await check.run("--timeout", "15") == 1
    assert [line.startswith("The time limit passed") for _, line in check.lines("FAILED")] == [True] * 4
    assert (check.phases, check.lines("held")) == (["ABORTED"] * 4, [])


async def test_check_that_cannot_begin_names_the_cause_and_launches_nothing(check):
    assert await check.run(source=["--wheels", "absent"]) == 1
    assert "absent has 0 wheels" in check.output
    (empty := check.folder / "empty.yaml").write_text("task: {project: shop, domain: test}")
    assert await check.run(FLYTECTL_CONFIG=str(empty)) == 1
    assert "needs a Flyte backend" in check.output
    assert await check.run("--store", str(empty)) == 1
    assert f"The store cannot be used at {empty}" in check.output
    assert check.backend.runs.requests == []
