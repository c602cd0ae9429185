"""Arranges a run's events as a tree of rows, for the report and for `flyte agents show`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .._codec import jsonable
from .._errors import OutcomeUnknownError
from .._events import AgentEvent
from .._text import printable, shorten
from .._usage import Tokens

_MAX_TEXT_LENGTH = 10_000


@dataclass(kw_only=True)
class Row:
    """One line of a timeline. `status` is empty if the step succeeded. `parts` are shown when it is expanded."""

    kind: Literal["agent", "attempt", "turn", "tool", "approval", "drift"]
    title: str
    start: float
    path: str = ""
    note: str = ""
    status: str = ""
    attempt: int = 1
    replayed: bool = False
    seconds: float = 0
    tokens: Tokens = field(default_factory=Tokens)
    parts: dict[str, str] = field(default_factory=dict)
    children: list["Row"] = field(default_factory=list)

    def set_decision(self, decision: Mapping[str, Any]) -> None:
        """Show the answer to this row's request."""
        verb = {True: "approved", False: "denied", None: "resolved"}[decision.get("approved")]
        self.status = "denied" if verb == "denied" else ""
        self.seconds = max(decision["at"] - self.start, 0)
        self.note = f"{verb} by {decision['by']}" + (f": {decision['reason']}" if decision.get("reason") else "")

    def add_files(self, paths: Iterable[str], diff: str | None = None) -> None:
        """Show which files this row's step has changed, and how."""
        listed = dict.fromkeys([*self.parts.get("Files", "").splitlines(), *map(printable, paths)])
        self.parts["Files"] = _text("\n".join(listed))
        if diff:
            self.parts["Diff"] = _text(self.parts.get("Diff", "") + diff)

    @property
    def is_waiting(self) -> bool:
        """Whether this row is an open request, or everything that is still open within it is waiting."""
        still_open = [row for row in self.children if row.status in ("unfinished", "waiting")]
        return self.status == "waiting" or (bool(still_open) and all(row.is_waiting for row in still_open))


class Timeline:
    def __init__(self) -> None:
        self.root = Row(kind="agent", title="", start=0)
        self.run_id = self.sdk = ""
        self.attempts = 1
        self._rows_by_step: dict[tuple[str, str], Row] = {}

    def rows(self, parent: Row | None = None, depth: int = 0) -> Iterator[tuple[int, Row]]:
        for row in (parent or self.root).children:
            yield depth, row
            yield from self.rows(row, depth + 1)

    def find(self, run_id: str, step: str = "") -> Row | None:
        """Return the row of a run, or of one of its steps, given a path or an approval request's id."""
        return self._rows_by_step.get((run_id, step))

    def add(self, event: AgentEvent) -> None:
        data, key = event.data, (event.run_id, event.path)
        match event.type:
            case "agent_start":
                self._start_run(event)
            case "agent_end":
                row, error = self._rows_by_step[event.run_id, ""], data.get("error")
                row.status, row.seconds = _status_after(row, error), event.time - row.start
                row.note = (error if isinstance(error, str) else type(error).__name__) if error else ""
            case "turn_start":
                self._rows_by_step[key] = self._add_row(event, "turn", data["model"], status="unfinished")
            case "tool_start":
                self._rows_by_step[key] = row = self._add_row(event, "tool", data["tool"], status="unfinished")
                args = data["args"]
                row.note, is_code = _one_line(args), isinstance(args, dict) and list(args) == ["code"]
                row.parts = {"Code": _text(args["code"])} if is_code else {"Arguments": _text(args)}
            case "turn_end" | "tool_end" | "tool_error" if key in self._rows_by_step:
                _finish(self._rows_by_step[key], event)
            case "approval_request":
                self._rows_by_step[event.run_id, data["id"]] = self._add_row(
                    event, "approval", data["tool"], status="waiting"
                )
            case "approval_decision":
                asked = self._rows_by_step.get((event.run_id, data["id"])) or self._add_row(
                    event, "approval", data["tool"]
                )
                asked.set_decision(data)
                asked.replayed = event.replayed
            case "question":
                self._rows_by_step[event.run_id, ""].parts["Question"] = _text(data["prompt"])
                self._rows_by_step[event.run_id, ""].note = _one_line(data["prompt"])
            case "answer" if "value" in data:
                self._rows_by_step[event.run_id, ""].parts["Answer"] = _text(data["value"])
            case "files" if key in self._rows_by_step:
                self._rows_by_step[key].add_files(data["files"], data["diff"])
            case "drift":
                self._add_row(event, "drift", data["policy"], note=", ".join(data["changes"]))

    def _start_run(self, event: AgentEvent) -> None:
        key = event.run_id, ""
        if not self.run_id:
            self.run_id, self.sdk, self._rows_by_step[key] = event.run_id, event.data["sdk"], self.root
            self.root.title, self.root.start = event.agent, event.time
        elif key not in self._rows_by_step:
            run_id, path = event.data["parent"] or (self.run_id, "")
            self._rows_by_step[key] = Row(kind="agent", title=event.agent, start=event.time, attempt=event.attempt)
            (self._rows_by_step.get((run_id, path)) or self.root).children.append(self._rows_by_step[key])
        agent = self._rows_by_step[key]
        agent.status = "" if event.data["sdk"] == "step" else "unfinished"
        if event.data["input"] is not None:
            agent.parts["Input"] = _text(event.data["input"])
        if event.attempt > 1:
            agent.children.append(
                Row(kind="attempt", title=f"Attempt {event.attempt}", start=event.time, note=agent.note)
            )
            agent.note = ""
        if agent is self.root:
            self.attempts = event.attempt

    def _add_row(self, event: AgentEvent, kind: str, title: str, *, status: str = "", note: str = "") -> Row:
        row = Row(kind=kind, title=title, start=event.time, path=event.path, status=status, note=note)  # type: ignore[arg-type]
        row.attempt = event.attempt
        parent_path = event.path if kind == "approval" else event.path.rpartition("/")[0]
        parent = self._rows_by_step.get((event.run_id, parent_path))
        (parent if parent and parent.kind == "tool" else self._rows_by_step[event.run_id, ""]).children.append(row)
        return row


def _status_after(run: Row, error: object) -> str:
    """Return the status of a run whose attempt has ended. A log gives `error` as text, and a live run as raised."""
    if not error:
        return ""
    if isinstance(error, OutcomeUnknownError):
        return "waiting"
    if isinstance(error, Exception | str):
        return "failed"
    return "waiting" if run.is_waiting else "unfinished"


def _finish(row: Row, event: AgentEvent) -> None:
    data = event.data
    row.status, row.replayed, row.seconds = "failed" * ("error" in data), event.replayed, data["seconds"]
    if row.kind == "turn":
        row.title, row.tokens = data["model"], data["tokens"]
        row.note = _one_line(data["text"]) or "calls " * bool(data["calls"]) + ", ".join(data["calls"])
        row.parts = {"Says": _text(data["text"]), "Calls": ", ".join(data["calls"])}
    else:
        row.parts["Error" if "error" in data else "Result"] = _text(data.get("error", data.get("result")))


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(jsonable(value), ensure_ascii=False, indent=2)
    return shorten(text, _MAX_TEXT_LENGTH)


def _one_line(value: object) -> str:
    if isinstance(value, dict):
        value = ", ".join(f"{key}: {_one_line(part)}" for key, part in list(value.items())[:8])
    text = value if isinstance(value, str) else json.dumps(jsonable(value), ensure_ascii=False)
    return " ".join(text[:120].split())
