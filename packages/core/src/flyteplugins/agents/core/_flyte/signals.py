"""How a worker hears that its action was aborted or has timed out."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Iterator

from .context import current_task


@contextlib.contextmanager
def cancelled_by_sigterm() -> Iterator[None]:
    """Have SIGTERM cancel the block, and end the worker only once that has unwound. Flyte would end it at once."""
    task, running = current_task(), asyncio.current_task()
    is_ours = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if not (task and task.on_cluster and running and is_ours):
        yield
        return
    loop, heard = asyncio.get_running_loop(), []
    loop.add_signal_handler(signal.SIGTERM, lambda: heard.append(running.cancel()))
    try:
        yield
    finally:
        loop.remove_signal_handler(signal.SIGTERM)
        if heard:
            signal.raise_signal(signal.SIGTERM)
