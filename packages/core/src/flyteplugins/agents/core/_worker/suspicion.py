"""Keeping apart the jobs that shared a dead process, so that only the one that killed it fails."""

import enum
from collections.abc import Iterable

from .._records.job import JobState
from .._run.supervisor import Supervisor

_STRIKES_OF_A_SUSPECT = 2  # With fewer, one ordinary kill would make all of a worker's jobs take turns.


class Suspicion(enum.IntEnum):
    """How likely it is that a job kills its processes."""

    NONE = 0
    PRESENT = 1
    """Its last attempt died with its process."""
    SUSPECT = 2
    """Its last attempts also recorded no step. One suspect runs at a time, until it records a step."""
    LAST_CHANCE = 3
    """One more death fails it. So it runs beside no other job that was present at a death."""

    @classmethod
    def of(cls, job: JobState, max_attempts: int) -> "Suspicion":
        if not job.died:
            return cls.NONE
        if job.strikes >= max_attempts - 1:
            return cls.LAST_CHANCE
        return cls.SUSPECT if job.strikes >= _STRIKES_OF_A_SUSPECT else cls.PRESENT

    def may_run_beside(self, running: Iterable[tuple["Suspicion", Supervisor]]) -> bool:
        return not self or not any(other and self._must_wait_for(other, attempt) for other, attempt in running)

    def _must_wait_for(self, other: "Suspicion", attempt: Supervisor) -> bool:
        if attempt.is_idle():
            return False
        if self is Suspicion.LAST_CHANCE:  # The other job may record a step, and then kill the process.
            return True
        return not attempt.steps and (other is Suspicion.LAST_CHANCE or min(self, other) is Suspicion.SUSPECT)
