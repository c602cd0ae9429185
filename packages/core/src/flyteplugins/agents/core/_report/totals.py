"""Adds up a timeline's steps and their cost, and formats the figures."""

from dataclasses import dataclass, field

from .._usage import Tokens
from .prices import price_of
from .timeline import Row, Timeline


@dataclass
class Totals:
    """Sums over some steps.

    Attributes:
        cost: In US dollars. It omits the `unpriced` turns, whose price is unknown.
        cost_text: The `price`, worded for a place where no heading says that it is a cost.
    """

    turns: int = 0
    calls: int = 0
    tokens: Tokens = field(default_factory=Tokens)
    cost: float = 0
    unpriced: int = 0
    cost_text: str = "$0.00"

    def add(self, row: Row, cost: float | None) -> None:
        self.turns += row.kind == "turn"
        self.calls += row.kind == "tool"
        self.tokens += row.tokens
        self.cost += cost or 0
        self.unpriced += cost is None and row.tokens.total_tokens > 0
        self.cost_text = self.price if self._has_price else "cost unknown"

    @property
    def price(self) -> str:
        return dollars(self.cost) + "+" * bool(self.unpriced) if self._has_price else "unknown"

    @property
    def _has_price(self) -> bool:
        return bool(self.cost or not self.unpriced)


class Account:
    """The cost of a timeline.

    Attributes:
        total: The totals of all steps that have ended.
        saved: The part of `total` that was replayed.
        costs: The cost of each row, keyed by `id(row)`.
    """

    def __init__(self, timeline: Timeline) -> None:
        self.total, self.saved, self.costs = Totals(), Totals(), dict[int, float | None]()
        for _, row in timeline.rows():
            if row.status != "unfinished":
                self.costs[id(row)] = cost = (
                    price_of(row.title, row.tokens, row.start) if row.tokens.total_tokens else None
                )
                for totals in (self.total, self.saved) if row.replayed else (self.total,):
                    totals.add(row, cost)


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:.4f}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
