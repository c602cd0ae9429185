"""Handles the SIGTERM that a Flyte worker gets when its action is aborted or times out."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Iterator

from .context import current_task


@contextlib.contextmanager
def cancelled_by_sigterm() -> Iterator[None]:
    """Turn SIGTERM into a cancellation of the block, and end the process only after the block has cleaned up.

    By default the signal would end the worker at once. This does nothing outside a cluster, off the main thread, or if
    the program has its own handler.
    """
    task, running = current_task(), asyncio.current_task()
    can_handle = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if not (task and task.on_cluster and running and can_handle):
        yield
        return
    loop, received = asyncio.get_running_loop(), []
    loop.add_signal_handler(signal.SIGTERM, lambda: received.append(running.cancel()))
    try:
        yield
    finally:
        loop.remove_signal_handler(signal.SIGTERM)
        if received:
            signal.raise_signal(signal.SIGTERM)
