"""All that surrounds an agent under test: its provider, the ledger of its tools, its journal, and its crashes."""

import asyncio
import contextlib
import contextvars
import inspect
import json
import os
import shutil
import signal
import socket
import sqlite3
import threading
import time
import uuid
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TypeVar
from unittest import mock

import flyte
import flyte.errors

from .._cli.common import wait_as_json
from .._events import AgentEvent
from .._inspect.runs import Runs
from .._journal.database import FILE_NAME
from .._journal.sqlite_chunks import HEARTBEATS
from .._usage import RunResult
from . import _command, _ledger, _mcp
from ._driver import Driver
from ._isolation import clean_environment, loopback_only
from ._mcp import McpServer
from ._provider import Call, Conversation, Failure, Hangup, Reply, Script, ScriptedProvider

T = TypeVar("T")

PROMPT = "Refund my order."
_PATIENCE = 120


class CrashedError(Exception):
    """The world crashed the attempt, as the test asked."""


@dataclass(frozen=True)
class Execution:
    tool: str
    args: dict[str, Any]
    pid: int
    action: str | None


def calling(*names: str) -> Script:
    """A script that calls these tools, one a turn, and then answers. Asked again, it picks other arguments."""

    def script(conversation: Conversation) -> Reply:
        if (done := len(conversation.results)) < len(names):
            return Reply(calls=[Call(names[done], {"order": f"order-{conversation.nonce}"})])
        return Reply(text=f"All done, reference {conversation.nonce}.")

    return script


def _connect(path: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(path))


