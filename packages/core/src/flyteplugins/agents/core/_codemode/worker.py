"""Drives a Monty sandbox process from a dedicated thread.

Monty's async API is not used, because it can abort the host process at exit.
"""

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
    """The sandbox process of one snippet.

    Snippets do not share a pool of processes, because it could deadlock when a tool uses code mode itself.
    """

    session: MontySession

    def __init__(self, limits: CodeLimits) -> None:
        self.printed: list[str] = []
        self.printed_too_much = False
        self._output_left = limits.output
        self._thread = ThreadPoolExecutor(1, "flyte-agents-snippet")
        self._stack = contextlib.ExitStack()
        self._pid: int | None = None

    async def step(self, advance: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a blocking Monty function on the worker's thread. Cancelling this kills the sandbox."""
        try:
            return await asyncio.wrap_future(self._thread.submit(advance, *args, **kwargs))
        except asyncio.CancelledError:
            self._kill()
            raise

    def on_print(self, _: str, text: str) -> None:
        self.printed += [text[: self._output_left]] if self._output_left > 0 else []
        self._output_left -= len(text)
        if self._output_left < 0 and not self.printed_too_much:  # Raising here would not stop the snippet.
            self.printed_too_much = True
            self._kill()

    def was_killed(self, error: Exception) -> bool:
        """Return whether something outside killed the sandbox, and not a limit or our own code.

        Monty gives the signal's name only in the error's text.
        """
        crashed = isinstance(error, MontyCrashedError) and not (error.timed_out or self.printed_too_much)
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
async def start_worker(limits: CodeLimits, stubs: str, seed: int) -> AsyncIterator[Worker]:
    """Start a sandbox with these limits, type stubs and random seed, and close it when the block ends."""
    options = {
        # A call takes up to three suspensions. Allow more, so that our own limit, with its clearer message, hits first.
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
