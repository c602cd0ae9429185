"""A step's turn at the folder. Only one step writes at a time, so each capture has the work of that step alone."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar

from .._errors import AgentError
from .._text import logger
from .history import Steps
from .identity import identity_of
from .recorder import Recorder
from .tree import Changes


class Hold:
    """One execution of a step that may write. It lets others have the folder while it only waits.

    Args:
        folder: The recorder of the run's folder.
        steps: The steps that this one is nested in, outermost first, and then the step itself.
        report: A callback that gets the old nodes and the new ones whenever the step has changed something.
    """

    def __init__(self, folder: Recorder, steps: Steps, report: Callable[[Changes, Changes], Awaitable[None]]) -> None:
        self.folder = folder
        self.steps = steps
        self.has_ended = False
        self._report = report
        self._token: object | None = None
        self._pauses = 0

    async def take(self, *, after_wait: bool = False) -> None:
        """Wait for the folder. What has changed during a wait is not this step's work."""
        folder, token = self.folder, self._token or object()
        self._token = token
        await folder.writers.acquire(token)
        if after_wait and self._token is token:
            await folder.capture()
        if self._token is token:  # Otherwise another branch of the step has paused it meanwhile.
            await folder.heartbeat.begin(self.steps, identity_of(folder.root))

    async def finish(self) -> None:
        """Capture the step's work. Its outcome may be recorded once this has returned."""
        self.has_ended = True
        if self._token is None or not self.folder.writers.is_held_by(self._token):
            await self.take()
        await self._give_back(goes_on=False)

    async def fail(self) -> None:
        """Capture the work of a step that has raised, so that it is in no other step's capture."""
        self.has_ended = True
        try:
            await self._give_back(goes_on=True)
        except AgentError:
            logger.debug("The files of a failed step were not captured.", exc_info=True)

    def abandon(self) -> None:
        """Let go without a capture. If the step had the folder, the heartbeat shows a retry what it changed."""
        self.has_ended, token, self._token = True, self._token, None
        self.folder.writers.release(token)

    @contextlib.asynccontextmanager
    async def paused(self, *, is_wait: bool = False) -> AsyncIterator[None]:
        """Let other steps have the folder within the block. After a cancellation, the step does not get it back."""
        self._pauses += 1
        try:
            await self._give_back(goes_on=True)
            yield
        except Exception:
            await self._resume(is_wait)
            raise
        except BaseException:
            self._pauses -= 1
            raise
        await self._resume(is_wait)

    async def _resume(self, after_wait: bool) -> None:
        self._pauses -= 1
        if not (self._pauses or self.has_ended):
            await self.take(after_wait=after_wait)

    async def _give_back(self, *, goes_on: bool) -> None:
        folder, token, self._token = self.folder, self._token, None
        try:
            if token and folder.writers.is_held_by(token):
                before, changes = await folder.capture(self.steps)
                await folder.heartbeat.end(goes_on=goes_on)
                await self._report(before, changes)
        finally:
            folder.writers.release(token)


current_hold: ContextVar[Hold | None] = ContextVar("flyteplugins.agents.hold", default=None)


def pausing(hold: Hold | None, *, is_wait: bool = False) -> contextlib.AbstractAsyncContextManager[None]:
    return hold.paused(is_wait=is_wait) if hold else contextlib.nullcontext()


def not_writing() -> contextlib.AbstractAsyncContextManager[None]:
    """Say that the current tool call writes nothing within this block, so that other calls may have the folder."""
    return pausing(current_hold.get())