class World:
    """Inside `with`, the process has a clean environment that points at this world, and can reach only loopback.

    A step is a request that the provider answers or a tool that acts. `crash_at` ends the attempt just before one.
    `before_step` is told of each, by the tool's name or "model". It may block, or raise `Hangup` to prevent the step.
    """

    def __init__(self, driver: Driver, folder: Path, **keywords: Any) -> None:
        self.driver = driver
        self.folder = folder
        self.run_name = f"conformance-{uuid.uuid4().hex[:12]}"
        self.report = Path()
        self.script: Script = calling("lookup", "reserve", "refund", "notify")
        self.before_step: Callable[[str], object] = lambda _: None
        self.executions: list[Execution] = []
        self.provider = ScriptedProvider(self._answer)
        self._keywords = keywords
        self._crash_when: Callable[[str], bool] | None = None
        self._crash_after: str | None = None
        self._kill: Callable[[], None] | None = None
        self._dead = False
        self._crashed_attempts: set[str] = set()
        self._lock = threading.Lock()
        self._counting = threading.Lock()  # Unlike `_lock`, this is not held while a crash is under way.

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            (home := self.folder / "home").mkdir(parents=True)
            for kind in ("metadata", "raw_data"):  # Where Flyte keeps a local run's files.
                stack.callback(shutil.rmtree, f"/tmp/flyte/{kind}/{self.run_name}", ignore_errors=True)
            stack.enter_context(self.provider)
            environment = clean_environment(home, self.provider.url)
            environment[_ledger.ADDRESS] = str(stack.enter_context(self._ledger()))
            environment["FLYTE_AGENTS_HOME"] = str(self.folder / "journal")
            stack.enter_context(mock.patch.dict(os.environ, environment, clear=True))
            stack.enter_context(loopback_only())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._stack.close()

    # What happened

    @property
    def steps(self) -> int:
        return len(self.provider.answered) + len(self.executions)

    @property
    def ran(self) -> list[str]:
        """The name of each tool that acted, in order."""
        return [execution.tool for execution in self.executions]

    @property
    def last(self) -> Conversation:
        """What the provider was asked last."""
        return self.provider.exchanges[-1].conversation

    @property
    def journal(self) -> Path:
        return Path(os.environ["FLYTE_AGENTS_HOME"], FILE_NAME)

    def stored(self) -> bytes:
        """All that the journal holds, with its blobs unpacked."""
        with _connect(self.journal) as db:
            blobs = [zlib.decompress(content) for (content,) in db.execute("SELECT content FROM blobs")]
        return b"".join([*blobs, *(file.read_bytes() for file in self.journal.parent.glob(f"{FILE_NAME}*"))])

    def recorded(self, kind: str) -> int:
        """How many entries of a kind the journal has."""
        with _connect(self.journal) as db:
            return sum(json.loads(body)["kind"] == kind for (body,) in db.execute("SELECT body FROM entries"))

    def transcript(self) -> dict[str, object]:
        """Every answered request and every execution: equal for a resumed run and an uncrashed one."""
        return {
            "refused": self.provider.refused,
            "executions": [(execution.tool, execution.args) for execution in self.executions],
            "requests": [self.driver.comparable(exchange.body) for exchange in self.provider.answered],
        }

    # Running

    def built(self, **keywords: Any) -> dict[str, Any]:
        """The keywords of an agent with the suite's four tools."""
        model = keywords.pop("model", self.driver.model_names[0])
        return {"tools": _ledger.TOOLS, **self.driver.built(model), **keywords}

    async def run(self, prompt: Any = PROMPT, **keywords: Any) -> RunResult[Any]:
        return await self.run_with(self.built(**keywords), prompt)

    async def run_with(self, keywords: dict[str, Any], prompt: Any = PROMPT) -> RunResult[Any]:
        keywords = keywords | self._keywords
        result: RunResult[Any] = await self.driver.adapter.run_agent_result(prompt, **keywords)
        return result

    def stream(self, prompt: Any = PROMPT, **keywords: Any) -> AsyncGenerator[AgentEvent, None]:
        return self.stream_with(self.built(**keywords), prompt)

    def stream_with(self, keywords: dict[str, Any], prompt: Any = PROMPT) -> AsyncGenerator[AgentEvent, None]:
        events: AsyncGenerator[AgentEvent, None] = self.driver.adapter.stream_agent(prompt, **keywords | self._keywords)
        return events

    async def in_task(self, body: Callable[[], Awaitable[T]], *, name: str | None = "", retries: int = 0) -> T:
        """Await `body()` in a task of a local Flyte run, by default the world's own. Raises what the task raised."""
        results: list[T] = []
        errors: list[Exception] = []
        strategy = flyte.RetryStrategy(count=retries, backoff=flyte.Backoff(base=timedelta(0)))

        @flyte.TaskEnvironment("conformance_host").task(retries=strategy, report=True)
        async def host() -> None:
            self.report = Path(flyte.ctx().output_path, "report.html")
            try:
                results.append(await body())
            except Exception as error:
                errors.append(error)
                raise

        await flyte.init.aio()
        name = self.run_name if name == "" else name
        try:
            await flyte.with_runcontext(mode="local", name=name, raw_data_path=str(self.folder / "raw")).run.aio(host)
        except flyte.errors.BaseRuntimeError:
            if not errors:
                raise
        if not results:
            raise errors[-1]
        return results[0]

    @contextlib.contextmanager
    def mcp_server(self) -> Iterator[McpServer]:
        with _mcp.over_http(self.folder) as server:
            yield server

    # Operating

    async def command(self, *arguments: str) -> str:
        """Run `flyte agents` with these arguments, and give what it printed."""
        return await asyncio.to_thread(_command.run, *arguments)

    async def approvals(self) -> list[Any]:
        return [wait_as_json(wait) for wait in await Runs().waits() if wait.kind == "approval"]

    async def waiting(self, run: asyncio.Future[Any], count: int = 1) -> list[Any]:
        """The requests, once `count` calls of `run` wait for approval."""
        async with asyncio.timeout(_PATIENCE):
            while len(found := await self.approvals()) < count:
                if (await asyncio.wait([run], timeout=0.02))[0]:
                    raise AssertionError(f"The run did not wait for approval: {run.result()}")
        return found

    # Crashing

    def crash_after(self, tool: str) -> None:
        """Crash the next attempt once a tool has acted, before it can return."""
        self._crash_after = tool

    def crash_now(self) -> None:
        self.crash_when(lambda _: True)
        self._crashes("")

    def crash_at(self, step: int) -> None:
        """Crash the next attempt once `step` steps have happened in all, as the next one begins."""
        self.crash_when(lambda _: self.steps == step)

    def crash_when(self, condition: Callable[[str], bool]) -> None:
        """Crash at the first step for which `condition`, given the tool's name or "model", is true. It may block."""
        self._crash_when = condition

    def wait_until(self, condition: Callable[[], object]) -> bool:
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError("The condition never came true.")
            time.sleep(0.005)
        return True

    async def attempt(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`, or raise `CrashedError`. What it writes after the crash, as it unwinds, is thrown away."""
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        kept = self.folder / f"journal-{time.monotonic_ns()}"
        context.run(_ledger.current_attempt.set, kept.name)
        task = context.run(asyncio.ensure_future, work)

        def kill() -> None:
            kept.mkdir()
            if self.journal.exists():
                with _connect(self.journal) as source, _connect(kept / FILE_NAME) as target:
                    source.backup(target)
            for heartbeat in self.journal.parent.glob(f"{HEARTBEATS}/*[0-9a-f]"):
                (kept / HEARTBEATS).mkdir(exist_ok=True)
                shutil.copy(heartbeat, kept / HEARTBEATS)
            loop.call_soon_threadsafe(task.cancel)

        self._kill = kill
        await asyncio.wait([task])
        self._kill = None
        if not self._dead:
            return task.result()
        if not task.cancelled():
            task.exception()
        with self._counting:
            self._crashed_attempts.add(kept.name)
        os.environ["FLYTE_AGENTS_HOME"], self._dead = str(kept), False
        raise CrashedError

    async def crash(self, step: int | None, work: Coroutine[Any, Any, object]) -> None:
        """Run `work` up to a crash after `step` steps or, with `None`, one that is arranged otherwise."""
        if step is not None:
            self.crash_at(step)
        with contextlib.suppress(CrashedError):
            await self.attempt(work)
            raise AssertionError(f"The run ended after {self.steps} steps, before the crash at step {step}.")

    async def process(self, *command: str, cwd: Path | None = None, **environment: str) -> tuple[int, str]:
        """Run a command in a folder that has the suite's `app.py`. A crash is a SIGKILL. Gives status and output."""
        shutil.copy(Path(__file__).with_name("_app.py"), (cwd or self.folder) / "app.py")
        environment = {**os.environ, **environment}
        if self.driver:
            environment["CONFORMANCE_DRIVER"] = f"{inspect.getfile(type(self.driver))}:{type(self.driver).__name__}"
        with (self.folder / "output.txt").open("w+") as output:
            child = await asyncio.create_subprocess_exec(
                *command,
                cwd=cwd or self.folder,
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            self._kill = lambda: os.kill(child.pid, signal.SIGKILL)
            try:
                status = await asyncio.wait_for(child.wait(), _PATIENCE)
            finally:
                with contextlib.suppress(ProcessLookupError):  # Whatever it started outlives it.
                    os.killpg(child.pid, signal.SIGKILL)
                self._kill, self._dead = None, False
            output.seek(0)
            return status, output.read()

    def _crashes(self, what: str) -> bool:
        try:
            self.before_step(what)
        except Hangup:
            return True
        if not self._dead and self._kill and (condition := self._crash_when) and condition(what):
            with self._lock:
                if not self._dead:
                    self._dead, self._crash_when = True, None
                    self._kill()
            return True  # By now the attempt may have ended, which resets `_dead`.
        dead = self._dead
        with self._lock:  # Wait for a crash that is under way, or this step's failure could get into its journal.
            return dead

    def _answer(self, conversation: Conversation) -> Reply | Failure:
        if self._crashes("model"):
            raise Hangup
        return self.script(conversation)

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        def count(connection: socket.socket) -> None:
            with connection, contextlib.suppress(OSError):
                if not (line := connection.makefile("rb").readline()):
                    return
                report = json.loads(line)
                attempt, execution = report.pop("attempt", None), Execution(**report)
                if attempt not in self._crashed_attempts and not self._crashes(execution.tool):
                    with self._lock, self._counting:
                        if attempt in self._crashed_attempts:  # The crash came while this step was being admitted.
                            return
                        self.executions.append(execution)
                        receipt = b"%d\n" % self.ran.count(execution.tool)
                    if execution.tool == self._crash_after:
                        self._crash_after = None
                        self.crash_now()
                    else:
                        connection.sendall(receipt)

        def accept() -> None:
            with contextlib.suppress(OSError):
                while True:
                    threading.Thread(target=count, args=(server.accept()[0],), daemon=True).start()

        with socket.create_server(("127.0.0.1", 0)) as server:
            threading.Thread(target=accept, daemon=True).start()
            try:
                yield server.getsockname()[1]
            finally:
                with contextlib.suppress(OSError):
                    server.shutdown(socket.SHUT_RDWR)
