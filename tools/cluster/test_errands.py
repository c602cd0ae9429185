"""Conditions, cached tools and folders, with Flyte's real workers."""

import asyncio
import importlib.util
import re
import shlex
import shutil
import sys
import uuid
from pathlib import Path

import pytest
from connectrpc.code import Code
from connectrpc.errors import ConnectError
from flyteidl2.common import phase_pb2

from flyteplugins.agents.core import Runs
from flyteplugins.agents.core.testing import Call
from flyteplugins.agents.core.testing._suite.base import in_turns, once


@pytest.fixture
def errands(cluster, monkeypatch):
    source = shutil.copy(Path(__file__).with_name("errands.py"), cluster.world.folder)
    spec = importlib.util.spec_from_file_location("errands", source)
    monkeypatch.setitem(sys.modules, "errands", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


async def test_long_prompt_is_cut_and_names_the_command_that_shows_the_call(cluster, errands):
    backend, order = cluster.backend, "käse 🧀 " * 1000 + "the end"
    cluster.world.script = once("refund", {"order": order})
    running = asyncio.ensure_future(backend.run(errands.refunds, "run"))
    await cluster.until(lambda: backend.actions("approve") or backend.invalid_requests or running.done())
    assert backend.invalid_requests == []
    (condition,) = backend.actions("approve")
    shown, _, command = condition.spec.condition.prompt.rpartition("flyte agents ")
    assert (shown.startswith('Approve refund({"order":"käse 🧀 '), "the end" in shown) == (True, False)
    assert order in await cluster.world.command(*shlex.split(command))
    backend.answer(condition, True)
    await running
    assert [execution.args for execution in cluster.world.executions] == [{"order": order}]


async def test_condition_that_is_lost_leaves_the_command_to_answer(cluster, errands, monkeypatch):
    world, backend, fates = cluster.world, cluster.backend, ["refused", "failed", "aborted"]
    world.script, add = in_turns(*([Call("refund", {"order": fate})] for fate in fates)), backend.service.add

    def refusing(action):
        if "refused" in action.spec.condition.prompt:
            raise ConnectError(Code.INVALID_ARGUMENT, "This backend has no conditions.")
        return add(action)

    def commands():
        log = "".join(pod.log.read_text() for pod in cluster.pods("refunds"))
        return re.findall(r"cannot be approved in the Flyte UI .*\n +flyte agents (approve .*)\n", log)

    monkeypatch.setattr(backend.service, "add", refusing)
    running = asyncio.ensure_future(backend.run(errands.refunds, "run"))
    for done, fate in enumerate(fates):
        await cluster.until(lambda done=done: len(backend.actions("approve")) == done or running.done())
        if fate == "failed":
            backend.service.publish(backend.actions("approve")[-1], phase_pb2.ACTION_PHASE_FAILED)
        elif fate == "aborted":
            backend.service.delete(backend.actions("approve")[-1].key)
        await cluster.until(lambda done=done: len(commands()) > done or running.done())
        assert (running.done(), len(world.ran)) == (False, done)
        await world.command(*shlex.split(commands()[done]))
    await running
    assert [execution.args["order"] for execution in world.executions] == fates
    assert len(cluster.pods("refunds")) == 1


async def test_wait_that_suspends_opens_no_condition(cluster, errands):
    world, backend, run_id = cluster.world, cluster.backend, uuid.uuid4().hex
    world.script = once("refund", {"order": "7"})
    await Runs(cluster.shared_store).approve(await backend.run(errands.refunds_without_waiting, "a", run_id=run_id))
    assert (backend.actions("approve"), world.ran) == ([], [])
    answer = await backend.run(errands.refunds_without_waiting, "b", run_id=run_id)
    assert (world.ran, [one.reply.text for one in world.provider.answered][1:]) == (["refund"], [answer])


@pytest.mark.parametrize("complaint", ["The warehouse is down.", "It is down. " * 200], ids=["short", "long"])
async def test_cache_keeps_a_result_and_no_error(cluster, errands, complaint):
    world, call = cluster.world, [Call("stock", {"item": "kettle", "complaint": complaint})]
    world.script = in_turns(call, call, call)
    await cluster.backend.run(errands.stocktaking, "run")
    failed, fresh, cached = (result.text for result in world.last.results)
    assert (complaint in failed, fresh, cached) == (True, "12 of kettle", "12 of kettle")
    assert [len(action.pods) for action in cluster.backend.actions("stock") if action.name == "stock"] == [1, 1, 0]


async def test_retry_in_an_empty_pod_gets_its_files_back(cluster, errands):
    world = cluster.world
    world.script = in_turns(*([Call("append", {"line": line})] for line in ("one", "two", "three")))
    cluster.kill_at(3, "coding")  # The second call has written its files, and has not returned.
    files = await cluster.backend.run(errands.coding, "run")
    scripts = {f"bin/{line}*": f"echo {line}" for line in ("one", "two", "three")}
    assert files == {"log.txt": "one\ntwo\nthree\n", **scripts}
    lost, retry = cluster.pods("coding")
    assert (lost.folder / "project/log.txt").read_text() == "one\ntwo\n"
    ran = [(execution.args["line"], execution.pid) for execution in world.executions]
    assert ran == [("one", lost.process.pid), ("two", retry.process.pid), ("three", retry.process.pid)]
    assert len(world.provider.answered) == 4
