"""A yes-or-no question at the terminal, which never blocks the event loop and can be withdrawn."""

import asyncio
import contextlib
import os
import select
import sys
import termios
import threading

_ANSWERS = {"y": True, "yes": True, "n": False, "no": False}
_POLL_SECONDS = 0.05
_asking = threading.Lock()


async def confirm(question: str) -> bool | None:
    """The answer, or `None` if there is no terminal or its input ends. Questions are put one at a time."""
    if (keyboard := _keyboard()) is None:
        return None
    while not _asking.acquire(blocking=False):  # noqa: ASYNC110 - the holder may be on another event loop
        await asyncio.sleep(_POLL_SECONDS)
    try:
        while True:
            print(f"{question} [y/n] ", end="", file=sys.stderr, flush=True)
            if not (line := await _line(keyboard)):
                print(file=sys.stderr)
                return None
            if (answer := _ANSWERS.get(line.strip().lower())) is not None:
                return answer
            print("Answer y or n.", file=sys.stderr)
    except asyncio.CancelledError:
        # What was typed for this question must not answer the next.
        with contextlib.suppress(termios.error):
            termios.tcflush(keyboard, termios.TCIFLUSH)
        print("(withdrawn)", file=sys.stderr)
        raise
    finally:
        _asking.release()


def _keyboard() -> int | None:
    try:
        keyboard = sys.stdin.fileno()
    except (AttributeError, OSError, ValueError):
        return None
    return keyboard if os.isatty(keyboard) else None


async def _line(keyboard: int) -> str:
    while not (_in_foreground(keyboard) and select.select([keyboard], [], [], 0)[0]):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    try:
        return os.read(keyboard, 4096).decode(errors="replace")
    except OSError:  # The terminal has gone.
        return ""


def _in_foreground(keyboard: int) -> bool:
    """A background job that reads its terminal is stopped."""
    try:
        return os.tcgetpgrp(keyboard) == os.getpgrp()
    except OSError:
        return True
