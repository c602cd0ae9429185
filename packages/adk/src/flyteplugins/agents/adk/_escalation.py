"""Keep an escalation from cancelling the replay of what other branches had already done.

A sub-agent that escalates ends its `ParallelAgent`, which cancels the other branches. A replay takes no time for the
model, so the escalation could come before they have given their events again, and later agents would miss their work.
"""

import asyncio
import logging

from google.adk.events import Event

from flyteplugins.agents.core.adapter import Json, Run

from ._notes import read_note

logger = logging.getLogger("flyteplugins.agents")

# How long to wait for the other branches, whose callbacks may in turn be waiting for the one that escalates.
_PATIENCE_SECONDS = 10


class BranchProgress:
    """Counts the events of each branch in one run of a `ParallelAgent`, and records how far each has come."""

    def __init__(self, run: Run, name: str, branches: list[str]) -> None:
        self._run, self._name = run, name
        self._given = dict.fromkeys(branches, 0)
        self._not_awaited: set[str] = set()
        self._changed = asyncio.Condition()

    async def add(self, event: Event) -> None:
        """Count an event, if it is from one of the branches."""
        for branch in self._given:
            if f"{event.branch}.".startswith(f"{branch}."):
                self._given[branch] += 1
                await self._mark(f"{branch}/{self._given[branch]}")
                async with self._changed:
                    self._changed.notify_all()

    async def stop_waiting_for(self, branch: str) -> None:
        """Say that a branch has ended or escalates. It may have given fewer events than in an earlier attempt."""
        self._not_awaited.add(branch)
        async with self._changed:
            self._changed.notify_all()

    async def record_exit(self) -> None:
        """Record that the journal has the branches' events, so that a replay need not wait for them."""
        await self._mark("exited")

    async def wait_for_others(self, own: str) -> None:
        """Wait until each branch but `own` has come as far as in any earlier attempt."""
        if await self._is_marked("exited"):
            return
        await self.stop_waiting_for(own)
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS), self._changed:
                for branch in self._given:
                    while await self._is_behind(branch):
                        await self._changed.wait()
        except TimeoutError:
            logger.warning(
                "In run %r, %s escalates before the other branches have been replayed. Later agents see less work.",
                self._run.id,
                own,
            )

    async def _is_behind(self, branch: str) -> bool:
        return branch not in self._not_awaited and await self._is_marked(f"{branch}/{self._given[branch] + 1}")

    async def _mark(self, name: str) -> None:
        async def read() -> Json:
            return True

        await self._run.once(f"{self._name}/{name}", read)

    async def _is_marked(self, name: str) -> bool:
        try:
            return bool(await read_note(self._run, f"{self._name}/{name}"))
        except LookupError:
            return False
