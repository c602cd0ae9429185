"""What the harness tells a forked process, and how that process reports back."""

import json
import socket
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Briefing:
    """What an attempt knows beside its job.

    Attributes:
        turns: The run's budget.
        settles: An earlier attempt has stopped to wait for a person, so this one first answers the open waits.
        receipts: The receipt of each call that has run, which a person would look up to resolve an unknown outcome.
        mcp_port: The port of the job's MCP server.
        takes_over: The attempt counts as a retry of a cluster task, so it takes the run over from a live one.
        fault: The name of a safeguard to take out of the product.
        longest_pause: The most seconds that a tool or an approver takes.
    """

    number: int
    turns: int | None = None
    settles: bool = False
    receipts: dict[str, str] = field(default_factory=dict)
    mcp_port: int = 0
    takes_over: bool = False
    fault: str | None = None
    longest_pause: float = 0.03


# The fork server sets both in each new process. Nobody listens to the server's own rehearsal.
current = Briefing(number=0)
ledger: socket.socket | None = None


def report(event: str, **facts: str) -> None:
    """Send one packet, which no kill can cut short or take back."""
    if ledger:
        ledger.send(json.dumps({"event": event, **facts}).encode())
