"""Jobs under real `flyte agents work` processes, which are stopped, killed and run side by side."""

import asyncio
import inspect
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from flyteplugins.agents.core import Budget, BudgetExceededError, RunCancelledError, RunFailedError, Runs, Worker
from flyteplugins.agents.core._worker.settings import Settings
from flyteplugins.agents.core.testing import clean_environment

APP = Path(__file__).with_name("worker_app.py")
FLYTE = Path(sys.executable).with_name("flyte")
support = runpy.run_path(str(APP), run_name=APP.stem)["support"]


class Machine:
    """Starts processes that share this test's journal, and reads what their jobs did."""

    def __init__(self, home, until):
        self.home, self.until, self.processes = home, until, []
        (home / "ledger").touch()

    def spawn(self, *command):
        log = self.home / f"{len(self.processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command, cwd=self.home, env=clean_environment(self.home), stdout=output, stderr=output
            )
        process.said = log.read_text
        self.processes.append(process)
        return process

    def work(self, *flags, job=f"{APP}:support"):
        return self.spawn(FLYTE, "agents", "work", job, *flags)

    async def ready(self, *workers):
        await self.until(lambda: all("Working on" in worker.said() for worker in workers))
        return workers

    async def exit_code(self, process):
        await self.until(lambda: process.poll() is not None)
        return process.returncode

    async def start(self, name, *calls, first="", **keywords):
        await Runs().start(support, {"name": name, "calls": list(calls), "first": first}, run_id=name, **keywords)

    def _ledger(self, name):
        lines = map(str.split, (self.home / "ledger").read_text().splitlines())
        return [(what, int(pid)) for who, what, pid in lines if who == name]

    def did(self, name):
        return " ".join(what for what, _ in self._ledger(name))

    async def doing(self, name, what, times=1):
        """Wait until a job has done something that often, and give the process that did it last."""
        await self.until(lambda: self.did(name).split().count(what) >= times)
        pid = [pid for done, pid in self._ledger(name) if done == what][-1]
        return next(process for process in self.processes if process.pid == pid)

    def let_go(self, *names):
        for name in names:
            (self.home / f"{name}.go").touch()


@pytest.fixture
def machine(tmp_path, jobs):
    yield (machine := Machine(tmp_path, jobs.until))
    for process in machine.processes:
        process.kill()
        process.wait()
        print(process.said())


async def test_sigterm_drains_and_a_new_worker_takes_an_approval_given_meanwhile(machine, runs, command):
    await machine.start("waits", "pay", "refund")
    await machine.start("busy", "wire", "pay")
    worker = machine.work()
    await machine.doing("busy", "hold")
    (wait,) = await machine.until(runs.waits)
    worker.terminate()
    await machine.until(lambda: "Draining" in worker.said())
    machine.let_go("busy")
    assert await machine.exit_code(worker) == 0
    assert (machine.did("waits"), machine.did("busy")) == ("turn pay turn", "turn hold")
    assert [(await runs.get(name)).status for name in ("waits", "busy")] == ["waiting", "queued"]

    assert (await command("approve", wait.id)).exit_code == 0
    await machine.start("asks", "ask")
    once = machine.work("--once")
    assert await machine.exit_code(once) == 0
    said = sorted(line for line in once.said().splitlines() if line.startswith("Ran "))
    assert said == ["Ran job asks: waiting", "Ran job busy: finished", "Ran job waits: finished"]
    assert [(await runs.get(name)).output for name in ("waits", "busy")] == ["paid paid", "held paid"]
    assert (machine.did("waits"), machine.did("busy")) == ("turn pay turn pay turn", "turn hold turn pay turn")
    assert (await runs.get("asks")).status == "waiting"


@pytest.mark.exhaustive
async def test_once_says_that_no_job_was_due(machine):
    once = machine.work("--once")
    assert await machine.exit_code(once) == 0
    assert "Ran no job, because none is due" in once.said()


