"""Keep the cost of skipped calls, such as a sub-agent's, in the totals that the CLI reports with each response."""

import dataclasses

import claude_agent_sdk as sdk

from flyteplugins.agents.core.adapter import Json

TOTALS = ("total_cost_usd", "model_usage")
# These numbers describe a model, and are not counts.
_LIMITS = ("contextWindow", "maxOutputTokens")


class SkippedCost:
    """What the replayed responses first cost, beyond what this CLI has seen of them.

    `is_incomplete` says that the totals lack a call that finished in a response which no earlier attempt ended.
    """

    def __init__(self) -> None:
        self._missing: Json = None
        self._known_calls: set[str] = set()
        self.is_incomplete = False

    def added_to(self, result: sdk.ResultMessage, recorded: Json, skipped: set[str]) -> sdk.ResultMessage:
        """Return a result with whole totals. `recorded` has its fields from an earlier attempt, if there was one.

        `skipped` are the ids of the calls that used a model, and that this CLI has skipped so far.
        """
        reported = {name: getattr(result, name) for name in TOTALS}
        if recorded.keys() >= set(TOTALS):
            self._missing = _combined({name: recorded[name] for name in TOTALS}, reported, sign=-1)
            self._known_calls = skipped
            return result
        self.is_incomplete = bool(skipped - self._known_calls)
        return dataclasses.replace(result, **_combined(reported, self._missing, sign=1))


def _combined(first: Json, second: Json, *, sign: int) -> Json:
    """Add or subtract nested counts."""
    if isinstance(first, dict) and isinstance(second, dict):
        counts = (name for name in first.keys() & second.keys() if name not in _LIMITS)
        both = {name: _combined(first[name], second[name], sign=sign) for name in counts}
        return (second if sign > 0 else {}) | first | both
    if isinstance(first, int | float) and isinstance(second, int | float):
        return first + sign * second
    return first
