"""Which record is a wait's own, where a job or a task waits alike in several places.

A wait is known by the run that its branch of the code finished just before it. Taking another wait's record would hand
one question's answer to another, or end a sleep early. So in doubt a wait starts anew.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Trail:
    """The runs that one branch of the code has finished, latest first. It starts as an empty one."""

    run_id: str = ""
    before: "Trail | None" = field(default=None, repr=False)

    def back_to(self, stops: Collection[str]) -> Iterator[str]:
        """Yield the ids up to the first of `stops`, and that one too."""
        trail: Trail | None = self
        while trail:
            yield trail.run_id
            trail = None if trail.run_id in stops else trail.before


@dataclass(frozen=True)
class Spot:
    """Where a wait stands: after which run, and for a sleep, with a digest of its length."""

    follows: str
    length: str

    @classmethod
    def of(cls, hint: str | None) -> "Spot":
        follows, _, length = (hint or "").rpartition(":")
        return cls(follows, length)

    @property
    def hint(self) -> str:
        return f"{self.follows}:{self.length}"


def own_record(spot: Spot, trail: Trail, unclaimed: Mapping[str, Spot], claimed: Collection[str]) -> str | None:
    """Choose among the records of like waits, by their ids, if none has exactly this spot."""
    for run_id, other in unclaimed.items():
        if other.follows == spot.follows:  # A length may be computed from the clock, unless a deploy has cut a sleep.
            return next((after for after, one in unclaimed.items() if one == Spot(run_id, spot.length)), run_id)
    # A deploy may have put steps before the wait. Anything before this branch's last like wait belongs to that one.
    passed = set(trail.back_to(claimed))
    return next(
        (run_id for run_id, one in unclaimed.items() if one.follows in passed and one.length == spot.length), None
    )
