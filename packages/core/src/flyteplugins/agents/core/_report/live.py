"""Prints each step to standard error as it happens, if that is a terminal."""

import logging
import sys

from .._events import AgentEvent, Listener
from .._text import logger, printable
from .totals import duration


def listener() -> Listener | None:
    if not (sys.stderr and sys.stderr.isatty()) or logger.isEnabledFor(logging.INFO):  # The log has the same lines.
        return None
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True, highlight=False)

    def show(event: AgentEvent) -> None:
        if line := _line(event):
            mark, style, text = line
            parts = "  " * event.depth, (f"{mark} ", style), printable(text), (" replayed" * event.replayed, "green")
            console.print(Text.assemble(*parts), no_wrap=True, overflow="ellipsis")

    return show


def _line(event: AgentEvent) -> tuple[str, str, str] | None:
    """Return the symbol, its style and the text to print for an event, or `None` to print nothing."""
    data = event.data
    took = f"{event.path}, {duration(data['seconds'])}" if "seconds" in data else event.path
    match event.type:
        case "agent_start":
            return "▶", "bold", f"{event.agent} (run {event.run_id}, attempt {event.attempt})"
        case "turn_end":
            return (
                "◆",
                "magenta",
                f"{data['model']} {'calls ' + ', '.join(data['calls']) if data['calls'] else 'answers'} ({took})",
            )
        case "tool_start" if not event.replayed:
            return "…", "blue", f"{data['tool']} ({took})"
        case "tool_end":
            return "✓", "blue", f"{data['tool']} ({took})"
        case "tool_error":
            return "✗", "red", f"{data['tool']} ({took}): {data['error'][:200]}"
        case "agent_end":
            spent = f"{data['usage'].paid.total_tokens:,} tokens paid, {data['usage'].replayed.total_tokens:,} replayed"
            return (
                ("✗", "red", f"{event.agent} failed: {spent}") if "error" in data else ("■", "bold", f"done: {spent}")
            )
    return None
