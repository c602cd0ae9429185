"""A new run that has another's steps up to some point."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from .._codec import Json
from .._errors import ConfigError
from .._journal import questions
from .._journal.protocol import StoredRun
from .._records.entries import (
    ApprovalDecided,
    ApprovalRequested,
    AttemptEnded,
    AttemptStarted,
    CallFinished,
    CallStarted,
    Cancelled,
    Captured,
    Entry,
    Forked,
    Redo,
    RestoreStarted,
    Turn,
    UnsafeResolved,
    UnsafeStarted,
    Value,
)
from .._records.paths import ROOT, StepPath
from .._records.state import PIPELINE
from .._run.identity import RunNamespace, derived_ids
from .bundle import Bundle

_LISTED = 12


def fork(bundle: Bundle, at: str | int) -> tuple[list[StoredRun], list[dict[str, str]]]:
    """Return the runs to store, and the value of `ForkedRun.may_run_again`.

    The first run is the fork itself. The others are copies of the nested runs that the source had started by step `at`.
    """
    source, *nested = bundle.runs
    if source.state().job:
        raise ConfigError(f"{source.id!r} is a job. Fork one of the runs within it. See: flyte agents list --all")
    path = StepPath.given(at)
    cut = _position(source, path)
    kept = _entries_to_keep(source.entries[:cut])
    turns = [entry.path.in_generation(entry.generation) for entry in kept if isinstance(entry, Turn)]
    finished = {entry.path for entry in kept if isinstance(entry, CallFinished)}
    is_pipeline = any(isinstance(entry, AttemptStarted) and entry.sdk == PIPELINE for entry in kept)

    def comes_again(step: StepPath) -> bool:
        """Whether the fork will run this step anew, although no model is asked for it again."""
        chosen = is_pipeline or any(turn.contains(step) for turn in turns)
        return chosen and not any(call.contains(step) for call in finished)

    kept += _inherited_requests(source, comes_again, bundle.answers)
    if any(entry.path == path for entry in kept):  # An earlier generation of a turn that was redone.
        kept.append(Redo(path=path, generation=max(entry.generation for entry in source.entries) + 1))
    if labels := source.state().labels:  # A later attempt may have added some, and an erasure must find the fork too.
        kept = [replace(entry, labels=labels) if isinstance(entry, AttemptStarted) else entry for entry in kept]
    kept += _later_captures(source.entries, cut, finished)
    kept.append(Forked(path=path, source=source.id))
    new_id = f"{source.id[:24]}-fork-{uuid.uuid4().hex[:6]}"
    made = [StoredRun(new_id, "", [_reparented(entry, None) for entry in kept])]
    earlier = [run for run in nested if _began_before(run, source, finished, source.entries[cut].time)]
    repeated, anew = {source.id}, []
    for run in nested:  # A run that a repeated call starts is run anew too, but keeps its denials.
        first, parent, call = _first_attempt(run)
        if run.origin and parent in repeated and (parent != source.id or comes_again(StepPath(call))):
            repeated.add(run.id)
            anew.append(replace(run, entries=[first, *_inherited_requests(run, lambda _: True, bundle.answers)]))
    if any(len(run.entries) > 1 for run in anew):
        earlier = [*(run for run in earlier if run.id not in repeated), *anew]
    made += _descendants(earlier, source.id, new_id)
    return made, _may_run_again(source, cut)


def _may_run_again(source: StoredRun, cut: int) -> list[dict[str, str]]:
    acted = {entry.path: entry.tool for entry in source.entries[cut:] if isinstance(entry, CallFinished)}
    open_calls = source.state().open_calls
    for entry in source.entries:  # These have no outcome, but they are the calls that must not repeat unnoticed.
        if isinstance(entry, UnsafeStarted) and open_calls.get(entry.path.parent):
            acted[entry.path.parent] = entry.tool
    return [{"tool": tool, "step": str(step)} for step, tool in acted.items()]


def _position(run: StoredRun, path: StepPath) -> int:
    turns = [index for index, entry in enumerate(run.entries) if isinstance(entry, Turn) and entry.path == path]
    if turns:
        return turns[-1]
    steps = list(dict.fromkeys(entry.path for entry in run.entries if isinstance(entry, Turn | CallStarted)))
    if path not in steps:
        shown = ", ".join(steps[:_LISTED]) + ", ..." * (len(steps) > _LISTED) or "none"
        raise ConfigError(f"Run {run.id!r} has no step {path!r}. Its steps: {shown}")
    return next(index for index, entry in enumerate(run.entries) if path.contains(entry.path))


def _entries_to_keep(entries: Sequence[Entry]) -> list[Entry]:
    """Leave out the ends of the source's attempts, its writes to memory, and the calls that were still open."""
    finished = {entry.path for entry in entries if isinstance(entry, CallFinished)}

    def stays(entry: Entry) -> bool:
        match entry:
            case CallStarted():
                return entry.path in finished
            case ApprovalRequested() | ApprovalDecided() | UnsafeStarted() | UnsafeResolved():
                return entry.path.parent in finished
            case Value():
                return not entry.path.startswith((ROOT.note("memory-saved-"), ROOT.note("app-saved-")))
        return not isinstance(entry, AttemptEnded | Cancelled | RestoreStarted)

    return list(filter(stays, entries))


