"""A recorded run as the events that it gave. A step is replayed if it had finished before the latest attempt."""

from collections.abc import Iterator, Sequence
from typing import Any

from .._events import AgentEvent, EventType
from .._journal.protocol import Entry, StoredRun
from .._report.timeline import Timeline
from .._run import history


def timeline_of(runs: Sequence[StoredRun]) -> Timeline:
    """`runs` are a run and all that it has started, each after its parent."""
    timeline = Timeline()
    resumed = max(entry.time for entry in runs[0].entries if entry.kind in ("attempt", "fork"))
    for run in runs:
        for event in _Reader(run, resumed).events():
            timeline.add(event)
    return timeline


class _Reader:
    def __init__(self, run: StoredRun, resumed: float) -> None:
        self._run = run
        self._resumed = resumed
        self._attempt = 0
        self._models: dict[str, str] = {}
        self._asked: dict[str, Any] = {}

    def events(self) -> Iterator[AgentEvent]:
        for entry in self._run.entries:
            self._attempt += entry.kind == "attempt"
            yield from self._of(entry)

    def _event(self, type: EventType, entry: Entry, path: str | None = None, ago: float = 0, **data: Any) -> AgentEvent:
        return AgentEvent(
            type=type,
            data=data,
            agent=self._run.entries[0].data.get("agent", ""),
            run_id=self._run.id,
            path=entry.path if path is None else path,
            attempt=self._attempt,
            replayed=entry.time < self._resumed,
            time=entry.time - ago,
        )

    def _of(self, entry: Entry) -> Iterator[AgentEvent]:
        data, seconds, call = entry.data, history.seconds_of(entry), entry.path.rpartition("/$")[0]
        match entry.kind:
            case "attempt":
                yield self._event("agent_start", entry, sdk=data["sdk"], parent=data.get("parent"), input=entry.value)
            case "end":
                yield self._event("agent_end", entry, **data)
            case "turn":
                yield from self._turn(entry, seconds)
            case "start":
                args = self._asked.get(entry.path) if entry.value is None else entry.value
                yield self._event("tool_start", entry, tool=data["tool"], args=args)
            case "outcome":
                kind, told = history.outcome_from(entry, replayed=False)._as_event()
                yield self._event(kind, entry, tool=data["tool"], seconds=seconds, **told)
            case "request":
                yield self._event("approval_request", entry, call, args=entry.value, **data)
            case "decision":
                yield self._event("approval_decision", entry, call, **data | entry.value)
            case "drift":
                yield self._event("drift", entry, **data)
            case "fork":
                yield self._event("drift", entry, changes=[f"forked from {data['source']}"], policy="fork")

    def _turn(self, entry: Entry, seconds: float) -> Iterator[AgentEvent]:
        answer, branch = history.answer_from(entry, replayed=False), entry.path.rpartition("/")[0]
        if configuration := entry.data.get("configuration"):
            self._models[branch] = configuration["model"]
        prefix = history.calls_prefix(entry.path, entry.generation)
        self._asked |= {f"{prefix}/call-{number}": call.args for number, call in enumerate(answer.calls, 1)}
        model, names = self._models.get(branch, ""), [call.name for call in answer.calls]
        yield self._event("turn_start", entry, ago=seconds, model=model)
        yield self._event(
            "turn_end", entry, model=model, text=answer.text, calls=names, tokens=answer.tokens, seconds=seconds
        )
