"""What a journal holds of one job."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from flyteplugins.agents.core._records import entries as records
from flyteplugins.agents.core._records.entries import Entry

from .job import RECEIPT, TURN, TURN_OF_ORDER


@dataclass
class Recorded:
    """Turns are known by their slots, and calls by their orders. `remembered` counts the exchanges in memory."""

    runs: dict[str, list[Entry]] = field(default_factory=dict)
    turns: set[str] = field(default_factory=set)
    started: set[str] = field(default_factory=set)
    finished: set[str] = field(default_factory=set)
    decided: set[str] = field(default_factory=set)
    remembered: int = 0
    damage: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, runs: dict[str, list[Entry]], answered: Collection[str], exchanges: Iterable[Any]) -> Self:
        """`answered` has the ids of the requests that have a stored answer, and `exchanges` is all of memory."""
        found = cls(runs, remembered=sum(exchange["run"] in runs for exchange in exchanges))
        for entries in runs.values():
            found._add_steps(entries, answered)
        return found

    @property
    def committing(self) -> bool:
        """Whether memory has the exchange, and the run's own log does not say so yet."""
        paths = (entry.path for entries in self.runs.values() for entry in entries)
        return bool(self.remembered) and not any(path.startswith("$memory-saved") for path in paths)

    def _add_steps(self, entries: list[Entry], answered: Collection[str]) -> None:
        arguments: dict[str, Any] = {}
        results, requests = set[tuple[str, str]](), dict[str, str]()
        for entry in entries:
            if entry.kind in ("turn", "outcome", "value", "memory", "decision"):
                if (entry.kind, entry.path) in results:
                    self.damage.append(f"{entry.path} has a second {entry.kind}")
                results.add((entry.kind, entry.path))
            match entry:
                case records.Turn():
                    self.turns.update(TURN.findall(entry.text))
                    self.turns.update(TURN_OF_ORDER.findall(json.dumps(entry.calls)))
                    calls = enumerate(entry.calls or (), 1)
                    arguments |= {entry.path.call(number): args for number, (_, _, args) in calls}
                case records.CallStarted():
                    args = entry.args or arguments.get(entry.path)
                    if isinstance(args, dict):  # A handoff's may be text.
                        self.started.add(args.get("order", ""))
                case records.CallFinished():
                    self.finished.update(RECEIPT.findall(json.dumps([entry.result, entry.extra], ensure_ascii=False)))
                case records.UnsafeResolved():
                    self.finished.update(RECEIPT.findall(str(entry.result)))
                case records.ApprovalRequested():
                    if requests.setdefault(entry.path, entry.id) != entry.id:
                        self.damage.append(f"{entry.path} has a second request")
                    arguments[entry.path] = entry.args
                    if entry.id in answered:
                        self.decided.add(entry.args["order"])
                case records.ApprovalDecided():
                    self.decided.add(arguments[entry.path]["order"])
