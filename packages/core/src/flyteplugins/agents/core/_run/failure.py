"""What an exception means for a run. Every step and every attempt asks `classify`, and nothing else decides."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import flyte.errors

from .._errors import AgentError, OutcomeUnknownError

_PROVIDER_ERROR = "__flyte_agents_provider_error__"


class Kind(enum.Enum):
    TOOL_FAILED = enum.auto()
    """The user's own code raised. In a tool, the model is told, and that is recorded."""
    FAULT = enum.auto()
    """A provider, the store or the infrastructure failed. The attempt fails, and the step is not recorded."""
    SUSPENDED = enum.auto()
    """The run cannot go on until a person has acted, so the attempt ends."""
    CANCELLED = enum.auto()
    """The attempt was interrupted from outside, such as by Ctrl-C or a timeout."""


@dataclass(frozen=True)
class Failure:
    """`error` is the exception that decided the `kind`. An SDK may have wrapped it in one of its own."""

    kind: Kind
    error: BaseException

    @property
    def ends_attempt(self) -> bool:
        """Whether the attempt must end with `error`, even if the SDK catches it."""
        return self.kind in (Kind.FAULT, Kind.SUSPENDED)


def classify(
    error: BaseException, *, handled: BaseException | None = None, nested: Iterable[BaseException] = ()
) -> Failure:
    """Decide what an exception means, looking at its causes too.

    Args:
        error: What was raised.
        handled: The exception of an `except` block around the work, which Python chains to whatever is raised there.
        nested: The faults of the runs that the work started. Flyte keeps only the text of one that leaves a task.
    """
    if not isinstance(error, Exception):
        return Failure(Kind.CANCELLED, error)
    fault = next((e for e in causes(error, handled) if isinstance(e, AgentError) or _PROVIDER_ERROR in vars(e)), None)
    if fault is None and isinstance(error, flyte.errors.RuntimeSystemError):
        fault = error
    if fault is None and isinstance(error, flyte.errors.BaseRuntimeError):
        fault = next(iter(nested), None)
    if fault is None:
        return Failure(Kind.TOOL_FAILED, error)
    return Failure(Kind.SUSPENDED if isinstance(fault, OutcomeUnknownError) else Kind.FAULT, fault)


def blame_provider(error: BaseException) -> None:
    """Make a fault of an error from a model's provider or an approver. It keeps its type, which callers catch."""
    vars(error)[_PROVIDER_ERROR] = True


def is_providers(error: BaseException) -> bool:
    return any(_PROVIDER_ERROR in vars(cause) for cause in causes(error))


def needs_new_action(error: BaseException) -> bool:
    """Whether a Flyte task may have failed in the call that raised. Flyte would hand a retry the same failure."""
    if classify(error).kind is Kind.TOOL_FAILED:
        return True
    return any(isinstance(cause, flyte.errors.BaseRuntimeError) for cause in causes(error))


def causes(error: BaseException, handled: BaseException | None = None) -> Iterator[BaseException]:
    """An exception and all that it wraps, except for `handled`."""
    pending, seen = [error], set()
    while pending:
        current = pending.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield current
            pending += [e for e in (current.__context__, current.__cause__) if e is not None and e is not handled]
            if isinstance(current, BaseExceptionGroup):
                pending += current.exceptions
