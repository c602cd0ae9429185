"""A worker that is forked during a run has a gateway of its own, and does not hold up its parent's run."""

import asyncio
import subprocess
import sys

import pytest

from flyteplugins.agents.core.testing import Call, Reply

PROGRAM = '''
import multiprocessing
from flyteplugins.agents.claude import run_agent_sync

forking = multiprocessing.get_context("fork")
parent_ended = forking.Event()

def work():
    assert parent_ended.wait(60)
    for _ in range(2):
        print("worker:", run_agent_sync("Work.", model="claude-sonnet-4-6", run_id="worker"), flush=True)

worker = forking.Process(target=work)

def start_worker() -> str:
    """Start the worker."""
    worker.start()
    return "started"

print("parent:", run_agent_sync("Fork.", model="claude-sonnet-4-6", tools=[start_worker], run_id="parent"), flush=True)
parent_ended.set()
worker.join()
'''


@pytest.mark.exhaustive
async def test_worker_forked_during_a_run_outlives_it_and_records_its_own(world):
    replies = [Reply(calls=[Call("start_worker", {})]), Reply(text="Forked."), Reply(text="Worked.")]
    world.script = lambda _: replies.pop(0)
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM]
    done = await asyncio.to_thread(
        subprocess.run, command, cwd=world.folder, capture_output=True, text=True, timeout=120
    )
    assert done.stdout.splitlines() == ["parent: Forked.", "worker: Worked.", "worker: Worked."], done.stderr
    assert len(world.provider.answered) == 3