async def test_two_workers_run_each_job_once_and_one_takes_over_from_the_other(machine, runs):
    await machine.ready(machine.work(), machine.work())
    names = [f"quick-{number}" for number in range(10)]
    await asyncio.gather(*(machine.start(name, "pay") for name in names))
    assert {await runs.result(name, timeout=60) for name in names} == {"paid"}
    assert {machine.did(name) for name in names} == {"turn pay turn"}

    await machine.start("long", "pay", "hold")
    (first := await machine.doing("long", "hold")).kill()
    assert await machine.doing("long", "hold", times=2) is not first
    machine.let_go("long")
    assert await runs.result("long", timeout=60) == "paid held"
    assert machine.did("long") == "turn pay turn hold hold turn"


@pytest.mark.exhaustive
async def test_once_recovers_from_a_kill_and_leaves_only_the_running_unsafe_call(machine, runs, command):
    await machine.start("safe", "pay", "hold")
    await machine.start("unsafe", "wire")
    worker = machine.work()
    await asyncio.gather(machine.doing("safe", "hold"), machine.doing("unsafe", "hold"))
    worker.kill()
    await machine.exit_code(worker)
    machine.let_go("safe", "unsafe")
    assert await machine.exit_code(machine.work("--once")) == 0
    assert (await runs.get("safe")).output == "paid held"
    (wait,) = await runs.waits()
    assert (wait.kind, wait.run_id) == ("outcome", "unsafe")

    assert (await command("resolve", wait.id, "--result", '"wired"')).exit_code == 0
    assert await machine.exit_code(machine.work("--once")) == 0
    assert ((await runs.get("unsafe")).output, machine.did("unsafe")) == ("wired", "turn hold turn")


@pytest.mark.exhaustive
async def test_once_gives_every_suspect_its_turn(machine, runs):
    names = ["a", "b", "c"]
    for name in names:
        await machine.start(name, first="hold")
    worker = machine.work()
    await asyncio.gather(*(machine.doing(name, "hold") for name in names))
    worker.kill()
    await machine.exit_code(worker)
    machine.let_go(*names)
    assert await machine.exit_code(machine.work("--once", "--max-attempts", "1")) == 0
    assert [(await runs.get(name)).status for name in names] == ["finished"] * 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("max_attempts", [2, pytest.param(5, marks=pytest.mark.slow)])
async def test_job_that_kills_its_process_fails_and_the_others_finish(machine, runs, max_attempts):
    """One bystander never records a step, so it has more strikes than the killer, which records a turn."""
    await machine.start("stepless", "pay", first="hold")
    await machine.start("bystander", "pay", "hold")
    await machine.start("killer", "die")
    flags = ("--max-attempts", str(max_attempts))

    async def restart_for_ever():
        while True:
            assert await machine.exit_code(machine.work(*flags)) == -signal.SIGKILL

    async def end_the_long_step():
        """It outlasts every process that the killer is in, and ends once it has been spared for a while."""
        while True:
            count = len(machine.processes), machine.did("stepless")
            await asyncio.sleep(2)
            is_holding = count[1] and await machine.doing("stepless", "hold") is machine.processes[-1]
            if is_holding and count == (len(machine.processes), machine.did("stepless")):
                return machine.let_go("stepless", "bystander")

    async with asyncio.TaskGroup() as group:
        helpers = [group.create_task(restart_for_ever()), group.create_task(end_the_long_step())]
        with pytest.raises(RunFailedError, match="Its process died"):
            await runs.result("killer", timeout=200)
        machine.let_go("stepless", "bystander")
        outputs = [await runs.result(name, timeout=60) for name in ("stepless", "bystander")]
        for helper in helpers:
            helper.cancel()
    assert outputs == ["paid", "paid held"]
    assert machine.did("killer") == " ".join(["turn", *["die"] * (max_attempts + 1)])
    assert [machine.did(name).split().count("pay") for name in ("stepless", "bystander")] == [1, 1]


