"""Chooses a run's id. Among alike calls in one task or tool call, each finds the record that is its own."""

import asyncio
import contextlib
import itertools
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future

from .._codec import digest
from .._errors import RunConflictError
from .._journal.choice import Stores
from .._journal.protocol import Store
from .._records.entries import AttemptStarted
from .._text import logger
from .fields import differences
from .identity import (
    OTHER_BRANCH_SECONDS,
    Caller,
    Identity,
    Occurrences,
    RunClaim,
    RunNamespace,
    another_callers,
    derived_ids,
)
from .options import RunOptions
from .trail import Spot, Trail, own_record


@contextlib.asynccontextmanager
async def identify(
    namespace: RunNamespace | None, caller: Caller, options: RunOptions, stores: Stores
) -> AsyncIterator[Identity]:
    """Give a run its id for as long as it is live. If it raises, the same call gets the same id again."""
    if options.run_id:
        yield Identity(run_id=options.run_id, stored=True)
        return
    if namespace is None or not options.durable:
        yield Identity(run_id=uuid.uuid4().hex[:20], stored=False)
        return

    search = _Search(namespace, caller, options, stores)
    live = search.known.live
    with namespace.lock:
        _check_can_be_told_apart(caller, live)
        live.append(search.claim)
    try:
        if namespace.find_key:
            namespace.key, namespace.find_key = await namespace.find_key(), None
        identity = await search.choose()
        try:
            yield identity
            search.claim.returned = True
        except BaseException:
            with namespace.lock:
                del search.known.claims[identity.occurrence]
            raise
    finally:
        with namespace.lock:
            live.remove(search.claim)
        search.claim.let_next_choose()


