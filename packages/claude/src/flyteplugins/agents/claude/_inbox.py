"""The messages that a client's program has yet to read."""

import asyncio
import collections
from collections.abc import Callable

import claude_agent_sdk as sdk

# How much later than in the first attempt the program may come to its `interrupt` call.
_MARGIN_SECONDS = 1


class Inbox:
    """Keeps the end of a response that was interrupted from the program, until a replay calls `interrupt` too.

    The replay itself reaches that end at once, but a program may count on getting it only after the call. One that
    does not call `interrupt` this time gets the end once as much time has passed as in the first attempt.

    Attributes:
        unread: The program takes these itself, so a wait that is cancelled in another thread cannot lose one.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.unread = collections.deque[sdk.Message]()
        self._on_change = on_change
        self._held = collections.deque[tuple[float, list[sdk.Message]]]()
        self._timer: asyncio.TimerHandle | None = None

    def put(self, message: sdk.Message) -> None:
        (self._held[-1][1] if self._held else self.unread).append(message)
        self._on_change()

    def hold(self, seconds: float) -> None:
        """Keep back the messages from here on until `release`, or for about `seconds`."""
        self._held.append((seconds, []))
        self._start_timer()

    def release(self) -> bool:
        """End the earliest hold, and return whether there was one."""
        if self._timer is None:
            return False
        self._timer.cancel()
        self._timer = None
        self.unread.extend(self._held.popleft()[1])
        self._start_timer()
        self._on_change()
        return True

    def release_all(self) -> None:
        while self._held:
            self.release()
        self._on_change()

    def _start_timer(self) -> None:
        if self._held and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._held[0][0] + _MARGIN_SECONDS, self.release)
