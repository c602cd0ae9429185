"""Calls that outlast a cancelled attempt, because a sync tool's thread cannot be stopped.

The caller gets its cancellation at once. The log stays open until the thread ends, so that the tool's result is
recorded and no retry starts the tool while it is still running.
"""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .._text import logger

T = TypeVar("T")

_SHUTDOWN_SECONDS = 10


@dataclass
class _Threads:
    """The threads of one call.

    Attributes:
        unstoppable: The call is only waiting for a thread that cannot see a cancellation.
        left_running: The call was cancelled at such a time.
    """

    ends: list[Future[None]] = field(default_factory=list)
    unstoppable: bool = False
    left_running: bool = False


class _Task(asyncio.Task[T]):
    """A task that can be given time to finish when `asyncio.run` cancels all that is left on its loop."""

    grace: float = 0

    def cancel(self, msg: Any = None) -> bool:
        if self.grace:
            self.get_loop().call_later(self.grace, super().cancel)
            return False
        return super().cancel(msg)


_threads: ContextVar[_Threads | None] = ContextVar("flyteplugins.agents.threads", default=None)
_on_thread: ContextVar[Callable[[], None] | None] = ContextVar("flyteplugins.agents.on_thread", default=None)
_left_running: dict[tuple[int, str, str], list[Future[None]]] = {}
_tasks: set[asyncio.Task[Any]] = set()  # The loop holds its tasks only weakly.


@contextlib.contextmanager
def in_thread() -> Iterator[None]:
    """Say that, within this block, the current tool call only waits for a thread that cannot see a cancellation.

    If the run is cancelled meanwhile, the call goes on in the background, and its outcome is recorded.
    """
    if callback := _on_thread.get():
        callback()
    with uncancelled():
        yield


@contextlib.contextmanager
def uncancelled() -> Iterator[None]:
    """Keep the run's cancellation from the current call during this block, so that its outcome is still recorded."""
    threads = _threads.get() or _Threads()
    threads.unstoppable = True
    try:
        yield
    finally:
        threads.unstoppable = False


@contextlib.contextmanager
def on_thread(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` whenever the code in this block enters `in_thread`."""
    token = _on_thread.set(callback)
    try:
        yield
    finally:
        _on_thread.reset(token)


@contextlib.contextmanager
def as_part_of_call() -> Iterator[None]:
    """Run a tool that other code has called. That code must be cancelled, even if the tool's thread cannot be."""
    threads = _threads.get()
    token = _threads.set(threads and _Threads(threads.ends))
    try:
        yield
    finally:
        _threads.reset(token)


def watched(func: Callable[..., T]) -> Callable[..., T]:
    """Wrap a sync function, so that a retry of the current call waits until it has returned."""
    if (threads := _threads.get()) is None:
        return func

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> T:
        threads.ends.append(end := Future[None]())
        try:
            return func(*args, **kwargs)
        finally:
            end.set_result(None)

    return call


class RunningCalls:
    """The calls of one attempt that have started and have no outcome.

    Attributes:
        nested: The ends of what nested runs have left running, and that still needs this attempt's log. Also
            those of the nested runs that hold a folder, which a retry needs back.
        closed: Done once the attempt has released its log and all else that it held.
    """

    def __init__(self) -> None:
        self.nested: list[Future[None]] = []
        self.closed = Future[None]()
        self._calls: dict[_Task[Any], _Threads] = {}

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Await a call's work. A cancellation does not reach work that only waits for an unstoppable thread."""
        threads, context = _Threads(), copy_context()
        context.run(_threads.set, threads)
        task = _Task(work, context=context)
        self._calls[task] = threads
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as cancellation:
            threads.left_running = threads.unstoppable
            if threads.left_running or not task.cancel(*cancellation.args[:1]):
                raise
        result = await task
        del self._calls[task]
        return result

    def abandon(self) -> None:
        """Stop waiting for the calls that the SDK has cancelled."""
        for task in self._calls:
            task.cancel()

    def close_later(self, location: str, run_id: str, resources: contextlib.AsyncExitStack) -> list[Future[None]]:
        """If any of the calls' threads are still running, take over `resources` and close them after those.

        Returns the ends of all that goes on in the background.
        """
        calls = list(self._calls.items())
        running = [end for _, threads in calls for end in threads.ends if not end.done()]
        running += [end for end in self.nested if not end.done()]
        running += [
            _let_finish(task)
            for task, threads in calls
            if (threads.unstoppable or threads.left_running) and not task.done()
        ]
        if not running:
            return []
        key, taken = _key(location, run_id), resources.pop_all()

        async def wait_and_close() -> None:
            async with taken:
                try:
                    await asyncio.wait([asyncio.wrap_future(end) for end in running])
                except asyncio.CancelledError:
                    logger.warning("Gave up waiting for a sync tool of run %r. Its result is not recorded.", run_id)
                    raise

        _left_running[key] = ends = [*running, _let_finish(_Task(wait_and_close()))]
        for end in ends:
            end.add_done_callback(lambda _: all(end.done() for end in ends) and _left_running.pop(key, None))
        return ends


async def wait_for_earlier_attempt(location: str, run_id: str) -> None:
    if ends := _left_running.get(_key(location, run_id)):
        logger.warning("Run %r is waiting for a sync tool or a run that its cancelled attempt left running.", run_id)
        await asyncio.wait([asyncio.wrap_future(end) for end in ends])


async def finish_lingering_calls() -> None:
    """Give the calls that have outlasted their runs on this loop ten seconds to be recorded, before the loop stops."""
    if tasks := [task for task in list(_tasks) if task.get_loop() is asyncio.get_running_loop()]:
        await asyncio.wait(tasks, timeout=_SHUTDOWN_SECONDS)


def _key(location: str, run_id: str) -> tuple[int, str, str]:
    return os.getpid(), location, run_id  # A forked child has none of its parent's threads.


def _let_finish(task: _Task[Any]) -> Future[None]:
    """Return a future for the task's end, which any thread can wait for."""
    end = Future[None]()

    def ended(_: object) -> None:
        _tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.warning("A call that outlasted its cancelled run has no recorded outcome.", exc_info=error)
        end.set_result(None)

    task.grace = _SHUTDOWN_SECONDS
    task.add_done_callback(ended)
    _tasks.add(task)
    return end
