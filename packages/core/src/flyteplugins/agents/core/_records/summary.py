"""A run's state in a few hundred bytes, so that listing a run does not have to read its log.

A summary is only a cache. A run that has none is read from its entries, with the same result.
"""

from dataclasses import replace

from .._codec import Json, dumps
from .._usage import Spend, Tokens, counts
from . import encoding
from .entries import AttemptStarted
from .job import JobState
from .paths import StepPath
from .state import Ending, RunState

_LIMIT = 16_384
_PLAIN_FIELDS = (
    *("id", "origin", "length", "started", "updated", "attempts", "error", "finished", "output", "forked"),
    *("labels", "turns", "steps", "copies_memory", "has_folder", "has_rescued_files"),
)


def summarise(state: RunState) -> Json:
    """The summary of a run between attempts, or `None` if it has open questions, is cancelled or is too large."""
    if state.ending is None or state.questions or state.cancelled or state.first_attempt is None:
        return None
    summary = {name: getattr(state, name) for name in _PLAIN_FIELDS} | {
        "attempt": encoding.to_record(replace(state.first_attempt, input=None)),
        "ending": state.ending,
        "job": state.job and vars(state.job) | {"inputs": None},
        "tokens": counts(state.tokens),
        "spend": state.spend.to_json(),
        "open_calls": dict(state.open_calls),
    }
    return summary if len(dumps(summary)) <= _LIMIT else None


def restore(summary: Json) -> RunState:
    """The state that a summary was made from, without its steps."""
    attempt = encoding.from_record(summary["attempt"])
    assert isinstance(attempt, AttemptStarted)
    return RunState(
        **{name: summary[name] for name in _PLAIN_FIELDS},
        first_attempt=attempt,
        job=summary["job"] and JobState(**summary["job"]),
        ending=Ending(summary["ending"]),
        tokens=Tokens(**summary["tokens"]),
        spend=Spend.from_json(summary["spend"]),
        open_calls={StepPath(path): current for path, current in summary["open_calls"].items()},
    )
