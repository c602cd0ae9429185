"""Runs in real processes that are forked, interrupted or started side by side."""

import signal

import pytest

# The start of each scenario below.
PRELUDE = """
import asyncio, multiprocessing, os, signal, sys, warnings
from flyte.ai.agents import LLMMessage
from flyteplugins.agents.core import Agent, AgentError, RunConflictError, Runs, read_memory, run_coro_sync, tool

warnings.simplefilter("ignore")
forking = multiprocessing.get_context("fork")
payments = forking.Value("i", 0)

def agent(*tools):
    async def call_llm(model, system, messages, offered):
        names = [one["function"]["name"] for one in offered or ()][sum(m["role"] == "tool" for m in messages) :][:1]
        calls = [{"id": "c", "name": name, "arguments": {}} for name in names]
        return LLMMessage(content="" if calls else "Done.", tool_calls=calls)

    return Agent(name="desk", call_llm=call_llm, tools=tools)

def pay() -> str:
    payments.value += 1
    return "paid"

def fork(work):
    (child := forking.Process(target=work, daemon=True)).start()
    return child

def exit_code(child):
    child.join(60)
    return child.exitcode
"""

stores = pytest.mark.parametrize(
    "variables",
    [{}, pytest.param({"FLYTE_AGENTS_STORE": "store"}, marks=pytest.mark.exhaustive)],
    ids=["sqlite", "folder"],
)

FORKED_DURING_A_RUN = """
child_runs, parent_ended, children = forking.Event(), forking.Event(), []

def wait() -> str:
    child_runs.set()
    return str(parent_ended.wait(60))

def die() -> str:
    return os.kill(os.getpid(), signal.SIGKILL) if multiprocessing.parent_process() else "alive"

def job():
    agent(wait, tool(pay, retry_safe=False), die).run("Go.", run_id="job", memory_key="ann")

async def main():
    started, forked = asyncio.Event(), asyncio.Event()

    async def hold() -> str:
        started.set()
        return str(await forked.wait())

    running = asyncio.ensure_future(agent(hold).run.aio("Go.", run_id="parent", memory_key="ann"))
    await started.wait()
    children.append(fork(job))
    await asyncio.to_thread(child_runs.wait, 60)
    forked.set()
    await running

agent().run("Go.", run_id="preloaded")
asyncio.run(main())
parent_ended.set()
code = exit_code(children[0])
job()
statuses = {run.status.value for run in run_coro_sync(Runs().list())}
print(code, payments.value, statuses, len(run_coro_sync(read_memory("ann"))))
"""


@pytest.mark.parametrize("variables", [{}, {"FLYTE_AGENTS_STORE": "store"}], ids=["sqlite", "folder"])
def test_worker_forked_during_a_run_loses_nothing(python, variables):
    assert python(PRELUDE + FORKED_DURING_A_RUN, **variables) == f"{-signal.SIGKILL} 1 {{'finished'}} 2"


FORKED_BESIDE_A_THREAD = """
import tempfile, threading
from flyteplugins.agents.core._journal import choice

stuck, forked, parent = threading.Event(), threading.Event(), os.getpid()

def stick_in(module, name):
    def stick(*arguments):
        if os.getpid() == parent:
            stuck.set()
            forked.wait()
        return real(*arguments)

    real = getattr(module, name)
    setattr(module, name, stick)

if "FLYTE_AGENTS_STORE" in os.environ:
    tempfile.tempdir = None
    stick_in(tempfile, "_get_default_tempdir")
    stick_in(choice, "store_at")
    threading.Thread(target=tempfile.gettempdir, daemon=True).start()
    stuck.wait(60)
    stuck.clear()
else:
    stick_in(choice, "SqliteJournal")
(thread := threading.Thread(target=lambda: agent(pay).run("Go.", run_id="thread"), daemon=True)).start()
stuck.wait(60)
code = exit_code(fork(lambda: asyncio.run(agent(pay).run.aio("Go.", run_id="job"))))
forked.set()
thread.join(60)
print(code, payments.value)
"""


@stores
def test_worker_forked_while_a_thread_starts_a_run_inherits_no_held_lock(python, variables):
    assert python(PRELUDE + FORKED_BESIDE_A_THREAD, **variables) == "0 2"


