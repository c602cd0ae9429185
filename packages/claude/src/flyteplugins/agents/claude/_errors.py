"""Subclasses of the SDK's `ResultError` that say what a retry should do."""

from claude_agent_sdk import ProcessError, ResultError

_LIMITS = ("error_max_turns", "error_max_budget_usd")


class NoAnswerError(ResultError):
    """The provider or the CLI failed. A retry goes on from there."""


class BadAnswerError(ResultError):
    """The model's last answer cannot be used. A retry asks for it again."""


def classify_error(error: ProcessError, *, answered: bool) -> ProcessError:
    """Return the error to raise for the SDK's `error`. `answered` says that the CLI's last request got an answer."""
    data = error.data if isinstance(error, ResultError) else {}
    if data.get("subtype") in _LIMITS:
        return error
    by_the_model = answered and data and data.get("subtype") != "error_during_execution"
    made = (BadAnswerError if by_the_model else NoAnswerError)(str(error), data)
    made.exit_code = error.exit_code
    return made
