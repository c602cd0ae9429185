"""Monty, stepped from a thread of its own. Its async form can abort the host at exit."""

import asyncio
import contextlib
import os
import re
import signal
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pydantic_monty import Monty, MontyCrashedError, MontySession

from .._run.limits import CodeLimits

T = TypeVar("T")


class Worker:
    """One snippet's process. A pool that snippets shared would starve if a tool used code mode too."""

    session: MontySession

    def __init__(self, limits: CodeLimits) -> None:
        self.printed: list[str] = []
        self.flooded = False
        self._room = limits.output
        self._thread = ThreadPoolExecutor(1, "flyte-agents-snippet")
        self._stack = contextlib.ExitStack()
        self._pid: int | None = None

    async def step(self, advance: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(advance, *args, **kwargs))
        except asyncio.CancelledError:
            self._kill()
            raise

    def on_print(self, _: str, text: str) -> None:
        self.printed += [text[: self._room]] if self._room > 0 else []
        self._room -= len(text)
        if self._room < 0 and not self.flooded:  # An exception from here would not stop the snippet.
            self.flooded = True
            self._kill()

    def was_killed(self, error: Exception) -> bool:
        """Whether the process ended by a signal that neither the snippet nor we caused. Monty names it only in text."""
        crashed = isinstance(error, MontyCrashedError) and not (error.timed_out or self.flooded)
        return crashed and re.search(r"\bSIG(KILL|TERM|INT|HUP)\b", str(error)) is not None

    def _kill(self) -> None:
        pid, self._pid = self._pid, None
        if pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _open(self, options: dict[str, Any]) -> None:
        self.session = self._stack.enter_context(self._stack.enter_context(Monty(max_processes=1)).checkout(**options))
        self._pid = self.session.worker_pid


@contextlib.asynccontextmanager
async def started(limits: CodeLimits, stubs: str, seed: int) -> AsyncIterator[Worker]:
    options = {
        # A call costs up to three suspensions. Ours is the limit that says what was exceeded.
        "limits": {
            "max_feed_duration_secs": limits.seconds,
            "max_memory": limits.memory,
            "max_suspensions": 4 * limits.calls + 1000,
        },
        "os_policy": {"datetime": "call_host", "sleep": "call_host", "random_start": {"seed": seed}},
        "type_check": True,
        "type_check_stubs": stubs,
        "type_check_format": "concise",
    }
    worker = Worker(limits)
    try:
        await worker.step(worker._open, options)
        yield worker
    finally:
        closed = worker._thread.submit(worker._stack.close)
        worker._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(closed))
