"""Record what a tool does to a session, so that a replay can do it again to a session that has lost it.

A tool has the user's own session and not our proxy, so its edits are found by comparing the session's latest items. A
call's record holds all the edits since the first call of its turn began, so parallel calls can replay in any order.
"""

import asyncio
import copy
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from agents import OpenAIConversationsSession, Session

from flyteplugins.agents.core.adapter import Json, Outcome, Run, to_json, uncancelled

from . import _sdk
from ._session import ALL, RecordedSession, Wrapper, key_of

logger = logging.getLogger("flyteplugins.agents")

_EDITS = "$sessions"
_LATEST = 8  # How many of a session's latest items are compared.


class SessionEdits:
    """The edits that the calls of one attempt make to one session."""

    def __init__(self, session: Session | RecordedSession, run: Run) -> None:
        self._recorded = session if isinstance(session, RecordedSession) else None
        self._proxy = self._recorded or _sdk.SessionProxy(session)
        self._run = run
        self._lock = asyncio.Lock()
        self._position: str | None = None
        self._before: list[str] = []

    @property
    def can_be_lost(self) -> bool:
        return self._run.options.durable and not isinstance(self._proxy.session, OpenAIConversationsSession)

    async def begin(self, wrapper: Wrapper) -> None:
        async with self._lock:
            if self._position != (position := self._run.branch().position):
                self._before = list(map(key_of, await self._read(_LATEST, wrapper)))
                self._position = position

    async def find(self, wrapper: Wrapper) -> Json:
        """Describe the edits since `begin`, or return `None` if there are none."""
        try:
            if list(map(key_of, await self._read(_LATEST, wrapper))) == self._before:
                return None
            items = await self._read(ALL, wrapper)
        except Exception:  # The call has acted, and would run again if this cost it its result.
            logger.warning("Could not record what a tool of run %r did to its session.", self._run.id, exc_info=True)
            return None
        end = _end_of(self._before, list(map(key_of, items)), is_whole=len(self._before) < _LATEST)
        return {"before": self._before, "items": to_json(items[end:]), "replaces": end is None}

    async def restore(self, edits: Json, wrapper: Wrapper) -> None:
        """Make recorded edits again if the session is as it was before them, or this attempt is refilling it."""
        if self._run.forked:
            return
        async with self._lock:
            held = list(map(key_of, await self._read(ALL, wrapper)))
            before, items = edits["before"], copy.deepcopy(edits["items"])
            keys, is_refilling = list(map(key_of, items)), bool(self._recorded and self._recorded.is_rewriting)
            end = _end_of(before, held, is_whole=len(before) < _LATEST)
            if edits["replaces"]:
                if end != len(held) and not (is_refilling and _end_of(before[-1:], held) is not None):
                    return
                await self._proxy.call("clear_session", wrapper=wrapper)
            elif end is not None and held[end:] == keys[: len(held) - end]:
                items = items[len(held) - end :]
            elif is_refilling:
                items = _without(items, held[_end_of(before[-1:], held) :])
            else:
                self._warn_if_missing(_without(items, held))
                return
            if items:
                await self._proxy.call("add_items", items, wrapper=wrapper)

    def _warn_if_missing(self, missing: list[Json]) -> None:
        if missing and not hasattr(self._proxy.session, "run_compaction"):
            logger.warning(
                "A session lacks items that a tool of run %r added in an earlier attempt. They are not written again, "
                "since it has changed in other ways too. Fill an emptied session in the same way at each start.",
                self._run.id,
            )

    async def _read(self, limit: int, wrapper: Wrapper) -> list[Json]:
        return list(await self._proxy.call("get_items", limit=limit, wrapper=wrapper))[-limit:]


async def with_edits(
    sessions: Sequence[SessionEdits | None],
    wrapper: Wrapper,
    step: Callable[[Callable[[], Awaitable[Outcome]]], Awaitable[Outcome]],
    execute: Callable[[], Awaitable[Outcome]],
) -> Outcome:
    """Return `step(execute)`, and record or restore what `execute` did to each of the sessions."""
    watched = {str(place): one for place, one in enumerate(sessions) if one and one.can_be_lost}

    async def execute_and_compare() -> Outcome:
        for one in watched.values():
            await one.begin(wrapper)
        outcome = await execute()
        with uncancelled():
            found = {place: edits for place, one in watched.items() if (edits := await one.find(wrapper))}
        return replace(outcome, extra={_EDITS: found, "extra": outcome.extra}) if found else outcome

    outcome = await step(execute_and_compare if watched else execute)
    if not (outcome.extra and _EDITS in outcome.extra):
        return outcome
    if outcome.replayed:
        for place, edits in outcome.extra[_EDITS].items():
            if place in watched:
                await watched[place].restore(edits, wrapper)
    return replace(outcome, extra=outcome.extra["extra"])


def _end_of(part: list[str], keys: list[str], *, is_whole: bool = False) -> int | None:
    """Return where `part` last ends in `keys`. If it was the whole session, it can only be at the start."""
    starts = [0] if is_whole else range(len(keys) - len(part), -1, -1)
    return next((start + len(part) for start in starts if keys[start : start + len(part)] == part), None)


def _without(items: list[Json], keys: list[str]) -> list[Json]:
    """Return the items that are left once each key has taken one away."""
    counts, left = Counter(keys), []
    for item in items:
        counts[key := key_of(item)] -= 1
        if counts[key] < 0:
            left.append(item)
    return left