@pytest.mark.exhaustive
async def test_cancel_and_answer_reach_a_live_job_in_another_process(machine, runs, command):
    await machine.start("asks", "ask")
    await machine.start("long", "hold", "pay")
    machine.work("--suspend-after", "600")
    (wait,) = await machine.until(runs.waits)
    await machine.doing("long", "hold")
    assert (await command("answer", wait.id, "Yes.")).exit_code == 0
    assert (await command("cancel", "long")).exit_code == 0
    assert await runs.result("asks", timeout=60) == "Yes."
    assert (await runs.describe("asks"))["attempts"] == 1
    with pytest.raises(RunCancelledError):
        await runs.result("long")
    assert machine.did("long") == "turn hold cancelled"


@pytest.mark.exhaustive
async def test_budget_key_is_shared_between_processes(machine, runs):
    budget = Budget(turns=3, key="tenant")
    await machine.ready(*(machine.work("--concurrency", "1") for _ in range(2)))
    for name in ("a", "b"):
        await machine.start(name, "hold", "pay", budget=budget)
    assert await machine.doing("a", "hold") is not await machine.doing("b", "hold")
    for name in ("a", "b"):
        machine.let_go(name)
        with pytest.raises(BudgetExceededError):
            await runs.result(name, timeout=60)
    assert (machine.did("a"), machine.did("b")) == ("turn hold turn pay", "turn hold")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("tool", "drain", "signals"),
    [("hold", "600", 2), pytest.param("block", "0.1", 1, marks=pytest.mark.slow)],
    ids=["second signal", "sync tool past the drain"],
)
async def test_worker_exits_although_a_tool_never_ends(machine, runs, tool, drain, signals):
    await machine.start("stuck", tool)
    worker = machine.work("--drain", drain)
    await machine.doing("stuck", tool)
    for _ in range(signals):
        worker.terminate()
        await machine.until(lambda: "Draining" in worker.said())
    assert await machine.exit_code(worker) == 0
    assert (await runs.get("stuck")).status == "queued"


SCRIPT = """
import asyncio, sys
from flyteplugins.agents.core import Runs, Worker

async def double(number: int) -> int:
    return 2 * number

if __name__ == "__main__":
    asyncio.run(Worker([double]).run_due())
    asyncio.run(Runs().start(double, {"number": 4}, run_id=sys.argv[1]))
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("file", ["app.py", "shop/app.py"])
async def test_job_is_the_same_in_a_script_and_in_an_imported_file(machine, runs, tmp_path, file):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / file).write_text(SCRIPT)
    module = file.removesuffix(".py").replace("/", ".")
    await runs.start(runpy.run_path(str(tmp_path / file), run_name=module)["double"], {"number": 1}, run_id="imported")
    assert await machine.exit_code(machine.spawn(sys.executable, file, "script")) == 0
    assert await machine.exit_code(machine.work("--once", job=f"{file}:double")) == 0
    assert [(await runs.get(name)).output for name in ("imported", "script")] == [2, 8]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("jobs.py", "Name a job as FILE:NAME"),
        ("missing.py:job", "There is no file missing.py"),
        ("no_such.module:job", "There is no module 'no_such.module'"),
        (".relative:job", "There is no module '.relative'"),
        ("json.py:job", "Rename it"),
        ("my.jobs.py:job", "Rename it"),
        ("few_jobs.py:missing", "has no job called 'missing'"),
        ("few_jobs.py:LIMIT", "A job is a function at the top level"),
    ],
)
async def test_bad_job_name_is_a_clear_error(command, tmp_path, monkeypatch, name, message):
    for file in ("json.py", "my.jobs.py", "few_jobs.py"):
        (tmp_path / file).write_text("LIMIT = 1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = await command("work", name, "--once")
    sys.modules.pop("few_jobs", None)
    assert result.exit_code != 0
    assert message in " ".join(result.output.replace("│", "").split())


def test_pod_that_no_launcher_has_configured_has_a_workers_defaults():
    parameters, defaults = inspect.signature(Worker).parameters, vars(Settings())
    assert {name: parameters[name].default for name in defaults} == defaults
