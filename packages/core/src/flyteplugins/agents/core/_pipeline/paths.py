"""Which record each step of a pipeline gets."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from .._errors import drift_error
from .._records.paths import StepPath, segment
from .._run.attempt import Attempt
from .._text import printable
from .nodes import Chain, Group, Leaf, Node, Switch
from .record import Note, recorded_notes
from .step import Step

Position: TypeAlias = tuple[int, ...]


def nodes(node: Node, position: Position = ()) -> Iterator[tuple[Position, Node]]:
    """Yield every node but the `>>` and `+` groups, with its position in the tree, in the order of the source."""
    if not isinstance(node, Group):
        yield position, node
    inner = node.parts if isinstance(node, Group) else node.routes.values() if isinstance(node, Switch) else ()
    for index, part in enumerate(inner):
        yield from nodes(part, (*position, index))


def assign(attempt: Attempt, root: Node, notes: dict[Position, Note]) -> dict[Position, StepPath]:
    """A step's path is its name and a number, which counts the steps of that name in the order they are written.

    A step that has been recorded keeps its number when others of its name are added, removed or moved.
    """
    by_name = defaultdict[str, list[Position]](list)
    for position, node in nodes(root):
        by_name[segment(node.__name__)].append(position)
    recorded = defaultdict[str, dict[int, Note]](dict)
    for path, note in recorded_notes(attempt).items():
        name, _, number = path.rpartition("-")
        recorded[name][int(number)] = note
    if not attempt.options._accepts_drift:
        _check_format_1(attempt, root, recorded)
    if not attempt.options._was_given("on_drift") or attempt.options.on_drift == "raise":
        functions = {segment(n.__name__): notes[at] for at, n in nodes(root) if isinstance(n, Step) and n.tool}
        _check_not_renamed(attempt, functions, recorded, by_name.keys())
    return {
        position: StepPath(f"{name}-{number}")
        for name, positions in by_name.items()
        for position, number in zip(positions, _numbers([notes[at] for at in positions], recorded[name]), strict=True)
    }


def _check_not_renamed(
    attempt: Attempt, functions: dict[str, Note], recorded: dict[str, dict[int, Note]], present: Collection[str]
) -> None:
    """Stop if a step that looks new has the code and arguments of a recorded one that is gone."""
    gone = {
        _code_and_arguments(note): name
        for name, notes in recorded.items()
        if name not in present
        for note in notes.values()
    }
    for name, note in functions.items():
        if not recorded.get(name) and (former := gone.get(_code_and_arguments(note))):
            raise drift_error(
                printable(f"Run {attempt.run_id!r} has recorded the step `{former}`, which is now called `{name}`."),
                'Keep its old name until the run has ended, or pass on_drift="rerun" to run it as a new step.',
            )


def _code_and_arguments(note: Note) -> object:
    return note.target and (note.target.code, note.target.arguments, note.target.captured)


def _check_format_1(attempt: Attempt, root: Node, recorded: dict[str, dict[int, Note]]) -> None:
    """Format 1 noted no targets. Stop if a step was inserted among recorded ones of its name, since any may be new."""
    if not isinstance(root, Chain):
        return
    seen, inserted = Counter[str](), None
    for part in root.parts:
        if not (isinstance(part, Step) or (isinstance(part, Leaf) and part.calls_user)):
            continue
        name = segment(part.__name__)
        seen[name] += 1
        notes = recorded.get(name, {})
        if seen[name] > len(notes):
            inserted = inserted or (name if any(note.target is None for note in notes.values()) else None)
        elif inserted:
            raise drift_error(
                printable(f"Run {attempt.run_id!r} was recorded by an earlier release, with fewer steps called ")
                + f"`{inserted}`. It cannot tell which of them is new.",
                'Finish the run without the new step, or pass on_drift="continue" if it comes last among them.',
            )


def _numbers(steps: Sequence[Note], recorded: dict[int, Note]) -> list[int]:
    """Give each of the steps of one name a number, and with it any record of that number.

    A step first gets a record that matches it, by preference the one at its own position. Failing that, it gets the
    number of its position, and failing that any free number.
    """
    chosen: dict[int, int] = {}

    def take(index: int, candidates: Iterator[int] | Sequence[int]) -> None:
        if index not in chosen and (number := next((n for n in candidates if n not in chosen.values()), None)):
            chosen[index] = number

    matching = [[n for n, note in sorted(recorded.items()) if _is_same_step(note, step)] for step in steps]
    for index in range(len(steps)):
        take(index, [index + 1] if index + 1 in matching[index] else [])
    for index in range(len(steps)):
        take(index, matching[index])
    for index in range(len(steps)):
        take(index, [index + 1])
    # A record that no step has claimed is compared with the next free step, which may be an edit of it.
    for index in range(len(steps)):
        take(index, itertools.chain(sorted(recorded), itertools.count(1)))
    return [chosen[index] for index in range(len(steps))]


def _is_same_step(recorded: Note, step: Note) -> bool:
    return (recorded.target, recorded.settings) == (step.target, step.settings)
