"""What a soak has counted, by feature."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from .job import APPROVERS, HOSTS, KINDS, SHAPES, STORES, TRANSPORTS
from .model import Sdk

_COLUMNS = (
    *("runs", "kills", "inside a sync", "power cuts", "in the memory commit", "CLI alone", "requests"),
    *("requests repeated", "tool runs", "tool runs repeated", "approvals", "unknown outcomes", "violations"),
)
_OPTIONS = ("memory", "retry_safe=False", "budget", "folder", "cancelling", "stream_agent")
_SCENARIOS = ("second writer", "takeover", "crowd")


class Tally:
    """A job counts in the row of each feature that it has, and once in the row "all"."""

    def __init__(self, sdks: Mapping[str, Sdk]) -> None:
        self.violations: list[str] = []
        entries = [f"{kind}: {entry}" for kind, sdk in sdks.items() for entry in sdk.entries]
        self._features = [*KINDS, *SHAPES, *TRANSPORTS, *HOSTS, *STORES, *APPROVERS, *_OPTIONS, *entries, *_SCENARIOS]
        self._rows = defaultdict(Counter[str], {feature: Counter[str]() for feature in self._features})
        self._all = Counter[str]()
        self._lock = threading.Lock()

    def add(self, features: Iterable[str], counts: Counter[str], violations: list[str]) -> None:
        with self._lock:
            self.violations += violations
            for row in (self._all, *(self._rows[feature] for feature in features)):
                row.update(counts, violations=len(violations))

    @property
    def spared(self) -> list[str]:
        """The features that have had no kill."""
        return [feature for feature in self._features if not self._rows[feature]["kills"]]

    def __str__(self) -> str:
        lines = [f"| | {' | '.join(_COLUMNS)} |", f"{'|---' * (len(_COLUMNS) + 1)}|"]
        for name, row in (*self._rows.items(), ("all", self._all)):
            lines.append(f"| {name} | {' | '.join(str(row[column]) for column in _COLUMNS)} |")
        if spared := self.spared:
            lines.append(f"\nThese got no kill: {', '.join(spared)}.")
        return "\n".join(lines)
