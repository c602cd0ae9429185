"""The errors that this library raises."""

import importlib.util


class AgentError(Exception):
    """The base of the errors that concern durability. One fails the attempt, and is never shown to the model."""

    _reason = ""  # What happened, without the advice, for code that words its own message. Not every error has it.


class ConfigError(AgentError, ValueError):
    """An argument, a tool or an agent cannot be used as it was given."""


class DriftError(AgentError):
    """A retry differs from what was recorded, in a way that `on_drift` does not allow."""


class JournalError(AgentError):
    """The journal cannot be read or written."""


class UnreadableRunError(JournalError):
    """One run's log, or a record that it needs, is damaged or in a newer format. Other runs may be fine."""


class NotFoundError(AgentError, LookupError):
    """The store has no run, or no request, with this id."""


class AlreadyDecidedError(AgentError):
    """A request has been answered already, or has expired. The first answer stands."""


class OutcomeUnknownError(AgentError):
    """A tool that must not be repeated was interrupted. The run goes on once an operator has settled the call."""


class RunConflictError(AgentError):
    """Two live runs claim the same records."""


class RunCancelledError(AgentError):
    """`Runs.cancel` has ended the run. It never runs again."""


class RunFailedError(AgentError):
    """`Runs.result` found that the run's last attempt raised. The message says what."""


class LaunchError(AgentError):
    """Flyte did not launch a job. The job is stored under `run_id`, and stays queued."""

    run_id = ""


class BudgetExceededError(AgentError):
    """The run has used up its `Budget`. Its steps are kept, and it goes on under a larger one."""


class FolderError(AgentError):
    """A file in a run's folder cannot be read or restored. The message names it."""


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


def drift_error(difference: str, advice: str) -> DriftError:
    """The error for a retry that differs from its record. Both arguments are whole sentences."""
    error = DriftError(f"{difference} {advice}".strip())
    error._reason = difference
    return error


def require_extra(extra: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ConfigError(
            f"This needs `{module}`, from core's `{extra}` extra. In a clone of the repository: "
            f'pip install "./packages/core[{extra}]"'
        )
