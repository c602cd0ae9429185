"""A process that has used an object store exits cleanly. Flyte would run its finished task again if it aborted."""

import pytest

pytestmark = pytest.mark.exhaustive

LOCAL_TASK = """
import flyte
from flyteplugins.agents.core._flyte.context import current_task

@flyte.TaskEnvironment("shutdown").task
async def task() -> None:
    current_task()

flyte.init()
flyte.with_runcontext(mode="local").run(task)
"""
LAST_UPLOAD = """
import asyncio, threading, time
import obstore.store

class BusyMachine(asyncio.SelectorEventLoop):
    def _write_to_self(self):
        super()._write_to_self()
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.5)
            print("handed over", flush=True)

async def upload():
    await obstore.put_async(obstore.store.MemoryStore(), "outputs.pb", b"")

BusyMachine().run_until_complete(upload())
"""
COLLECTION_DUE_AT_EXIT = """
import atexit, gc, threading

class Client:
    def __init__(self):
        self.local, self.cycle = threading.local(), self

@atexit.register
def leave_garbage(kept=[]):
    gc.collect(0)
    Client()
    while gc.get_count()[0] < gc.get_threshold()[0] - 1:
        kept.append(Client.__new__(Client))
"""
PLAIN_TASKS_MODULE = "from flyteplugins.agents.core import tool"


def test_task_exits_only_after_its_last_upload_has_left_python(python):
    assert python(LOCAL_TASK + LAST_UPLOAD).splitlines()[-1:] == ["handed over"]


def test_pod_waits_for_its_last_upload_though_its_task_never_calls_core(python, tmp_path):
    printed = python(PLAIN_TASKS_MODULE + LAST_UPLOAD, _U_RUN_BASE=str(tmp_path))
    assert printed.splitlines()[-1:] == ["handed over"]


def test_pod_exits_when_a_garbage_collection_is_due_as_it_waits(python, tmp_path):
    assert python(PLAIN_TASKS_MODULE + COLLECTION_DUE_AT_EXIT, _U_RUN_BASE=str(tmp_path)) == ""
