"""Step paths. Their spelling is part of the stored format, and only this module knows it."""

from itertools import takewhile
from urllib.parse import quote

from .._codec import digest

_LONGEST_NAME = 80


class StepPath(str):
    """The position of a step in its run, which is the same in every attempt.

    | Path | Step |
    |---|---|
    | `turn-3` | The third model turn |
    | `turn-3/call-2` | The second tool call of that turn |
    | `turn-3.1/call-2` | The same, after the turn was redone in generation 1 |
    | `turn-3/call-2-again` | The same call, run once more after it had asked for a pause |
    | `turn-0/call-1` | A call that the supplied history had left open |
    | `turn-3/step-1f0c9a2e-1` | Work that the SDK started itself after that turn, such as a hook |
    | `@critic/turn-1` | A turn in a branch that runs beside the main one |
    | `turn-3/call-2/$seed` | Something that the call recorded for itself |

    The empty path is the run itself.
    """

    __slots__ = ()

    @classmethod
    def of_branch(cls, *names: str) -> "StepPath":
        return cls("/".join(f"@{quote(name, safe='')}" for name in names))

    @classmethod
    def given(cls, step: str | int) -> "StepPath":
        """The step that a user names, by its path or by the number of a turn."""
        return cls().turn(int(step)) if str(step).isdecimal() else cls(step)

    def child(self, name: str) -> "StepPath":
        return StepPath(f"{self}/{name}" if self else name)

    def turn(self, number: int) -> "StepPath":
        return self.child(f"turn-{number}")

    def call(self, number: int) -> "StepPath":
        return self.child(f"call-{number}")

    def again(self) -> "StepPath":
        return StepPath(f"{self}-again")

    def sdk_step(self, key: str, number: int) -> "StepPath":
        return self.child(f"step-{key}-{number}")

    def note(self, name: str) -> "StepPath":
        """The path of something that this step records for itself, such as an approval or a clock reading."""
        return self.child(f"${name}")

    def in_generation(self, generation: int) -> "StepPath":
        """The prefix for what happens within this step. A step that is redone so finds none of the old records."""
        return StepPath(f"{self}.{generation}") if generation else self

    @property
    def parent(self) -> "StepPath":
        """The step that this one is within. For a turn, that is its branch."""
        return StepPath(self.rpartition("/")[0])

    @property
    def branch(self) -> "StepPath":
        """The branch that this step belongs to."""
        return StepPath("/".join(takewhile(lambda name: name.startswith("@"), self.split("/"))))

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    @property
    def turn_number(self) -> int | None:
        """Which turn of its branch this is, or `None` if it is not a turn."""
        kind, _, number = self.name.partition("-")
        return int(number) if kind == "turn" and number.isdecimal() else None

    @property
    def is_sdk_step(self) -> bool:
        return self.name.startswith("step-") and self.parent.without_generations().turn_number is not None

    @property
    def is_in_named_branch(self) -> bool:
        return self.startswith("@")

    def contains(self, other: str) -> bool:
        """Whether `other` is this step or lies within it."""
        return not self or other == self or other.startswith(f"{self}/")

    def turn_within(self, branch: "StepPath") -> int | None:
        """The number of the turn of `branch` that this step belongs to, if it belongs to one."""
        if not branch.contains(self):
            return None
        return StepPath(self.without_generations()[len(branch) :].lstrip("/").partition("/")[0]).turn_number

    def without_generations(self) -> "StepPath":
        if "." not in self:
            return self
        # Only the name of a branch or a note can have a dot of its own.
        parts = (part if part.startswith(("@", "$")) else part.partition(".")[0] for part in self.split("/"))
        return StepPath("/".join(parts))


ROOT = StepPath()
VALUE = StepPath("value")  # The only step of a `durable_step`, a question or a sleep.


def segment(name: str) -> str:
    """Make any name safe to use as one part of a path."""
    safe = quote(name, safe=":", errors="backslashreplace").replace(".", "%2E")
    return safe if len(safe) <= _LONGEST_NAME else f"{safe[: _LONGEST_NAME - 20]}~{digest(name, 16)}"
