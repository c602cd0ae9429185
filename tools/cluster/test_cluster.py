"""The promise, with Flyte's real worker and remote controller in separate processes."""

import asyncio
import json
import re
import signal
import threading
import uuid

import pytest
from cluster.pods import Pod
from cluster.runs import RunFailedError

from flyteplugins.agents.core.testing import Call
from flyteplugins.agents.core.testing._suite.base import echo, in_turns, once
from flyteplugins.agents.core.testing._world import calling

ACME = {"tool_context": {"tenant": "acme"}}


def paid(cluster):
    return len(cluster.world.provider.answered)


def holding(cluster, tool):
    """Holds a tool's first call until the second event is set. The first is set when it arrives."""
    arrived, released = threading.Event(), threading.Event()

    def before(what):
        if what == tool and not arrived.is_set():
            arrived.set()
            released.wait(120)

    cluster.world.before_step = before
    return arrived, released


@pytest.mark.parametrize("traces", ["kept", "forgotten"])
@pytest.mark.parametrize("sdk", ["openai", "claude", "pydanticai", "adk"])
async def test_killed_parent_repeats_nothing(cluster, traces):
    world, backend = cluster.world, cluster.backend
    backend.service.keeps_traces, world.script = traces == "kept", calling("lookup", "refund", "lookup")
    cluster.kill_at(4)
    assert await cluster.run("lookup", "refund") == world.provider.answered[-1].reply.text
    assert (world.ran, paid(cluster), world.provider.refused) == (["lookup", "refund", "lookup"], 4, [])
    (first, second), (child,) = cluster.workers("support"), cluster.workers("refund")
    assert [execution.pid for execution in world.executions] == [first.pid, child.pid, second.pid]
    assert first.returncode == -signal.SIGKILL
    assert (
        "flyteplugins.agents.core.ToolTaskResolver"
        in backend.actions("refund")[0].spec.task.spec.task_template.container.args
    )
    assert [trace.name for trace in backend.service.traces] == ["model_turn"] * 4


async def test_second_of_two_identical_calls_really_runs(cluster):
    cluster.world.script = in_turns(*[[Call("refund", {"order": "7"})]] * 2)
    cluster.kill_at(2)
    await cluster.run("refund")
    assert [result.text for result in cluster.world.last.results] == [f"refund #{n} done: 7" for n in (1, 2)]


@pytest.mark.parametrize("tool", ["pay", "unsafe"])
async def test_child_that_is_running_at_the_crash_is_reattached(cluster, tool):
    cluster.world.script, (arrived, released) = once("pay", {"order": "7"}), holding(cluster, "pay")
    cluster.configure(**ACME)
    running = cluster.run(tool)
    await cluster.until(arrived.is_set)
    cluster.kill()
    await cluster.until(lambda: len(cluster.workers("support")) == 2)
    released.set()
    await running
    (execution,) = cluster.world.executions
    assert (execution.args["tenant"], execution.args["limit"], len(cluster.workers("pay"))) == ("acme", 100.0, 1)
    assert paid(cluster) == 2


@pytest.mark.parametrize(("how", "actions"), [(Pod.kill, 1), (Pod.kill_for_memory, 2)], ids=["lost", "out of memory"])
async def test_killed_child_runs_again_with_the_same_key(cluster, how, actions):
    """Flyte restarts a lost pod by itself. One that ran out of memory fails its parent, whose retry calls it again."""
    cluster.world.script = once("pay", {"order": "7"})
    cluster.configure(**ACME)
    cluster.kill_after("pay", how)
    await cluster.run("pay")
    first, second = cluster.world.executions
    assert (first.args, paid(cluster)) == (second.args, 2)
    assert (len(cluster.backend.actions("pay")), len(cluster.workers("support"))) == (actions, actions)
    assert cluster.world.last.results[0].text.startswith("pay #2 done")


async def lose_unsafe_child(cluster):
    """Returns the command that the failed run suggests, up to its last option."""
    cluster.world.script = once("pay", {"order": "7"})
    cluster.configure(**ACME, run_id=uuid.uuid4().hex)
    cluster.kill_after("pay")
    with pytest.raises(RunFailedError, match="OutcomeUnknownError") as failed:
        await cluster.run("unsafe")
    (child,) = cluster.backend.actions("pay")
    assert (len(child.pods), child.attempt, cluster.world.ran) == (2, 0, ["pay"])
    (command,) = re.findall(r"flyte agents (resolve \w+ --store \S+)", str(failed.value))
    return command.split()


async def test_unsafe_child_that_loses_its_pod_runs_once_and_takes_a_result_by_hand(cluster):
    await cluster.world.command(*await lose_unsafe_child(cluster), "--result", '"paid by hand"')
    await cluster.run("unsafe", name="another-run")
    assert (cluster.world.ran, cluster.world.last.results[0].text, paid(cluster)) == (["pay"], "paid by hand", 2)


