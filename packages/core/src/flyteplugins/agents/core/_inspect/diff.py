"""Compares two runs, step by step."""

from collections.abc import Iterator

from .._codec import Json
from .._journal.protocol import StoredRun
from .._records.entries import AttemptStarted, CallFinished, Turn
from .._records.paths import StepPath
from .._run import drift


def differences(first: StoredRun, second: StoredRun) -> Iterator[dict[str, Json]]:
    """Yield each step of either run, with the parts of it that differ."""
    a, b = steps(first), steps(second)
    known: list[str] = []
    for path in a | b:
        if path not in a or path not in b:
            yield {"step": str(path), "status": f"only in {'A' if path in a else 'B'}", "changes": [], "values": {}}
            continue
        changes = drift.changes(a[path].pop("configuration"), b[path].pop("configuration")) if "text" in a[path] else []
        # Report a change of configuration only at the first turn that has it.
        new_changes, known = [change for change in changes if change not in known], changes or known
        values = {
            part: {"a": value, "b": b[path].get(part)} for part, value in a[path].items() if value != b[path].get(part)
        }
        status = "differs" if new_changes or values else "same"
        yield {"step": str(path), "status": status, "changes": new_changes, "values": values}


def steps(run: StoredRun) -> dict[StepPath, dict[str, Json]]:
    """Return the latest generation of each step, keyed by its path without generations."""
    found: dict[StepPath, dict[str, Json]] = {}
    configurations: dict[StepPath, Json] = {}
    for entry in run.entries:
        path = entry.path.without_generations()
        match entry:
            case AttemptStarted() if entry.input is not None:
                found = {StepPath("input"): {"input": entry.input}}
            case Turn():
                branch, number = path.parent, path.turn_number or 0
                if path in found:  # Redoing a turn discards the turns after it.
                    found = {other: step for other, step in found.items() if (other.turn_within(branch) or 0) < number}
                configurations[branch] = entry.configuration or configurations[branch]
                calls = [{name: args} for _, name, args in entry.calls or ()]
                found[path] = {"configuration": configurations[branch], "text": entry.text, "calls": calls}
            case CallFinished():
                found[path] = {"tool": entry.tool, "result": entry.result, "failed": entry.failed}
    return found
