"""Run a coroutine where the SDK's `run_sync` would, since tools and sessions may be bound to a thread or its loop."""

import asyncio
import contextlib
import threading
import warnings
import weakref
from collections.abc import Coroutine
from typing import Any, TypeVar

from flyteplugins.agents.core import run_coro_sync
from flyteplugins.agents.core.adapter import finish_lingering_calls

T = TypeVar("T")


def run_on_this_thread(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on this thread's default loop. If one is running here, which the SDK refuses, use another thread."""
    if _has_running_loop():
        return run_coro_sync(work)
    loop = _default_loop()
    task = loop.create_task(work)
    try:
        return loop.run_until_complete(task)
    except BaseException as error:
        task.cancel()  # After Ctrl-C, the run must end its attempt, and not go on when the loop is next used.
        while not task.done():
            try:
                loop.run_until_complete(task)
            except BaseException as again:  # Each task that Ctrl-C passes through raises it out of the loop.
                if again is not error and not task.done():
                    raise
        loop.run_until_complete(finish_lingering_calls())
        raise


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _default_loop() -> asyncio.AbstractEventLoop:
    with contextlib.suppress(RuntimeError), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is no current event loop", DeprecationWarning)
        if not (loop := asyncio.get_event_loop()).is_closed():
            return loop
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    weakref.finalize(threading.current_thread(), loop.close).atexit = False
    return loop
