import os
import shutil
import subprocess
import sys
import uuid
from datetime import timedelta
from pathlib import Path

import flyte
import pytest

from flyteplugins.agents.core.adapter import Answer, Call, Memory, Prompt, RunOptions, Tool, open_run
from flyteplugins.agents.core.testing import clean_environment


@pytest.fixture
def in_task(tmp_path):
    """Awaits `body()` in a task of a local Flyte run. Within one test, the same `name` is the same run."""
    prefix = f"core-{uuid.uuid4().hex[:12]}"

    async def run(body, *, name="run", retries=0, **config):
        results = []
        strategy = flyte.RetryStrategy(count=retries, backoff=flyte.Backoff(base=timedelta(0)))

        @flyte.TaskEnvironment("host").task(retries=strategy, report=True)
        async def host() -> None:
            results.append(await body())

        await flyte.init.aio(**config)
        context = flyte.with_runcontext(mode="local", name=f"{prefix}-{name}", raw_data_path=str(tmp_path / "raw"))
        await context.run.aio(host)
        return results[0]

    yield run
    for folder in Path("/tmp/flyte").glob(f"*/{prefix}-*"):  # Where Flyte keeps a local run's files.
        shutil.rmtree(folder)


@pytest.fixture
def python(tmp_path):
    """Runs code in a fresh interpreter with a clean environment, and gives what it printed."""

    def run(code, *args, **environment):
        done = subprocess.run(
            [sys.executable, "-c", code, *map(os.fspath, args)],
            cwd=tmp_path,
            env=clean_environment(tmp_path) | environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def call_tool(tmp_path):
    """Runs an agent without an SDK, whose model calls one tool once, and gives the outcome."""

    async def run(tool, args=None, *, input="Go.", **options):
        tool, call = tool if isinstance(tool, Tool) else Tool(tool), Call("1", "tool", {} if args is None else args)

        async def ask():
            return Answer(payload=None, calls=[call])

        async with open_run(sdk="bare", name="agent", input=input, options=RunOptions(**options)) as run:
            tool.check(run.options)
            await run.branch().turn(Prompt(model="none"), ask)
            outcome = await run.branch().call(call, lambda: tool.invoke(call.args))
            return run.finish(outcome, None, Memory([input, outcome.value])).output

    return run