FORKED_IN_A_TOOL = """
def delegate() -> str:
    codes = [exit_code(fork(lambda: agent(pay).run("Go.", **options))) for options in ({"run_id": "own"}, {})]
    print(codes, end=" ", flush=True)
    return "delegated"

for _ in range(2):
    agent(delegate).run("Go.", run_id="outer")
agent(pay).run("Go.", run_id="own")
print(payments.value, {run.status.value for run in run_coro_sync(Runs().list(nested=True))})
"""


@pytest.mark.exhaustive
@stores
def test_tool_can_run_agents_in_forked_workers(python, variables):
    assert python(PRELUDE + FORKED_IN_A_TOOL, **variables) == "[0, 0] 2 {'finished'}"


SAME_INPUT_IN_TWO_WORKERS = """
def job():
    try:
        print(agent(pay).run("Go.").summary, end=" ", flush=True)
    except RunConflictError as error:
        print("run_id=" in str(error), end=" ", flush=True)

def delegate() -> str:
    for _ in range(workers):
        exit_code(fork(job))
    raise AgentError("The node went away.")

for workers in (2, 1):
    try:
        agent(delegate).run("Go.", run_id="outer")
    except AgentError:
        print(payments.value, end=" ", flush=True)
"""


@pytest.mark.exhaustive
def test_forked_worker_replays_an_earlier_attempts_run_but_never_another_workers(python):
    assert python(PRELUDE + SAME_INPUT_IN_TWO_WORKERS) == "Done. True 1 Done. 1"


FORKED_IN_A_TASK = """
import flyte

@flyte.TaskEnvironment("host").task(report=True)
async def host() -> None:
    await agent(pay).run.aio("First.")
    print(exit_code(fork(lambda: agent(pay).run("Second."))), payments.value)

flyte.init()
flyte.with_runcontext(mode="local", raw_data_path="raw").run(host)
"""


@pytest.mark.exhaustive
def test_local_task_can_run_agents_in_forked_workers(python):
    assert python(PRELUDE + FORKED_IN_A_TASK).splitlines()[-1] == "0 2"


FORKED_AFTER_A_BUCKET = """
import obstore, obstore.store
from flyteplugins.agents.core._journal import bucket_cloud

async def use_obstore():
    await obstore.put_async(obstore.store.MemoryStore(), "key", b"")

def job():
    try:
        agent(pay).run("Go.", run_id="job")
    except AgentError as error:
        print(error, flush=True)

bucket_cloud._PROBE_SECONDS = 0.2
bucket_cloud.object_store = lambda *_: obstore.store.MemoryStore()
asyncio.run(use_obstore())
print(exit_code(fork(job)), payments.value)
"""


@pytest.mark.exhaustive
def test_worker_forked_after_a_bucket_was_used_is_told_to_spawn(python):
    error, ending = python(PRELUDE + FORKED_AFTER_A_BUCKET, FLYTE_AGENTS_STORE="s3://bucket/prefix").splitlines()
    assert ('get_context("spawn")' in error, ending) == (True, "0 0")


TWO_PROCESSES = """
paying = forking.Event()

def pay_slowly() -> str:
    pay()
    if multiprocessing.parent_process():
        paying.set()
        signal.pause()
    return "paid"

def job():
    try:
        return agent(pay_slowly).run("Go.", run_id="job").summary
    except AgentError as error:
        return type(error).__name__

first = fork(job)
paying.wait(60)
print(job(), payments.value, end=" ")
first.kill()
first.join()
print(job(), payments.value)
"""


@pytest.mark.exhaustive
@stores
def test_second_process_is_refused_until_the_first_is_dead(python, variables):
    assert python(PRELUDE + TWO_PROCESSES, **variables) == "RunConflictError 1 Done. 2"


CTRL_C = """
import logging
os.dup2(1, 2)
logging.basicConfig()

async def interrupted() -> str:
    if not payments.value:
        pay()
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.Future()
    return "ok"

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    agent(interrupted).run("Go.", run_id="job")
except KeyboardInterrupt:
    print(run_coro_sync(Runs().get("job")).status, end=" ")
if "resume" in sys.argv:
    print(agent(interrupted).run("Go.", run_id="job").summary)
"""


@pytest.mark.parametrize(
    ("then", "printed"),
    [("exit", "unfinished"), pytest.param("resume", "unfinished Done.", marks=pytest.mark.exhaustive)],
)
def test_caught_ctrl_c_prints_nothing_and_frees_the_run(python, then, printed):
    assert python(PRELUDE + CTRL_C, then) == printed
