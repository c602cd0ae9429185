"""Showing a run to people, from its events."""

from .._events import Listener
from .log import log_event
from .timeline import ReportTimeline, TimelineListener, abbrev, duration_ms, flush_report

__all__ = ["ReportTimeline", "abbrev", "duration_ms", "flush_report", "listeners_for"]


def listeners_for(observability: bool) -> tuple[Listener, ...]:
    return (log_event, TimelineListener()) if observability else (log_event,)
