"""The errors that this library raises, and the line between a tool's failure and an attempt's."""

import importlib.util
from collections.abc import Iterator


class AgentError(Exception):
    """The base of our errors. One of these fails the attempt; it is never shown to the model."""


class ConfigError(AgentError, ValueError):
    """An argument, a tool or an agent cannot be used as it was given."""


class DriftError(AgentError):
    """A retry differs from what was recorded, in a way that `on_drift` does not allow."""


class JournalError(AgentError):
    """The journal cannot be read or written."""


class OutcomeUnknownError(AgentError):
    """A tool that must not be repeated was interrupted. The run goes on once an operator has settled the call."""


class RunConflictError(AgentError):
    """Two live runs claim the same records."""


class UnstorableResultError(AgentError):
    """A step finished, but its result has no JSON form."""


class ToolTaskError(AgentError):
    """The Flyte task behind a tool failed for a reason other than an exception from its body."""


class ToolError(Exception):
    """Raise this in a tool to tell the model what went wrong. A task that raises it is not retried."""


class ToolOutputError(ToolError):
    """A tool ran, but its result lacks a key that its `TypedDict` requires."""


def unrecordable(what: str, instead: str) -> ConfigError:
    """The error for something whose steps cannot be recorded. `instead` is a sentence on what else to do."""
    return ConfigError(f"{what} cannot be recorded. {instead} To run without crash safety, pass durable=False.")


def require_extra(extra: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ConfigError(
            f"This needs `{module}`, from core's `{extra}` extra. In a clone of the repository: "
            f'pip install "./packages/core[{extra}]"'
        )


_FAULT = "__flyte_agents_fault__"


def mark_fault(error: BaseException) -> None:
    """Mark a provider's error, which keeps its own type, as one that no enclosing tool may record."""
    vars(error)[_FAULT] = True


def find_fault(error: BaseException, *, handled: BaseException | None = None) -> BaseException | None:
    """The error, or the one behind it, that must fail the attempt.

    `handled` is the exception of an `except` block around the work. Python chains it to whatever is raised there.
    """
    return next((e for e in _chain(error, handled) if isinstance(e, AgentError) or _FAULT in vars(e)), None)


def _chain(error: BaseException, handled: BaseException | None) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        current = pending.pop()
        if id(current) not in seen:
            seen.add(id(current))
            yield current
            pending += [e for e in (current.__context__, current.__cause__) if e is not None and e is not handled]
            if isinstance(current, BaseExceptionGroup):
                pending += current.exceptions
