"""One log line per finished step, at level INFO."""

import logging

from .._events import AgentEvent
from .._text import logger, printable


def log_event(event: AgentEvent) -> None:
    if event.type not in ("turn_end", "tool_end", "tool_error") or not logger.isEnabledFor(logging.INFO):
        return
    if event.type == "turn_end":
        what = f"model: {'calls ' + ', '.join(event.data['calls']) if event.data['calls'] else 'answers'}"
    else:
        what = f"tool: {event.data['tool']}{' failed' if event.type == 'tool_error' else ''}"
    source = "replayed" if event.replayed else "live"
    logger.info("%-8s %s%-14s %s", source, "  " * event.depth, event.path, printable(what))
