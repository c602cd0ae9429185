"""Rebuilds the events that a run emitted from its log. Text deltas are not stored, so they are missing."""

from collections.abc import Iterator, Sequence
from typing import Any

from .._errors import RunCancelledError
from .._events import AgentEvent, EventType
from .._folder import git, tree
from .._journal.protocol import StoredRun
from .._records import entries
from .._records.entries import Entry
from .._records.paths import StepPath
from .._records.state import RunState
from .._report.timeline import Timeline
from .._run.results import answer_from, event_from
from .._usage import NO_TOKENS, RunResult, Usage, counts


def events_of(runs: Sequence[StoredRun]) -> Iterator[AgentEvent]:
    """Yield the events of a run and of its descendants, one run after another.

    A step counts as replayed if it had finished before the outermost run's latest attempt.
    """
    starts = (entry for entry in runs[0].entries if isinstance(entry, entries.AttemptStarted | entries.Forked))
    resumed = max((entry.time for entry in starts), default=0)
    depths: dict[str, int] = {}
    for run in runs:
        parent = RunState.of(run.id, run.origin, run.entries[:1]).parent
        depths[run.id] = depths.get(parent[0], -1) + 1 if parent else 0
        reader = EventReader(run.id, depths[run.id], resumed)
        for entry in run.entries:
            yield from reader.add(entry)


def timeline_of(runs: Sequence[StoredRun]) -> Timeline:
    timeline = Timeline()
    for event in events_of(runs):
        timeline.add(event)
    return timeline


class EventReader:
    """Turns one run's entries into events, in order. Those from before the time `resumed` count as replayed."""

    def __init__(self, run_id: str, depth: int, resumed: float = 0) -> None:
        self.state = RunState(id=run_id)
        self._resumed = resumed
        self._depth = depth
        self._input: Any = None
        self._question = ""
        self._tokens_before = NO_TOKENS
        self._arguments: dict[StepPath, Any] = {}
        self._requests: set[tuple[str, int]] = set()

    def add(self, entry: Entry) -> Iterator[AgentEvent]:
        self.state.add(entry)
        for type, path, data in self._describe(entry):
            took = entry.ms / 1000 if type == "turn_start" and hasattr(entry, "ms") else 0
            yield AgentEvent(
                type=type,
                data=data,
                agent=self.state.agent,
                run_id=self.state.id,
                path=str(path),
                attempt=self.state.attempts,
                replayed=entry.time < self._resumed,
                depth=self._depth,
                time=entry.time - took,
            )

    def _describe(self, entry: Entry) -> Iterator[tuple[EventType, str, dict[str, Any]]]:
        match entry:
            case entries.Queued() if self.state.length == 1:
                self._input = entry.inputs
            case entries.Cancelled():
                if not self.state.attempts:
                    yield "agent_start", "", {"sdk": self.state.sdk, "input": self._input, "parent": None}
                usage = Usage(**counts(self.state.tokens), paid=NO_TOKENS)
                yield "agent_end", "", {"usage": usage, "error": RunCancelledError.__name__}
            case entries.Asked() if entry.prompt is not None:
                self._question = entry.id
                yield "question", "", {"id": entry.id, "prompt": entry.prompt, "schema": entry.schema}
            case entries.Value() if self._question:
                yield "answer", "", {"id": self._question, **entry.value}
            case entries.AttemptStarted():
                self._input = self._input if entry.input is None else entry.input
                self._tokens_before = self.state.tokens
                yield "agent_start", "", {"sdk": entry.sdk, "input": self._input, "parent": entry.parent}
            case entries.AttemptEnded():
                usage = Usage(**counts(self.state.tokens), paid=self.state.tokens - self._tokens_before)
                result = RunResult(output=self.state.output, usage=usage, run_id=self.state.id, native=None)
                yield (
                    "agent_end",
                    "",
                    {"usage": usage} | ({"error": entry.error} if entry.error else {"result": result}),
                )
            case entries.Turn():
                prefix, model = entry.path.in_generation(entry.generation), self.state.model_of(entry.path)
                self._arguments |= {prefix.call(n): call.args for n, call in enumerate(answer_from(entry).calls, 1)}
                yield "turn_start", entry.path, {"turn": entry.path.turn_number, "model": model}
                yield event_from(entry, model)
            case entries.CallStarted():
                args = self._arguments.get(entry.path) if entry.args is None else entry.args
                yield "tool_start", entry.path, {"tool": entry.tool, "args": args}
            case entries.ApprovalRequested() if (entry.id, self.state.attempts) not in self._requests:
                self._requests.add((entry.id, self.state.attempts))
                yield event_from(entry)
            case entries.CallFinished() | entries.ApprovalDecided() | entries.Drifted():
                yield event_from(entry)
            case entries.UnsafeResolved():
                facts = {"id": entry.id, "tool": entry.tool, "by": entry.by, "at": entry.at}
                yield "approval_decision", entry.path.parent, facts
            case entries.Captured() if entry.path:
                # Without the earlier captures, a deleted folder cannot be told from a deleted file.
                kinds = {
                    path: node and node[0]
                    for path, node in entry.changes.items()
                    if not (git.is_own_file(path) or tree.is_pointer(path))
                }
                folders = {folder for path in kinds for folder in tree.ancestors(path)}
                if files := [
                    path for path, kind in kinds.items() if kind in ("file", "link", None) and path not in folders
                ]:
                    yield "files", entry.path, {"files": files, "diff": None}
            case entries.Forked():
                yield "drift", entry.path, {"changes": [f"forked from {entry.source}"], "policy": "fork"}
