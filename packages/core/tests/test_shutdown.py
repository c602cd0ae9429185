"""A process that has used an object store exits cleanly. Flyte would run its finished task again if it aborted."""

import subprocess
import sys

import pytest

from flyteplugins.agents.core.testing import clean_environment

PROGRAM = """
import asyncio, threading, time
import flyte, obstore.store
from flyteplugins.agents.core._flyte.context import current_task

class BusyMachine(asyncio.SelectorEventLoop):
    def _write_to_self(self):
        super()._write_to_self()
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.5)
            print("handed over", flush=True)

@flyte.TaskEnvironment("shutdown").task
async def task() -> None:
    current_task()

async def upload():
    await obstore.put_async(obstore.store.MemoryStore(), "outputs.pb", b"")

flyte.init()
flyte.with_runcontext(mode="local").run(task)
BusyMachine().run_until_complete(upload())
"""


@pytest.mark.exhaustive
def test_task_exits_only_after_its_last_upload_has_left_python(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    environment = clean_environment(tmp_path, "http://127.0.0.1:9")
    ended = subprocess.run([sys.executable, program], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.splitlines()[-1:]) == (0, ["handed over"]), ended.stderr
