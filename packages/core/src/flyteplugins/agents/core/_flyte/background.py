"""The event loops behind the sync entry points.

Each calling thread keeps one loop, because SDKs' HTTP clients stay bound to the loop that first used them. When the
thread ends, its loop goes to the next thread that needs one. Flyte's own loops are never freed, and `SystemExit` kills
them.
"""

import asyncio
import threading
import weakref
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from .._process import PerProcess

R = TypeVar("R")

_SPARE_LOOPS = 8
_CLEAN_UP_SECONDS = 10


class _Call(Generic[R]):
    """One coroutine, and its outcome. All but `ended` and `outcome` is for the loop's thread."""

    def __init__(self, coro: Coroutine[Any, Any, R]) -> None:
        self.ended = threading.Event()
        self._coro = coro
        self._task: asyncio.Task[R] | None = None
        self._interrupted = False
        self._exit: BaseException | None = None

    def start(self) -> None:
        self._task = asyncio.ensure_future(self._coro)
        self._task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[R]) -> None:
        if not task.cancelled():
            task.exception()  # Or asyncio would log it, if the caller raises another one.
        self.ended.set()

    def interrupt(self, exit: BaseException | None = None) -> None:
        """Cancel the coroutine, but only once, so that it can clean up. The caller is to get `exit`."""
        if self._task and not self._interrupted:
            self._interrupted, self._exit = True, exit
            self._task.cancel()

    def outcome(self) -> R:
        assert self._task
        if self._exit:
            raise self._exit
        return self._task.result()


class BackgroundLoop:
    """An event loop on a thread of its own, which runs one caller's coroutines."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._call: _Call[Any] | None = None
        self._closing = False
        threading.Thread(target=self._serve, name="flyte-agents-loop", daemon=True).start()

    def run(self, coro: Coroutine[Any, Any, R]) -> R:
        if not asyncio.iscoroutine(coro):
            raise TypeError(f"This takes a coroutine, such as `main()`, not {coro!r}.")
        outer, self._call = self._call, (call := _Call(coro))  # A signal handler may call us while we wait.
        try:
            self._loop.call_soon_threadsafe(call.start)
            call.ended.wait()
        except BaseException:  # Ctrl-C, or another signal. The agent must not go on spending in the background.
            self._loop.call_soon_threadsafe(call.interrupt)
            call.ended.wait(_CLEAN_UP_SECONDS)
            raise
        finally:
            self._call = outer
        return call.outcome()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop)

    def _stop(self) -> None:
        self._closing = True
        self._loop.stop()

    def _serve(self) -> None:
        # A runner cancels the tasks that are left, and frees the loop's thread pool.
        with asyncio.Runner(loop_factory=lambda: self._loop):
            asyncio.set_event_loop(self._loop)
            while not self._closing:
                try:
                    self._loop.run_forever()
                except (SystemExit, KeyboardInterrupt) as exit:  # asyncio raises these out of the loop, from any task.
                    if call := self._call:
                        call.interrupt(exit)


class _Loops:
    """One process's background loops."""

    def __init__(self) -> None:
        self._spare: list[BackgroundLoop] = []
        self._threads = threading.local()

    def of_this_thread(self) -> BackgroundLoop:
        if not hasattr(self._threads, "loan"):
            try:
                loop = self._spare.pop()
            except IndexError:
                loop = BackgroundLoop()
            self._threads.loan = _Loan(loop)
            weakref.finalize(self._threads.loan, self._take_back, loop).atexit = False
        loan: _Loan = self._threads.loan
        return loan.loop

    def _take_back(self, loop: BackgroundLoop) -> None:
        if len(self._spare) < _SPARE_LOOPS or _loops() is not self:  # A forked child leaves its parent's loops alone.
            self._spare.append(loop)
        else:
            loop.close()


class _Loan:
    """Only a thread's local storage refers to this, so it is finalised when the thread ends."""

    def __init__(self, loop: BackgroundLoop) -> None:
        self.loop = loop


_loops = PerProcess(_Loops)


def loop_of_this_thread() -> BackgroundLoop:
    return _loops().of_this_thread()