def _later_captures(entries: Sequence[Entry], cut: int, finished: set[StepPath]) -> list[Entry]:
    """The captures after the cut, and one that drops them along with those of the calls that were open.

    So the fork has the files of its step, and yet knows the folder that its source has left.
    """
    earlier = [entry for entry in entries[:cut] if isinstance(entry, Captured)]
    later = [replace(entry, postponed=None) for entry in entries[cut:] if isinstance(entry, Captured)]
    dropped = [*(entry for entry in earlier if entry.path and entry.path not in finished), *later]
    if not (earlier and dropped):
        return []
    numbers, generation = [entry.number for entry in dropped], earlier[-1].generation
    return [*later, Captured(generation=generation, number=len(earlier + later) + 1, dropped=numbers, changes={})]


def _inherited_requests(
    source: StoredRun, comes_again: Callable[[StepPath], bool], answers: Mapping[str, Json]
) -> Iterator[Entry]:
    """The denials and open requests of the calls that the fork will come to again, whatever gates its code has."""
    decisions = {entry.id: entry for entry in source.entries if isinstance(entry, ApprovalDecided)}
    requests = {entry.path: entry for entry in source.entries if isinstance(entry, ApprovalRequested)}
    state = source.state()
    for path, request in requests.items():
        if not comes_again(path):
            continue
        decision = decisions.get(request.id)
        if decision is None and request.id in answers:
            decision = ApprovalDecided(path=path, id=request.id, tool=request.tool, **answers[request.id])
        own = replace(request, id=questions.new_id(), replaces=None)  # An answer to the fork is not one to its source.
        if decision and not decision.approved:
            yield from (own, replace(decision, id=own.id))
        elif decision is None and request.id in state.questions:
            yield own


def _first_attempt(run: StoredRun) -> tuple[AttemptStarted, str, str]:
    """A nested run's first attempt, with the id of its parent and the path of the call that started it."""
    first = run.entries[0]
    assert isinstance(first, AttemptStarted)
    assert first.parent
    return first, first.parent[0], first.parent[1]


def _began_before(run: StoredRun, source: StoredRun, kept_calls: set[StepPath], moment: float) -> bool:
    first, parent, path = _first_attempt(run)
    if not run.origin:  # It has a `run_id` of its own, by which the fork finds it too.
        return False
    return parent != source.id or (path in kept_calls if path else first.time <= moment)


def _descendants(runs: Sequence[StoredRun], old_parent: str, new_parent: str) -> Iterator[StoredRun]:
    taken = set[str]()
    for run in runs:
        first, parent, path = _first_attempt(run)
        if parent == old_parent:
            namespace = RunNamespace.key_of_call(new_parent, path)
            origin, new_id = derived_ids(namespace, first.agent, first.input_digest, first.occurrence)
            if new_id in taken:  # In a job, each `durable_step` numbers its runs from 0.
                origin, new_id = derived_ids((*namespace, run.id), first.agent, first.input_digest, first.occurrence)
            taken.add(new_id)
            entries = (entry for entry in run.entries if not isinstance(entry, Cancelled))
            yield StoredRun(new_id, origin, [_reparented(entry, [new_parent, path]) for entry in entries])
            yield from _descendants(runs, run.id, new_id)


def _reparented(entry: Entry, parent: list[str] | None) -> Entry:
    return replace(entry, parent=parent, task=None) if isinstance(entry, AttemptStarted) else entry
