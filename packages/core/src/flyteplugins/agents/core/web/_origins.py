"""Finds the request that led to a wait."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import Any

from .._api import JournalError, NotFoundError, Wait
from ._access import Viewer

_MOST_KEPT = 500
_PATIENCE_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The nearest run around a wait that has an input.

    Attributes:
        run_id: The run to link to, which is within the user's scope.
    """

    run_id: str
    agent: str = ""
    input: Any = None
    labels: dict[str, str] = field(default_factory=dict)


class Origins:
    """Remembers each open wait's origin, since finding it reads a run's log, and the inbox asks again and again."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, frozenset[tuple[str, str]]], Origin] = {}

    async def of(self, wait: Wait, viewer: Viewer) -> Origin:
        key = (wait.id, frozenset(viewer.user.labels.items()))
        try:
            origin = self._kept.pop(key, None) or await asyncio.wait_for(_find(wait, viewer), _PATIENCE_SECONDS)
        except (NotFoundError, JournalError, TimeoutError):  # A wait can be settled even if its log is elsewhere.
            return Origin(run_id=wait.run_id)
        self._kept[key] = origin
        if len(self._kept) > _MOST_KEPT:
            del self._kept[next(iter(self._kept))]
        return origin


async def _find(wait: Wait, viewer: Viewer) -> Origin:
    run = await viewer.get(wait.asked_by)
    given = await _input_of(run.id, viewer)
    while given is None and run.parent:  # A question is a run of its own, without an input.
        run = await viewer.get(run.parent)
        given = await _input_of(run.id, viewer)
    return Origin(run_id=wait.run_id, agent=run.agent, input=given, labels=run.labels)


async def _input_of(run_id: str, viewer: Viewer) -> Any:
    async with contextlib.aclosing(viewer.runs.watch(run_id)) as events:
        async for event in events:
            if event.run_id == run_id:
                return event.data["input"] if event.type == "agent_start" else None
    return None
