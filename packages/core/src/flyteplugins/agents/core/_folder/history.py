"""The captures in a run's log, and the trees that they add up to.

Each capture holds what differs from the sum of the earlier ones. Those of a call that never finished are dropped by a
later capture, and count in no sum from there on.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .._errors import UnreadableRunError
from .._journal.protocol import StoredRun
from .._records.entries import Captured, Entry, RestoreStarted
from .._records.paths import ROOT, StepPath
from .._text import printable
from . import git
from .tree import OUTER_HEAD, Changes, ContentKey, Tree, apply, chunks_of, content_key, decode, with_parents


class StepKey(NamedTuple):
    """One step of the run that has the folder, or of a run within it. `run` is empty unless it is a nested one."""

    run: str
    path: str
    generation: int


Steps = tuple[StepKey, ...]


def decode_steps(encoded: Iterable[Iterable[object]] | None) -> Steps:
    steps = tuple(StepKey(*step) for step in encoded or ())  # type: ignore[arg-type]
    if any(tuple(map(type, step)) != (str, str, int) for step in steps):
        raise ValueError("it names no step")
    return steps


def call_of(steps: Steps) -> StepPath:
    """The outermost of these steps, if that is in the log of the run that has the folder."""
    return StepPath(steps[0].path) if steps and not steps[0].run else ROOT


@dataclass(frozen=True)
class Capture:
    """A `Captured` entry, decoded. `steps` is empty if no step made the changes."""

    entry: Captured
    steps: Steps
    changes: Changes

    @property
    def number(self) -> int:
        return self.entry.number


@dataclass(frozen=True)
class Restore:
    """A `RestoreStarted` entry, decoded."""

    entry: RestoreStarted
    replaced: Changes

    @property
    def rescued(self) -> Changes:
        return {path: self.replaced.get(path) for path in self.entry.rescued or ()}


@dataclass
class History:
    """All that a run has recorded of its folder.

    Attributes:
        rescues: The restores that stored somebody's files before they overwrote or deleted them.
        unfinished: The restores since the last capture. Each was killed, or failed.
        dropped: The numbers of the captures that a later one has dropped.
    """

    captures: list[Capture] = field(default_factory=list)
    rescues: list[Restore] = field(default_factory=list)
    unfinished: list[Restore] = field(default_factory=list)
    dropped: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> "History":
        """Raises `ValueError` for a record that no scan can have made, such as a path outside the folder."""
        history = cls()
        for entry in entries:
            history.add(entry)
        return history

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Captured):
            self.add_capture(Capture(entry, decode_steps(entry.steps), decode(entry.changes)))
        elif isinstance(entry, RestoreStarted):
            self.unfinished.append(restore := Restore(entry, decode(entry.replaced)))
            if not all(restore.rescued.values()):
                raise ValueError("it rescues a file that it does not have")
            self.rescues += [restore] if entry.rescued else []

    def add_capture(self, capture: Capture) -> None:
        self.captures.append(capture)
        self.dropped.update(capture.entry.dropped or ())
        self.unfinished.clear()

    def standing(self, without: Collection[int] = ()) -> list[Capture]:
        """The captures that have not been dropped, apart from those whose numbers are in `without`."""
        return [one for one in self.captures if one.number not in self.dropped and one.number not in without]

    def tree(self, without: Collection[int] = ()) -> Tree:
        return _sum(self.standing(without))

    def states(self) -> Iterator[tuple[Tree, Collection[str] | None]]:
        """Yield the folder after each capture, with the paths that have changed, or `None` if any may have.

        The same dict is changed and yielded again.
        """
        tree: Tree = {}
        dropped: set[int] = set()
        for count, capture in enumerate(self.captures, 1):
            if count == 1 or capture.entry.dropped:
                dropped.update(capture.entry.dropped or ())
                yield (tree := _sum(one for one in self.captures[:count] if one.number not in dropped)), None
            else:
                apply(tree, capture.changes)
                yield tree, capture.changes

    def postponed(self) -> list[Capture]:
        """The captures of finished steps that were undone with the call around them, and have yet to be made again."""
        numbers = {number for one in self.captures for number in one.entry.postponed or ()}
        numbers -= {number for one in self.captures for number in one.entry.repeats or ()}
        return [one for one in self.captures if one.number in numbers]

    @property
    def roots(self) -> list[str]:
        """The paths that the folder has had, oldest first."""
        return [one.entry.root for one in self.captures if one.entry.root]

    def chunks(self) -> set[str]:
        nodes = [node for one in self.captures for node in one.changes.values()]
        return chunks_of([*nodes, *(node for one in self.rescues for node in one.rescued.values())])


def _sum(captures: Iterable[Capture]) -> Tree:
    tree: Tree = {}
    for capture in captures:
        apply(tree, capture.changes)
    return with_parents(tree)


def versions(captures: Iterable[Capture]) -> set[tuple[str, ContentKey]]:
    """Every version that these captures have of any path."""
    return {(path, content_key(node)) for one in captures for path, node in one.changes.items()}


def work_of(captures: Iterable[Capture]) -> set[str]:
    """The paths that these captures change, without git's own files."""
    return {path for one in captures for path in one.changes if not git.is_own_file(path) and path != OUTER_HEAD}


def history_of(run: StoredRun) -> History:
    """Raises `UnreadableRunError` if one of the run's captures is damaged."""
    try:
        return History.of(run.entries)
    except ValueError as error:
        raise UnreadableRunError(printable(f"A capture of run {run.id!r} is damaged: {error}.")) from error