async def test_unsafe_child_that_loses_its_pod_runs_again_when_an_operator_says_so(cluster):
    await cluster.world.command(*await lose_unsafe_child(cluster), "--retry")
    await cluster.run("unsafe", name="another-run")
    assert (cluster.world.ran, paid(cluster)) == (["pay", "pay"], 2)
    assert cluster.world.last.results[0].text.startswith("pay #2 done")


async def test_unsafe_child_that_flyte_has_forgotten_gives_its_result(cluster):
    backend, (arrived, released) = cluster.backend, holding(cluster, "pay")
    cluster.world.script = once("pay", {"order": "7"})
    cluster.configure(**ACME)
    running = cluster.run("unsafe")
    await cluster.until(arrived.is_set)
    backend.executor.may_retry.clear()
    cluster.kill()
    released.set()
    await backend.actions("pay")[0].ended.wait()
    backend.service.forget_finished()
    backend.executor.may_retry.set()
    await running
    assert (len(cluster.workers("pay")), cluster.world.ran, paid(cluster)) == (2, ["pay"], 2)
    assert cluster.world.last.results[0].text.startswith("pay #1 done")


async def test_step_is_redone_although_its_trace_is_kept(cluster):
    cluster.world.script = calling("refund")
    cluster.kill_at(2, then=lambda: cluster.configure(instructions="Be brief.", on_drift="rerun"))
    await cluster.run("refund")
    first, second = (execution.args for execution in cluster.world.executions)
    assert first != second
    assert (paid(cluster), len(cluster.backend.service.traces)) == (3, 3)


@pytest.mark.parametrize("sdk", ["pydanticai"])
async def test_turn_of_twenty_mebibytes(cluster):
    text = "twenty bytes of text" * 2**20
    cluster.world.script = once("double", {"text": text})
    cluster.kill_at(2)
    await cluster.run("double")
    assert ([execution.args for execution in cluster.world.executions], paid(cluster)) == ([{"length": len(text)}], 2)
    (result,) = cluster.world.last.results
    assert (result.args == {"text": text}, f"of {2 * len(text):,} characters" in result.text) == (True, True)


@pytest.mark.parametrize("when", ["dead", "restarted"])
async def test_condition_that_is_pending_at_the_crash_is_asked_once(cluster, when):
    backend, cluster.world.script = cluster.backend, once("refund", {"order": "7"})
    running = cluster.run("gated")
    await cluster.until(lambda: backend.actions("approve-refund"))
    backend.executor.may_retry.clear()
    cluster.kill()
    await cluster.workers("support")[0].wait()
    if when == "restarted":
        backend.executor.may_retry.set()
        await cluster.until(lambda: len(cluster.pods("support")) == 2)
        await cluster.until(lambda: "flyte agents approve" in cluster.pods("support")[1].log.read_text())
        await asyncio.sleep(1)
    (condition,) = backend.actions("approve-refund")
    assert (condition.spec.condition.prompt, cluster.world.ran) == ('Approve refund({"order":"7"})?', [])
    backend.answer(condition, True)
    backend.executor.may_retry.set()
    await running
    assert (cluster.world.ran, len(backend.actions("approve")), len(cluster.workers("support"))) == (["refund"], 1, 2)


async def test_denial_by_command_reaches_a_waiting_worker(cluster):
    cluster.world.script, store = once("refund", {"order": "7"}), ("--store", cluster.shared_store)
    cluster.configure(run_id=(run_id := uuid.uuid4().hex))
    running = cluster.run("gated")
    await cluster.until(lambda: cluster.backend.actions("approve-refund"))
    listed = json.loads(await cluster.world.command("approvals", "--json", *store))
    (request,) = [request for request in listed if request["run"] == run_id]
    await cluster.world.command("deny", request["id"], "--reason", "Too late.", *store)
    await running
    assert (cluster.world.ran, "Too late." in cluster.world.last.results[0].text) == ([], True)


async def test_second_worker_takes_over_from_one_that_still_lives(cluster):
    cluster.world.script, (arrived, released) = calling("lookup"), holding(cluster, "model")
    running = cluster.run("lookup")
    await cluster.until(arrived.is_set)
    cluster.backend.actions("support")[0].lost.set()
    await running
    released.set()
    older, newer = cluster.workers("support")
    await older.wait()
    assert [execution.pid for execution in cluster.world.executions] == [newer.pid]
    assert "taken over" in cluster.pods("support")[0].log.read_text()
    assert cluster.backend.actions("support")[0].attempt == 0