class _Search:
    """Finds the occurrence for one call: the recorded run that has its context, or else the first that is free."""

    def __init__(self, namespace: RunNamespace, caller: Caller, options: RunOptions, stores: Stores) -> None:
        self.claim = RunClaim(caller)
        self.known = namespace.occurrences.setdefault(digest([caller.name, caller.input_digests[0]], 20), Occurrences())
        self._namespace = namespace
        self._caller = caller
        self._options = options
        self._stores = stores

    @property
    def _journal(self) -> Store:
        return self._stores.shared if self._namespace.pinned else self._stores.of_flyte_run

    async def choose(self) -> Identity:
        caller = self._caller
        if not (caller.context or caller.hint or len(caller.input_digests) > 1):
            return self._take(None, caller.input_digests[0])
        await self._wait_in_line()
        if former := await self._in_format_1():
            return former
        others, fitting = await self._unclaimed()
        if fitting is None and others and self.known.last_in_line is not self.claim.recorded:
            await self._let_others_choose(0)  # The calls behind this one may be those that the records belong to.
            others, fitting = await self._unclaimed()
        while self._is_kept_for_its_branch(fitting):
            await self._let_others_choose(0.02)
            others, fitting = await self._unclaimed()
        if fitting is None and others:
            fitting = await self._without_match(others)
        return self._take(fitting, caller.input_digests[0])

    def _is_kept_for_its_branch(self, occurrence: int | None) -> bool:
        """Another branch's record is taken only if nobody comes for it, as when a deploy has put a step before it."""
        start = None if occurrence is None else self.known.starts.get(occurrence)
        if not (start and self._caller.is_of_another_branch(start)):
            return False
        self.known.branches_due = self.known.branches_due or time.monotonic() + OTHER_BRANCH_SECONDS
        return time.monotonic() < self.known.branches_due

    async def _let_others_choose(self, seconds: float) -> None:
        self.claim.let_next_choose()
        self.claim.recorded = Future()
        if seconds:
            await asyncio.sleep(seconds)
        await self._wait_in_line()

    async def _wait_in_line(self) -> None:
        """Calls choose one at a time, and each records its start first. So the recorded occurrences have no gaps."""
        with self._namespace.lock:
            ahead, self.known.last_in_line = self.known.last_in_line, self.claim.recorded
        if ahead and not ahead.done():
            await asyncio.wait([asyncio.wrap_future(ahead)])

    async def _in_format_1(self) -> Identity | None:
        for input_digest in self._caller.input_digests[1:]:
            known = self._namespace.occurrences.setdefault(digest([self._caller.name, input_digest], 20), Occurrences())
            start = await self._read_start(input_digest, _first_free(known))
            if start and start.input_digest == input_digest:
                self.known = known
                return self._take(None, input_digest)
        return None

    async def _unclaimed(self) -> tuple[dict[int, AttemptStarted], int | None]:
        """The recorded runs that belong to other callers, and the one that fits this caller best, if any does."""
        others, fitting, starts = {}, dict[int, AttemptStarted](), self.known.starts
        for number in itertools.count():
            if number in self.known.claims:
                continue
            if starts.get(number) is None:
                starts[number] = await self._read_start(self._caller.input_digests[0], number)
            if (start := starts[number]) is None:
                break
            if self._caller.differences(start):
                others[number] = start
            elif start.hint == self._caller.hint:
                return others, number
            else:
                fitting[number] = start
        if fitting and self._caller.trail:
            return others, self._own_wait(self._caller.trail, fitting, unrecorded=number)
        return others, min(fitting, default=None)

    def _own_wait(self, trail: Trail, records: dict[int, AttemptStarted], *, unrecorded: int) -> int:
        numbers = {self._id_of(number): number for number in records}
        spots = {run_id: Spot.of(records[number].hint) for run_id, number in numbers.items()}
        if own := own_record(Spot.of(self._caller.hint), trail, spots, self.known.ids):
            return numbers[own]
        is_latest = max(records) > max(self.known.claims, default=-1)
        if is_latest and spots[self._id_of(max(records))].follows not in {"", *self._namespace.opened}:
            logger.warning(
                "%s starts anew, although an earlier attempt has waited alike. That wait came after a step which this "
                "attempt has not come to, so it may be about something else.",
                self._caller.name,
            )
        return unrecorded

    def _id_of(self, occurrence: int) -> str:
        return derived_ids(self._namespace.key, self._caller.name, self._caller.input_digests[0], occurrence)[1]

    async def _read_start(self, input_digest: str, occurrence: int) -> AttemptStarted | None:
        _, run_id = derived_ids(self._namespace.key, self._caller.name, input_digest, occurrence)
        async with self._journal.connected():
            found = await self._journal.get(run_id, summary=True)
        return found.state.first_attempt if found else None

    async def _without_match(self, others: dict[int, AttemptStarted]) -> int:
        possible = [number for number, start in others.items() if not await self._is_known_as_other(number, start)]
        if not possible or self._options.on_drift == "rerun":  # A new run, which leaves the others their records.
            return next(n for n in itertools.count() if n not in others and n not in self.known.claims)
        number = min(possible, key=lambda number: len(self._caller.differences(others[number])))
        if self._options._accepts_drift:
            return number
        raise another_callers(self._caller.name, self._caller.differences(others[number]))

    async def _is_known_as_other(self, occurrence: int, start: AttemptStarted) -> bool:
        """Whether a run that failed in this attempt is an earlier caller's in a loop, and not this one's last try."""
        if (run_id := self._id_of(occurrence)) not in self._namespace.opened:
            return False
        returned = (claim.caller for claim in list(self.known.claims.values()) if claim.returned)
        if any(set(self._caller.differences(start)) & set(other.differences(start)) for other in returned):
            return True
        async with self._journal.connected():
            found = await self._journal.get(run_id, summary=True)
        return found is None or found.state.length <= 2 * found.state.attempts  # It has no step that could repeat.

    def _take(self, occurrence: int | None, input_digest: str) -> Identity:
        namespace, caller = self._namespace, self._caller
        with namespace.lock:
            if occurrence is None or occurrence in self.known.claims:
                occurrence = _first_free(self.known)
            self.known.claims[occurrence] = self.claim
            self.known.starts.pop(occurrence, None)
            origin, run_id = derived_ids(namespace.key, caller.name, input_digest, occurrence)
            namespace.opened.add(run_id)
            self.known.ids.add(run_id)
        return Identity(
            run_id=run_id, stored=True, origin=origin, occurrence=occurrence, namespace=namespace, claim=self.claim
        )


def _first_free(known: Occurrences) -> int:
    return next(number for number in itertools.count() if number not in known.claims)


def _check_can_be_told_apart(caller: Caller, live: Sequence[RunClaim]) -> None:
    for other in live:
        if different := _only_by_arguments(other.caller, caller):
            # Both fail: a retry may start them in the other order, and the first would get the wrong records.
            other.conflict = _conflict(caller.name, different)
            if other.on_conflict:
                other.on_conflict(other.conflict)
            raise _conflict(caller.name, different)


def _only_by_arguments(first: Caller, second: Caller) -> list[str]:
    """The arguments in which two calls differ, unless their stored contexts tell them apart."""
    if first.context and second.context and differences(first.context, second.context):
        return []
    names = first.arguments.keys() | second.arguments.keys()
    return sorted(name for name in names if not _same(first.arguments.get(name), second.arguments.get(name)))


def _same(first: object, second: object) -> bool:
    try:
        return first is second or bool(first == second)
    except (TypeError, ValueError, RecursionError):  # Arrays, and graphs with cycles, have no plain answer.
        return False


def _conflict(name: str, different: list[str]) -> RunConflictError:
    return RunConflictError(
        f"Two runs of the agent {name!r} overlap with the same input, but differ in {', '.join(different)}. "
        "A retry could not tell them apart. Give each its own name= or run_id=."
    )
