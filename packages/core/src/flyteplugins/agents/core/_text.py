"""The package's logger, and helpers that format text for people to read."""

import logging
from datetime import UTC, datetime

logger = logging.getLogger("flyteplugins.agents")


def printable(text: str) -> str:
    """Escape control and invisible characters, so that a terminal shows them and does not obey them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, limit: int) -> str:
    """Cut text to `limit` characters, and say how many were left out."""
    return text if len(text) <= limit else f"{text[:limit]}... (+{len(text) - limit:,} characters)"


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 turn" or "1,200 turns"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
