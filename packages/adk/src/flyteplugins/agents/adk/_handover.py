"""Hand events from a task to an async generator, one at a time."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, TypeAlias

from google.adk.events import Event

from . import _sdk

# Hands over an event, and returns once the reader wants the next. It returns false if the reader has had its last.
Give: TypeAlias = Callable[[Event], Awaitable[bool]]


class Handover(asyncio.Task[None]):
    """A task that stands still at each event until its reader asks for the next, as ADK's own generators do.

    A run needs a task of its own, since it is suspended by cancelling that task and keeps its state in context
    variables. When the reader stops, the task is cancelled, unless `is_last` says that the reader has had all that it
    needs. The task is then left to finish.

    Attributes:
        is_ending: The reader has stopped.
    """

    def __init__(self, work: Callable[[Give], Coroutine[Any, Any, None]], is_last: Callable[[Event], bool]) -> None:
        super().__init__(work(self._give))
        self.is_ending = False
        self._is_last = is_last
        self._offers: asyncio.Queue[tuple[Event, asyncio.Future[bool]] | None] = asyncio.Queue()
        self._with_reader: tuple[Event, asyncio.Future[bool]] | None = None
        self._is_finishing = False
        self._has_reader = True
        self.add_done_callback(self._on_done)

    async def _give(self, event: Event) -> bool:
        if self._is_finishing:
            return False
        if not self._has_reader:  # The work has swallowed its cancellation.
            raise asyncio.CancelledError
        self._offers.put_nowait((event, wants_more := self.get_loop().create_future()))
        return bool(await wants_more)

    def _on_done(self, _: object) -> None:
        self._offers.put_nowait(None)
        if not self.cancelled():
            self.exception()  # A reader that has stopped does not ask for it.

    def cancel(self, msg: Any = None) -> bool:
        # The check is here, since after a `break` at the end of a program, `asyncio.run` is the first to cancel.
        self.is_ending = True
        if self._with_reader and not self._with_reader[1].done() and self._is_last(self._with_reader[0]):
            self._is_finishing = True
            self._with_reader[1].set_result(False)
        return not self._is_finishing and super().cancel(msg)

    def _finish(self) -> None:
        self._is_finishing = True
        while not self._offers.empty():
            if (offer := self._offers.get_nowait()) and not offer[1].done():
                offer[1].set_result(False)

    async def events(self) -> AsyncGenerator[Event, None]:
        """Yield the task's events, and then raise whatever it raised."""
        latest: Event | None = None
        try:
            while offer := await self._offers.get():
                self._with_reader, latest = offer, offer[0]
                yield offer[0]
                self._with_reader = None
                if not offer[1].done():
                    offer[1].set_result(True)
        except asyncio.CancelledError as error:
            # `Runner.run` reads ahead of its caller, so a `break` at the last answer arrives after that event.
            if _sdk.is_break_in_sync_run(error) and latest and self._is_last(latest):
                self._finish()
            raise
        finally:
            self._has_reader = False
            if not self.done():
                self.cancel()
                await asyncio.wait([self])
        self.result()
