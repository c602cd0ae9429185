"""What a job's log says about when it should run."""

import time
from dataclasses import dataclass, field

from .._codec import Json
from .entries import AttemptEnded, Queued

# The error of an attempt whose end a later worker recorded.
PROCESS_DIED = "ProcessDied"


@dataclass(kw_only=True)
class JobState:
    """The part of a run's state that only a job has.

    Attributes:
        name: The job's module and function, as `module:function`.
        due: When it should run next. It is `None` if the job has failed, or if only an answer can wake it.
        waits: The ids of the waits that it was suspended for.
        strikes: How many attempts in a row have failed without recording a step.
        steps: How many steps it had recorded when an attempt last failed.
        died: The latest attempt that has an end died with its process.
        message: What the latest attempt's error said.
    """

    name: str
    inputs: Json = None
    inputs_digest: str = ""
    budget: dict[str, Json] | None = None
    due: float | None = None
    waits: list[str] = field(default_factory=list)
    strikes: int = 0
    steps: int = 0
    died: bool = False
    message: str | None = None

    @property
    def function(self) -> str:
        return self.name.partition(":")[2]

    @property
    def time_has_come(self) -> bool:
        return self.due is not None and self.due <= time.time()

    def queue(self, entry: Queued) -> None:
        self.budget = entry.budget or self.budget
        self.due, self.waits, self.strikes, self.died, self.message = entry.time, [], 0, False, None

    def end_attempt(self, entry: AttemptEnded) -> None:
        self.due, self.waits, self.message = entry.due, entry.waits or [], entry.message
        self.died = entry.error == PROCESS_DIED
        if entry.steps is not None:
            self.steps, self.strikes = entry.steps, entry.strikes
