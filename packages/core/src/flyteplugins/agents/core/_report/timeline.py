"""The "Agent" tab of the Flyte task report."""

import contextvars
from typing import Any

import flyte
import flyte.report

from .._codec import dumps
from .._events import AgentEvent
from .._text import logger


class ReportTimeline(flyte.report.Timeline):
    """Rows in a tab of the task report, by default "Agent". Outside a task it writes nothing."""

    def __init__(self, tab_name: str = "Agent") -> None:
        super().__init__(tab_name)


def abbrev(value: Any, limit: int = 300) -> str:
    """`value` as escaped HTML for a report row. Past `limit` characters it is a preview that expands on a click."""
    return flyte.report.abbreviate(value, limit)


def duration_ms(start_iso: Any, end_iso: Any) -> str:
    """The time between two ISO 8601 timestamps as `"<n> ms"`, or `""` if either cannot be read."""
    return flyte.report.duration_ms(start_iso, end_iso)


async def flush_report() -> None:
    """Publish the task's report, if there is one. A failure is logged, never raised."""
    if not flyte.ctx():
        return
    try:
        await flyte.report.flush.aio()
    except Exception:  # noqa: BLE001 - watching a run must not break it
        logger.exception("The task report could not be written.")


class TimelineListener:
    def __init__(self) -> None:
        # Kept, so that a run inside a tool's child task still writes to the outer task's report.
        self._context = contextvars.copy_context() if flyte.ctx() else None

    def __call__(self, event: AgentEvent) -> None:
        if self._context is not None:
            self._context.copy().run(_write, ReportTimeline(), event)


def _write(timeline: ReportTimeline, event: AgentEvent) -> None:
    data, meta = event.data, f"{event.path} · {'replayed' if event.replayed else 'live'}"
    match event.type:
        case "agent_start":
            timeline.heading(f"{event.agent} (run {event.run_id}, attempt {event.attempt})")
        case "turn_end":
            timeline.row(label=data["model"], meta=meta, detail=abbrev(dumps(data["text"] or data["calls"])))
        case "tool_start":
            timeline.row(icon="→", label=data["tool"], meta=meta, detail=abbrev(dumps(data["args"])))
        case "tool_end":
            timeline.row(icon="←", label=data["tool"], meta=meta, detail=abbrev(dumps(data["result"])))
        case "tool_error":
            timeline.row(icon="←", label=data["tool"], meta=meta, error=data["error"])
        case "drift":
            timeline.row(icon="≠", label="drift", meta=event.path, detail=abbrev(", ".join(data["changes"])))
        case "agent_end":
            usage, error = data["usage"], data.get("error")
            spent = f"{usage.paid.total_tokens:,} tokens paid, {usage.replayed.total_tokens:,} replayed"
            timeline.row(label="failed" if error else "done", meta=spent, error=error and type(error).__name__)
