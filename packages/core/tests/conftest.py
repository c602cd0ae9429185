import asyncio
import inspect
import os
import runpy
import shutil
import subprocess
import sys
import threading
import uuid
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import flyte
import pytest
from click.testing import CliRunner
from flyte.ai.agents import LLMMessage

from flyteplugins.agents.core import Agent, Runs, Worker, native, run_coro_sync, tool
from flyteplugins.agents.core._cli import agents
from flyteplugins.agents.core._inspect.tree import load_tree
from flyteplugins.agents.core.adapter import Answer, Call, Memory, Prompt, RunOptions, Tool, open_run
from flyteplugins.agents.core.testing import clean_environment

USAGE = SimpleNamespace(prompt_tokens=1000, completion_tokens=100)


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


@pytest.fixture
def command():
    """Runs `flyte agents`, and gives click's result."""

    async def run(*arguments):
        return await asyncio.to_thread(CliRunner().invoke, agents, list(map(str, arguments)), catch_exceptions=False)

    return run


@pytest.fixture
def desk():
    """Makes native agents whose model calls each tool in turn, with the prompt as its argument, and then answers."""

    def make(*tools, **options):
        async def call_llm(model, system, messages, offered):
            make.asked += 1
            done, raw = sum(m["role"] == "tool" for m in messages), SimpleNamespace(usage=USAGE)
            names = [one["function"]["name"] for one in offered or ()][done : done + 1]
            calls = [{"id": "c", "name": name, "arguments": {"text": messages[0]["content"]}} for name in names]
            return LLMMessage(content="" if calls else f"{system} {messages[-1]['content']}", tool_calls=calls, raw=raw)

        return Agent(**{"name": "desk", "model": "gpt-4.1", "call_llm": call_llm, "tools": tools} | options)

    make.asked = 0
    return make


@pytest.fixture
def runs():
    return Runs()


@pytest.fixture(params=["sqlite", "objects"])
def either_store(request, object_store, monkeypatch):
    if request.param == "objects":
        monkeypatch.setenv("FLYTE_AGENTS_STORE", object_store)


class Coder:
    """Runs the agent of `folder_app.py`, whose calls are shell commands. `ran` lists those that really ran."""

    PROGRAM = Path(__file__).with_name("folder_app.py")
    _app = runpy.run_path(str(PROGRAM))
    Crash, sh, _code = _app["Crash"], staticmethod(_app["sh"]), staticmethod(_app["code"])

    def __init__(self, top):
        self.top, self.ran = top, []

    def folder(self, name="repo", command="echo one > a.txt; echo two > b.txt"):
        (folder := self.top / name).mkdir()
        self.sh(folder, command)
        return folder

    def repository(self):
        """A clone of the repository `origin`."""
        self.folder("origin", "git init -qb main; echo one > a.txt; echo two > b.txt; git add .; git commit -qm one")
        return self.clone("repo")

    def clone(self, name):
        self.sh(self.top, f"git clone -q --no-local origin {name}")
        return self.top / name

    async def run(self, folder, *turns, **options):
        return await self._code(folder, *turns, ran=self.ran, **options)

    async def crash(self, folder, *turns, at=None, **options):
        """Run these turns, and crash before the model answers for the turn `at`, which by default is the next."""
        with pytest.raises(self.Crash):
            await self.run(folder, *turns, crash_at=at or len(turns) + 1, **options)

    async def interrupt(self, folder, *turns, doing, **options):
        """Run these turns, and cancel the run in one more call, once that has run the command `doing`."""
        started = asyncio.Event()

        async def last():
            self.sh(folder, doing)
            started.set()
            await asyncio.Event().wait()

        unsafe = [last] if options.pop("unsafe", False) else []
        run = asyncio.ensure_future(self._code(folder, *turns, last, unsafe=unsafe, ran=[], **options))
        await asyncio.wait([run, asyncio.ensure_future(started.wait())], return_when=asyncio.FIRST_COMPLETED)
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
        await asyncio.sleep(0.03)  # File times are coarse, and whatever the test does next must come after the run.


@pytest.fixture
def coder(tmp_path):
    (top := tmp_path / "work").mkdir()
    return Coder(top)


class Jobs:
    """Runs any function as a job, by its key in `bodies`. `ran` lists what its tools did."""

    current: "Jobs"

    def __init__(self):
        self.bodies, self.ran, self.attempts = {}, [], 0
        Jobs.current = self

    async def start(self, body, *, is_sync=False, **keywords):
        self.bodies[key := str(len(self.bodies))] = body
        return (await Runs().start(sync_job if is_sync else job, {"key": key}, **keywords)).id

    def worker(self, *others, **settings):
        return Worker([job, sync_job, *others], **{"suspend_after": 0} | settings)

    async def ask(self, agent, prompt="Go.", **options):
        return await native.run_agent(prompt, agent=agent, **options)

    def tool(self, name, **options):
        async def act(text: str) -> str:
            self.ran.append(name)
            return name

        return tool(act, name=name, **options)

    def slow_tool(self, name, **options):
        """A tool that acts only once `may_end` is set."""
        loop, started, may_end, cancelled = asyncio.get_running_loop(), asyncio.Event(), threading.Event(), []

        async def act(text: str) -> str:
            loop.call_soon_threadsafe(started.set)
            try:
                await self.until(may_end.is_set)
            except asyncio.CancelledError:
                cancelled.append(1)
                raise
            self.ran.append(name)
            return name

        made = tool(act, name=name, **options)
        return SimpleNamespace(tool=made, started=started, may_end=may_end, cancelled=cancelled)

    async def until(self, find):
        async with asyncio.timeout(60):
            while not (found := await value if inspect.isawaitable(value := find()) else value):  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        return found

    async def waits(self):
        return await self.until(Runs().waits)

    async def suspended(self, run_id, count=1):
        """The job's waits, once no process holds it."""

        async def find():
            tree = await load_tree(Runs()._store, run_id)
            assert tree.status not in ("failed", "finished"), tree.state.job
            is_free = not any(run.live for run in tree.members())
            is_suspended = tree.status == "waiting" and tree.state.ending
            return is_free and is_suspended and len(tree.waits) == count and tree.waits

        return await self.until(find)


async def job(key: str):
    Jobs.current.attempts += 1
    return await Jobs.current.bodies[key]()


def sync_job(key: str):
    return run_coro_sync(job(key))


@pytest.fixture
def jobs():
    return Jobs()
