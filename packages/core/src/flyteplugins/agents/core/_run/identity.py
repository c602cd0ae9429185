"""Which records a run gets."""

import contextlib
import itertools
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from .._codec import digest
from .._errors import RunConflictError
from .options import RunOptions
from .scope import Holder, Place, current_place


@dataclass(frozen=True, kw_only=True)
class Identity:
    """`origin` is shared by the runs that one place starts under one name, whatever their input."""

    run_id: str
    stored: bool
    origin: str = ""
    occurrence: int = 0
    place: Place | None = None
    holder: Holder | None = None

    @property
    def pinned(self) -> bool:
        """Whether the run's records must outlast the Flyte run."""
        return self.place.pinned if self.place else self.stored


@contextlib.contextmanager
def identify(name: str, input_digest: str, arguments: Mapping[str, object], options: RunOptions) -> Iterator[Identity]:
    """Give a run its id for as long as it is live. If it raises, the same call gets the same id again."""
    if options.run_id:
        yield Identity(run_id=options.run_id, stored=True)
        return
    place = current_place() if options.durable else None
    if place is None:
        yield Identity(run_id=uuid.uuid4().hex[:20], stored=False)
        return

    holder = Holder(arguments)
    with place.lock:
        taken = place.occurrences.setdefault(digest([name, input_digest], 20), {})
        for other in taken.values():
            if other.live and (different := _differences(other.arguments, arguments)):
                # Both fail: a retry may start them in the other order, and the first would get the wrong records.
                other.rival = _conflict(name, different)
                raise _conflict(name, different)
        occurrence = next(number for number in itertools.count() if number not in taken)
        taken[occurrence] = holder
        origin, run_id = derived_ids(place.key, name, input_digest, occurrence)
        place.opened.add(run_id)
    try:
        yield Identity(run_id=run_id, stored=True, origin=origin, occurrence=occurrence, place=place, holder=holder)
    except BaseException:
        with place.lock:
            del taken[occurrence]
        raise
    finally:
        holder.live, holder.arguments = False, {}


def derived_ids(place: tuple[str, ...], name: str, input_digest: str, occurrence: int) -> tuple[str, str]:
    """The origin and the id of a run that has no `run_id`."""
    origin = digest([place, name], 20)
    return origin, digest([origin, input_digest, occurrence], 20)


def _differences(first: Mapping[str, object], second: Mapping[str, object]) -> list[str]:
    return sorted(key for key in first.keys() | second.keys() if not _same(first.get(key), second.get(key)))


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
