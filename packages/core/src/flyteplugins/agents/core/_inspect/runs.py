"""Finding a store's runs, and what belongs to each."""

import shlex
from collections import defaultdict
from collections.abc import Iterator

from .._codec import Json
from .._errors import ConfigError
from .._journal.protocol import Listed, Store, StoredRun
from .._run.history import History

_SUGGESTED = 5


class Catalogue:
    def __init__(self, store: Store, listed: list[Listed]) -> None:
        self.store = store
        self.runs = {run.id: run for run in sorted(listed, key=lambda run: run.first.time)}
        self._children = defaultdict[str, list[Listed]](list)
        for run in self.runs.values():
            self._children[self._parent(run)].append(run)

    @classmethod
    async def of(cls, store: Store) -> "Catalogue":
        return cls(store, await store.listing())

    def _parent(self, run: Listed) -> str:
        parent: str = run.first.data.get("parent", [""])[0]
        return parent if parent in self.runs and parent != run.id else ""

    @property
    def outermost(self) -> list[Listed]:
        return self._children[""]

    def find(self, prefix: str) -> Listed:
        matches = [prefix] if prefix in self.runs else [key for key in self.runs if prefix and key.startswith(prefix)]
        if not matches:
            raise ConfigError(f"No run in {self.store.location} has the id {prefix!r}. See: flyte agents list")
        if len(matches) > 1:
            more = f" and {len(matches) - _SUGGESTED} more" * (len(matches) > _SUGGESTED)
            raise ConfigError(f"The id {prefix!r} is ambiguous: it starts {', '.join(matches[:_SUGGESTED])}{more}.")
        return self.runs[matches[0]]

    def family(self, run: Listed) -> Iterator[Listed]:
        """A run, and then all that it has started."""
        seen, pending = set(), [run]
        while pending:
            if (member := pending.pop(0)).id not in seen:
                seen.add(member.id)
                yield member
                pending += self._children[member.id]

    async def load(self, prefix: str) -> list[StoredRun]:
        runs = [await self.store.load(member.id) for member in self.family(self.find(prefix))]
        for run in runs:
            History(run.id, self.store.location, run.entries)  # Refuses a newer format.
        return runs

    def summary(self, run: Listed) -> dict[str, Json]:
        data, members = run.first.data, list(self.family(run))
        state = status(run)
        waits = state != "finished" and any(member.last.kind == "request" for member in members)
        return {
            "id": run.id,
            "agent": data.get("agent"),
            "sdk": data.get("sdk"),
            "status": "waiting" if waits else state,
            "started": run.first.time,
            "updated": max(member.last.time for member in members),
            "flyte_run": data.get("task", [None])[0],
            "parent": self._parent(run) or None,
        }

    def how_to_resume(self, run: Listed) -> str:
        for _ in self.runs:
            if not self._parent(run) or not run.origin:
                break
            run = self.runs[self._parent(run)]
        if not run.origin:
            return f"Call it again with the same input and run_id={run.id!r}."
        if self.store.option:
            return "A retry of its Flyte task resumes it."
        name = shlex.quote(run.first.data.get("task", [""])[0])
        return f"Run the same task with the same inputs: flyte run --local --name {name} ..."


def status(run: Listed) -> str:
    if run.live:
        return "running"
    if run.last.kind == "end":
        return "failed" if "error" in run.last.data else "finished"
    return "finished" if run.first.data.get("sdk") == "step" and run.last.kind == "value" else "unfinished"
