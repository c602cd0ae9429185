"""A process that has used an object store exits cleanly. Flyte would run its finished task again if it aborted."""

import subprocess
import sys

import pytest

from flyteplugins.agents.core.testing import clean_environment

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


def assert_exits_after_its_upload(folder, work, **variables):
    (program := folder / "program.py").write_text(work + LAST_UPLOAD)
    environment = clean_environment(folder, "http://127.0.0.1:9") | variables
    ended = subprocess.run([sys.executable, program], env=environment, cwd=folder, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.splitlines()[-1:]) == (0, ["handed over"]), ended.stderr


def test_task_exits_only_after_its_last_upload_has_left_python(tmp_path):
    assert_exits_after_its_upload(tmp_path, LOCAL_TASK)


def test_so_does_the_pod_of_a_plain_task_whose_module_only_imports_core(tmp_path):
    assert_exits_after_its_upload(tmp_path, "from flyteplugins.agents.core import tool", _U_RUN_BASE=str(tmp_path))
