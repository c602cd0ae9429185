"""A new run that has another's steps up to some point."""

import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .._errors import ConfigError
from .._journal.protocol import Entry, StoredRun
from .._run.identity import derived_ids

_LISTED = 12


def fork(runs: Sequence[StoredRun], step: str) -> tuple[list[StoredRun], list[Entry]]:
    """The fork of `runs[0]` with what it had started by then, and the finished calls that the fork lacks."""
    source = runs[0]
    path = f"turn-{step}" if step.isdecimal() else step
    cut = _position(source, path)
    kept = _settled(source.entries[:cut])
    if any(entry.path == path for entry in kept):  # An earlier generation of a turn that was redone.
        kept.append(Entry(kind="redo", path=path, generation=max(entry.generation for entry in source.entries) + 1))
    kept.append(Entry(kind="fork", path=path, data={"source": source.id}))
    new_id = f"{source.id[:24]}-fork-{uuid.uuid4().hex[:6]}"
    made = [StoredRun(new_id, "", [_reparented(entry, None) for entry in kept])]
    begun = {entry.path for entry in kept if entry.kind == "outcome"}
    earlier = [run for run in runs[1:] if _began_before(run, source, begun, source.entries[cut].time)]
    made += _descendants(earlier, source.id, new_id)
    return made, [entry for entry in source.entries[cut:] if entry.kind == "outcome"]


def _position(run: StoredRun, path: str) -> int:
    turns = [index for index, entry in enumerate(run.entries) if entry.kind == "turn" and entry.path == path]
    if turns:
        return turns[-1]
    steps = list(dict.fromkeys(entry.path for entry in run.entries if entry.kind in ("turn", "start")))
    if path not in steps:
        shown = ", ".join(steps[:_LISTED]) + ", ..." * (len(steps) > _LISTED) or "none"
        raise ConfigError(f"Run {run.id!r} has no step {path!r}. Its steps: {shown}")
    return next(index for index, entry in enumerate(run.entries) if f"{entry.path}/".startswith(f"{path}/"))


def _settled(entries: Sequence[Entry]) -> list[Entry]:
    """Without the source's ends and commits, or what was open: the fork asks its own questions."""
    finished = {entry.path for entry in entries if entry.kind == "outcome"}

    def stays(entry: Entry) -> bool:
        if entry.kind in ("start", "request", "decision", "act"):
            return (entry.path.rpartition("/$")[0] or entry.path) in finished
        return entry.kind != "end" and not re.match(r"\$\w+-saved-", entry.path)

    return list(filter(stays, entries))


def _began_before(run: StoredRun, source: StoredRun, kept_paths: set[str], moment: float) -> bool:
    parent, path = run.entries[0].data["parent"]
    if not run.origin:  # It has a `run_id` of its own, by which the fork finds it too.
        return False
    return parent != source.id or (path in kept_paths if path else run.entries[0].time <= moment)


def _descendants(runs: Sequence[StoredRun], old_parent: str, new_parent: str) -> Iterator[StoredRun]:
    for run in runs:
        data = run.entries[0].data
        if data["parent"][0] == old_parent:
            place = "call", new_parent, data["parent"][1]
            origin, new_id = derived_ids(place, data["agent"], data["input"], data.get("occurrence", 0))
            yield StoredRun(new_id, origin, [_reparented(entry, new_parent) for entry in run.entries])
            yield from _descendants(runs, run.id, new_id)


def _reparented(entry: Entry, parent: str | None) -> Entry:
    if entry.kind != "attempt":
        return entry
    data = {name: value for name, value in entry.data.items() if name not in ("parent", "task")}
    return replace(entry, data=data | ({"parent": [parent, entry.data["parent"][1]]} if parent else {}))