async def test_older_of_two_pods_with_one_attempt_number_cannot_take_the_run_back(cluster):
    world, arrived, released = cluster.world, [], [threading.Event(), threading.Event()]

    def hold_the_first_turn_of_each(what):
        if what == "model" and len(arrived) < 2:
            arrived.append(release := released[len(arrived)])
            release.wait(200)

    world.script, world.before_step = calling("lookup"), hold_the_first_turn_of_each
    running = asyncio.ensure_future(cluster.backend.run(cluster.shop.persistent, "run", run_id=uuid.uuid4().hex))
    await cluster.until(lambda: len(arrived) == 1)
    cluster.backend.actions("persistent")[0].lost.set()
    await cluster.until(lambda: len(arrived) == 2)
    older, newer = cluster.pods("persistent")
    released[0].set()
    await older.process.wait()
    released[1].set()
    assert await running == world.provider.answered[-1].reply.text
    assert [pod.environment["FLYTE_ATTEMPT_NUMBER"] for pod in (older, newer)] == ["0", "0"]
    ran = [(execution.tool, execution.pid) for execution in world.executions]
    assert (ran, paid(cluster)) == ([("reopen", older.process.pid), ("lookup", newer.process.pid)], 3)


@pytest.mark.parametrize("found_by", ["relation", "run_id"])
async def test_recovered_run_goes_on_from_its_source(cluster, found_by):
    world, backend, order = cluster.world, cluster.backend, {"order": "7"}
    world.script = in_turns([Call("lookup", order)], [Call("refund", order), Call("charge", order)])
    if found_by == "run_id":
        backend.runs.shows_relation = False
        cluster.configure(run_id=uuid.uuid4().hex)
    backend.executor.may_retry.clear()
    both_act = threading.Barrier(2, action=cluster.kill, timeout=200)
    world.before_step = lambda what: what in ("refund", "charge") and both_act.wait()
    running = cluster.run("lookup", "refund", "charge")
    await cluster.until(lambda: backend.actions("refund"))
    await backend.actions("refund")[0].ended.wait()
    world.before_step = lambda _: None
    await backend.abort("run")
    with pytest.raises(RunFailedError, match="ABORTED"):
        await running

    await cluster.client("rerun", "run", "--recover")
    _, recovered = backend.runs.created.values()
    assert await recovered.output() == world.provider.answered[-1].reply.text
    # `charge` is retry-safe and was cut off, so it runs again. Flyte reuses the child, which had finished.
    assert (sorted(world.ran), paid(cluster)) == (["charge", "charge", "lookup", "refund"], 3)
    assert len({execution.args["key"] for execution in world.executions if execution.tool == "charge"}) == 1
    assert [len(action.pods) for action in backend.actions("refund")] == [1, 0]


async def test_cancellation_reaches_a_running_child(cluster):
    cluster.world.script, (arrived, released) = once("pay", {"order": "7"}), holding(cluster, "pay")
    cluster.configure(**ACME)
    running = cluster.run("pay")
    await cluster.until(arrived.is_set)
    (cluster.world.folder / "cancel").touch()
    assert (await running, await cluster.workers("pay")[0].wait()) == ("cancelled", -signal.SIGTERM)
    assert cluster.world.ran == ["cancelled"]
    released.set()


async def test_memory_holds_across_flyte_runs(cluster):
    cluster.world.script = echo
    cluster.configure(memory_key=uuid.uuid4().hex)
    await asyncio.gather(*(cluster.run(name=prompt, prompt=prompt) for prompt in "ab"))
    await cluster.run(name="c", prompt="c")
    last = cluster.world.last
    assert (sorted(last.prompts), [answer[0] for answer in last.answers]) == (list("abc"), last.prompts[:2])


async def test_agent_in_a_killed_child_resumes(cluster):
    outer, inner = once("delegate"), calling("lookup")
    cluster.world.script = lambda c: (inner if c.prompts == ["Inner."] else outer)(c)
    cluster.kill_at(3, "delegate")
    await cluster.run("delegate")
    assert (cluster.world.ran, paid(cluster), len(cluster.workers("delegate"))) == (["lookup"], 4, 2)


async def test_budget_counts_the_turns_of_a_child(cluster):
    outer, inner, run_id = once("delegate"), calling("lookup"), uuid.uuid4().hex
    cluster.world.script = lambda c: (inner if c.prompts == ["Inner."] else outer)(c)
    for turns in (2, 3):  # The child is stopped, and then its parent.
        cluster.configure(run_id=run_id, budget={"turns": turns})
        with pytest.raises(RunFailedError, match=f"{turns} of {turns} turns"):
            await cluster.run("delegate", name=f"with-{turns}")
        assert (paid(cluster), cluster.world.ran) == (turns, ["lookup"])


async def test_remote_task_is_a_tool(cluster):
    world = cluster.world
    (world.folder / "quote.pb").write_bytes(cluster.backend.deployed(cluster.shop.quote).SerializeToString())
    world.script = in_turns([Call("quote", {"order": "2", "rate": 4})], [Call("quote", {"order": "x", "rate": 1})])
    cluster.kill_at(4)
    await cluster.run("remote")
    first, second = (result.text for result in world.last.results)
    assert (first, second.startswith("ValueError"), world.ran) == ("8.0", True, ["quote", "quote"])
