"""A decision on a call that needs approval."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from .._codec import Json
from .outcome import Outcome


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A decision, with who made it and when. An adapter keeps in `extra` whatever else its SDK's approver said."""

    approved: bool
    by: str
    reason: str | None = None
    at: float = field(default_factory=time.time)
    extra: Json = None

    def refusal(self, tool: str) -> Outcome | None:
        """What the model is told if the call is denied, or `None` if it is approved."""
        if self.approved:
            return None
        reason = f" Reason: {self.reason}" if self.reason else ""
        return Outcome(value=f"This call to `{tool}` was denied, and did not run.{reason}", failed=True)


# An SDK's own approver. It returns `None` to leave the decision to the run's approver.
Ask: TypeAlias = Callable[[], Awaitable[Verdict | None]]
