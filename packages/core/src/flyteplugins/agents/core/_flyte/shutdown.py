"""Keeps obstore from aborting a process whose work is done.

obstore hands each result to the event loop from a Rust thread. If the interpreter shuts down before that thread has
left Python, the process dies of SIGABRT. Flyte uploads a task's outputs just before it exits, takes such a death for a
lost pod, and runs the finished task again.
"""

import atexit
import functools
import gc
import sys
import time
import traceback

_PATIENCE_SECONDS = 2
_POLL_SECONDS = 0.002


@functools.cache
def exit_cleanly() -> None:
    """Make this process wait at its exit until every result has been handed over."""
    atexit.register(_wait_for_handovers)


def _wait_for_handovers() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    was_collecting = gc.isenabled()
    gc.disable()  # On Python 3.11, a collection inside `sys._current_frames` can deadlock.
    while _is_handing_over() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if was_collecting:
        gc.enable()


def _is_handing_over() -> bool:
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_code.co_name == "call_soon_threadsafe" for frame in frames)
