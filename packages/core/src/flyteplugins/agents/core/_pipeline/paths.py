"""Which record each step of a pipeline gets."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from .._records.paths import StepPath, segment
from .._run.attempt import Attempt
from .nodes import Group, Node, Switch
from .record import Note

Position: TypeAlias = tuple[int, ...]


def nodes(node: Node, position: Position = ()) -> Iterator[tuple[Position, Node]]:
    """Every node but chains and sums, in the order in which they are written."""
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
    for path in {entry.path.parent for entry in attempt.state.results() if entry.path.name == "$asked"}:
        name, _, number = path.rpartition("-")
        if note := Note.at(attempt, path):
            recorded[name][int(number)] = note
    return {
        position: StepPath(f"{name}-{number}")
        for name, positions in by_name.items()
        for position, number in zip(positions, _numbers([notes[at] for at in positions], recorded[name]), strict=True)
    }


def _numbers(steps: Sequence[Note], recorded: dict[int, Note]) -> list[int]:
    chosen: dict[int, int] = {}

    def take(index: int, candidates: Iterator[int] | Sequence[int]) -> None:
        if index not in chosen and (number := next((n for n in candidates if n not in chosen.values()), None)):
            chosen[index] = number

    own = [[n for n, note in sorted(recorded.items()) if _is_same_step(note, step)] for step in steps]
    for index in range(len(steps)):
        take(index, [index + 1] if index + 1 in own[index] else [])
    for index in range(len(steps)):
        take(index, own[index])
    for index in range(len(steps)):
        take(index, [index + 1])
    # A record that no step has claimed is compared with the next free step, which may be an edit of it.
    for index in range(len(steps)):
        take(index, itertools.chain(sorted(recorded), itertools.count(1)))
    return [chosen[index] for index in range(len(steps))]


def _is_same_step(recorded: Note, step: Note) -> bool:
    return (recorded.target, recorded.settings) == (step.target, step.settings)
