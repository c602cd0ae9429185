"""Which records a run gets."""

import contextlib
import itertools
import threading
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from .._codec import digest
from .._errors import RunConflictError
from .options import RunOptions


@dataclass(eq=False)
class RunClaim:
    """A run's claim on one occurrence of its name and input.

    Attributes:
        arguments: The call's other arguments, while it is live.
        conflict: Set when another run overlapped with this one and a retry could not tell the two apart.
    """

    arguments: Mapping[str, object]
    live: bool = True
    conflict: Exception | None = None


@dataclass
class RunNamespace:
    """Gives the runs that a task or a tool call starts ids that stay the same across retries.

    Attributes:
        key: Names the task or the call.
        pinned: It lies under a run with a `run_id`, which another Flyte run may come back to.
        opened: The ids of the runs that this attempt has started here.
        warned: The agents for which a warning about starting afresh has been logged.
    """

    key: tuple[str, ...]
    pinned: bool = False
    occurrences: dict[str, dict[int, RunClaim]] = field(default_factory=dict)
    opened: set[str] = field(default_factory=set)
    warned: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @staticmethod
    def key_of_call(run_id: str, path: str) -> tuple[str, ...]:
        return "call", run_id, path


@dataclass(frozen=True, kw_only=True)
class Identity:
    """`origin` is shared by the runs that one namespace starts under one name, whatever their input."""

    run_id: str
    stored: bool
    origin: str = ""
    occurrence: int = 0
    namespace: RunNamespace | None = None
    claim: RunClaim | None = None

    @property
    def pinned(self) -> bool:
        """Whether the run's records must outlast the Flyte run."""
        return self.namespace.pinned if self.namespace else self.stored


@contextlib.contextmanager
def identify(
    namespace: RunNamespace | None, name: str, input_digest: str, arguments: Mapping[str, object], options: RunOptions
) -> Iterator[Identity]:
    """Give a run its id for as long as it is live. If it raises, the same call gets the same id again."""
    if options.run_id:
        yield Identity(run_id=options.run_id, stored=True)
        return
    if namespace is None or not options.durable:
        yield Identity(run_id=uuid.uuid4().hex[:20], stored=False)
        return

    claim = RunClaim(arguments)
    with namespace.lock:
        taken = namespace.occurrences.setdefault(digest([name, input_digest], 20), {})
        for other in taken.values():
            if other.live and (different := _differences(other.arguments, arguments)):
                # Both fail: a retry may start them in the other order, and the first would get the wrong records.
                other.conflict = _conflict(name, different)
                raise _conflict(name, different)
        occurrence = next(number for number in itertools.count() if number not in taken)
        taken[occurrence] = claim
        origin, run_id = derived_ids(namespace.key, name, input_digest, occurrence)
        namespace.opened.add(run_id)
    try:
        yield Identity(
            run_id=run_id, stored=True, origin=origin, occurrence=occurrence, namespace=namespace, claim=claim
        )
    except BaseException:
        with namespace.lock:
            del taken[occurrence]
        raise
    finally:
        claim.live, claim.arguments = False, {}


def derived_ids(namespace_key: tuple[str, ...], name: str, input_digest: str, occurrence: int) -> tuple[str, str]:
    """The origin and the id of a run that has no `run_id`."""
    origin = digest([namespace_key, name], 20)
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
