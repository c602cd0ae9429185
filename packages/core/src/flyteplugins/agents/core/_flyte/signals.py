"""Handles the SIGTERM that a Flyte worker gets when its action is aborted or times out, or its pod is evicted."""

import asyncio
import contextlib
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from .context import current_task


def cancelled_by_sigterm() -> contextlib.AbstractContextManager[None]:
    """Turn SIGTERM into a cancellation of the block, and end the process only after the block has cleaned up."""
    running = asyncio.current_task()
    return deferring_sigterm(running.cancel) if running else contextlib.nullcontext()


@contextlib.contextmanager
def deferring_sigterm(callback: Callable[[], object], *, seconds: float = math.inf) -> Iterator[None]:
    """On SIGTERM, call back, and end the process when the block has ended or `seconds` have passed.

    By default the signal would end the worker at once. This does nothing outside a cluster, off the main thread, or if
    the program has its own handler.
    """
    task = current_task()
    can_handle = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if not (task and task.on_cluster and can_handle):
        yield
        return
    loop, is_received = asyncio.get_running_loop(), False

    def receive() -> None:
        nonlocal is_received
        is_received = True
        if seconds < math.inf:
            loop.call_later(seconds, _die)
        callback()

    loop.add_signal_handler(signal.SIGTERM, receive)
    try:
        yield
    finally:
        loop.remove_signal_handler(signal.SIGTERM)
        if is_received:
            _die()


def _die() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # A container's first process outlives a signal that it does not handle.
