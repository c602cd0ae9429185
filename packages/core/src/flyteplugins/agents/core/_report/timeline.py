"""A run's events as a tree of rows, which the page and the terminal show."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from .._codec import jsonable
from .._events import AgentEvent
from .._text import shorten
from .._usage import Tokens

_SHOWN = 10_000


@dataclass(kw_only=True)
class Row:
    """`status` is "" for a step that has ended well. `parts` are the texts that it expands to."""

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


class Timeline:
    def __init__(self) -> None:
        self.root = Row(kind="agent", title="", start=0)
        self.run_id = self.sdk = ""
        self.attempts = 1
        self._open: dict[tuple[str, str], Row] = {}

    def rows(self, parent: Row | None = None, depth: int = 0) -> Iterator[tuple[int, Row]]:
        for row in (parent or self.root).children:
            yield depth, row
            yield from self.rows(row, depth + 1)

    def add(self, event: AgentEvent) -> None:
        data, key = event.data, (event.run_id, event.path)
        match event.type:
            case "agent_start":
                self._begin(event)
            case "agent_end":
                row, error = self._open[event.run_id, ""], data.get("error")
                row.status, row.seconds = "failed" if error else "", event.time - row.start
                row.note = (error if isinstance(error, str) else type(error).__name__) if error else ""
            case "turn_start":
                self._open[key] = self._row(event, "turn", data["model"], status="unfinished")
            case "tool_start":
                self._open[key] = row = self._row(event, "tool", data["tool"], status="unfinished")
                args = data["args"]
                row.note, is_code = _brief(args), isinstance(args, dict) and list(args) == ["code"]
                row.parts = {"Code": _text(args["code"])} if is_code else {"Arguments": _text(args)}
            case "turn_end" | "tool_end" | "tool_error" if key in self._open:
                _finish(self._open[key], event)
            case "approval_request":
                self._open[event.run_id, data["id"]] = self._row(event, "approval", data["tool"], status="waiting")
            case "approval_decision":
                asked = self._open.get((event.run_id, data["id"])) or self._row(event, "approval", data["tool"])
                verb = {True: "approved", False: "denied", None: "resolved"}[data.get("approved")]
                asked.status, asked.seconds = "denied" * (verb == "denied"), max(data["at"] - asked.start, 0)
                asked.note = f"{verb} by {data['by']}" + (f": {data['reason']}" if data.get("reason") else "")
                asked.replayed = event.replayed
            case "drift":
                self._row(event, "drift", data["policy"], note=", ".join(data["changes"]))

    def _begin(self, event: AgentEvent) -> None:
        key = event.run_id, ""
        if not self.run_id:
            self.run_id, self.sdk, self._open[key] = event.run_id, event.data["sdk"], self.root
            self.root.title, self.root.start = event.agent, event.time
        elif key not in self._open:
            run_id, path = event.data["parent"] or (self.run_id, "")
            self._open[key] = Row(kind="agent", title=event.agent, start=event.time, attempt=event.attempt)
            (self._open.get((run_id, path)) or self.root).children.append(self._open[key])
        agent = self._open[key]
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

    def _row(self, event: AgentEvent, kind: str, title: str, *, status: str = "", note: str = "") -> Row:
        row = Row(kind=kind, title=title, start=event.time, path=event.path, status=status, note=note)  # type: ignore[arg-type]
        row.attempt = event.attempt
        above = event.path if kind == "approval" else event.path.rpartition("/")[0]
        parent = self._open.get((event.run_id, above))
        (parent if parent and parent.kind == "tool" else self._open[event.run_id, ""]).children.append(row)
        return row


def _finish(row: Row, event: AgentEvent) -> None:
    data = event.data
    row.status, row.replayed, row.seconds = "failed" * ("error" in data), event.replayed, data["seconds"]
    if row.kind == "turn":
        row.title, row.tokens = data["model"], data["tokens"]
        row.note = _brief(data["text"]) or "calls " * bool(data["calls"]) + ", ".join(data["calls"])
        row.parts = {"Says": _text(data["text"]), "Calls": ", ".join(data["calls"])}
    else:
        row.parts["Error" if "error" in data else "Result"] = _text(data.get("error", data.get("result")))


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(jsonable(value), ensure_ascii=False, indent=2)
    return shorten(text, _SHOWN)


def _brief(value: object) -> str:
    if isinstance(value, dict):
        value = ", ".join(f"{key}: {_brief(part)}" for key, part in list(value.items())[:8])
    text = value if isinstance(value, str) else json.dumps(jsonable(value), ensure_ascii=False)
    return " ".join(text[:120].split())
