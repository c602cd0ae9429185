"""Where two runs differ."""

import re
from collections.abc import Iterator

from .._codec import Json
from .._journal.protocol import StoredRun
from .._run import drift, history


def differences(first: StoredRun, second: StoredRun) -> Iterator[dict[str, Json]]:
    """Each step of either run, with the parts in which they differ."""
    a, b = steps(first), steps(second)
    known: list[str] = []
    for path in a | b:
        if path not in a or path not in b:
            yield {"step": path, "status": f"only in {'A' if path in a else 'B'}", "changes": [], "values": {}}
            continue
        changes = drift.changes(a[path].pop("configuration"), b[path].pop("configuration")) if "text" in a[path] else []
        news, known = [change for change in changes if change not in known], changes or known
        values = {
            part: {"a": value, "b": b[path].get(part)} for part, value in a[path].items() if value != b[path].get(part)
        }
        yield {"step": path, "status": "differs" if news or values else "same", "changes": news, "values": values}


def steps(run: StoredRun) -> dict[str, dict[str, Json]]:
    """The steps that count, under paths without generations."""
    found: dict[str, dict[str, Json]] = {}
    configurations: dict[str, Json] = {}
    for entry in run.entries:
        path = re.sub(r"\.\d+(?=/|$)", "", entry.path)
        if entry.kind == "attempt" and entry.value is not None:
            found = {"input": {"input": entry.value}}
        elif entry.kind == "turn":
            branch, _, number = path.rpartition("turn-")
            if path in found:  # Redoing a turn outdates all after it.
                later = re.compile(rf"{re.escape(branch)}turn-(\d+)")
                found = {
                    key: step for key, step in found.items() if not (m := later.match(key)) or int(m[1]) < int(number)
                }
            configurations[branch] = entry.data.get("configuration") or configurations[branch]
            answer = history.answer_from(entry, replayed=True)
            calls = [{call.name: call.args} for call in answer.calls]
            found[path] = {"configuration": configurations[branch], "text": answer.text, "calls": calls}
        elif entry.kind == "outcome":
            outcome = history.outcome_from(entry, replayed=True)
            found[path] = {"tool": entry.data["tool"], "result": outcome.value, "failed": outcome.failed}
    return found
