"""Ask a yes-or-no question at the terminal, without blocking the event loop."""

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
    """Return the answer, or `None` if there is no terminal or its input ends.

    Questions are asked one at a time, and only what is typed after a prompt answers it.
    """
    if (keyboard := _keyboard()) is None:
        return None
    while not _asking.acquire(blocking=False):  # noqa: ASYNC110 - the holder may be on another event loop
        await asyncio.sleep(_POLL_SECONDS)
    try:
        while True:
            await _discard_typeahead(keyboard)
            print(f"{question} [y/n] ", end="", file=sys.stderr, flush=True)
            if not (line := await _line(keyboard)):
                print(file=sys.stderr)
                return None
            if (answer := _ANSWERS.get(line.strip().lower())) is not None:
                return answer
            print("Answer y or n.", file=sys.stderr)
    except asyncio.CancelledError:
        _discard_input(keyboard)  # A half-typed answer must not reach the shell.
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


async def _discard_typeahead(keyboard: int) -> None:
    while not _in_foreground(keyboard):  # noqa: ASYNC110 - there is no event for this
        await asyncio.sleep(_POLL_SECONDS)
    _discard_input(keyboard)


def _discard_input(keyboard: int) -> None:
    if _in_foreground(keyboard):
        with contextlib.suppress(termios.error):  # The terminal has gone.
            termios.tcflush(keyboard, termios.TCIFLUSH)


async def _line(keyboard: int) -> str:
    while not (_in_foreground(keyboard) and select.select([keyboard], [], [], 0)[0]):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    try:
        return os.read(keyboard, 4096).decode(errors="replace")
    except OSError:  # The terminal has gone.
        return ""


def _in_foreground(keyboard: int) -> bool:
    """Whether this process may use the terminal. The system stops a background job that reads or flushes it."""
    try:
        return os.tcgetpgrp(keyboard) == os.getpgrp()
    except OSError:
        return True
