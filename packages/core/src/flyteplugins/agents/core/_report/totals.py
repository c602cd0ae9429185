"""Prices a run's steps, at the list prices that genai-prices has."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

from .._usage import Spend, Tokens, counts
from .timeline import Row, Timeline

_PREFIXED = re.compile(r"([\w-]+)[/:](.+)")  # LiteLLM's "groq/model", or Pydantic AI's "groq:model".
_PROVIDER_IDS = {"together_ai": "together", "fireworks_ai": "fireworks"}
_BEDROCK = re.compile(r"([a-z-]+\.)?(amazon|anthropic|cohere|deepseek|meta|mistral|openai|qwen)\.")


@dataclass
class Totals:
    """Sums over some steps. `cost` is in US dollars, and omits the `unpriced` turns, whose price is unknown."""

    turns: int = 0
    calls: int = 0
    tokens: Tokens = field(default_factory=Tokens)
    cost: float = 0
    unpriced: int = 0

    def add(self, row: Row, cost: float | None) -> None:
        self.turns += row.kind == "turn"
        self.calls += row.kind == "tool"
        self.tokens += row.tokens
        self.cost += cost or 0
        self.unpriced += cost is None and row.tokens.total_tokens > 0

    @property
    def price(self) -> str:
        return "unknown" if self.unpriced and not self.cost else dollars(self.cost) + "+" * bool(self.unpriced)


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
                    _price(row.title, row.tokens, row.start) if row.tokens.total_tokens else None
                )
                for totals in (self.total, self.saved) if row.replayed else (self.total,):
                    totals.add(row, cost)


def cost_of(spend: Spend, moment: float) -> float | None:
    """Return the cost of some turns at the list prices of `moment`, or `None` if a model's price is unknown."""
    total = 0.0
    for model, tokens in spend:
        # A price can depend on a prompt's size, so price the sum as `count` turns of average size.
        count, typical = tokens.requests, _average(tokens)
        last = tokens - Tokens(**{name: part * (count - 1) for name, part in counts(typical).items()})
        each, rest = _price(model, typical, moment), _price(model, last, moment)
        if each is None or rest is None:
            return None
        total += each * (count - 1) + rest
    return total


def _average(tokens: Tokens) -> Tokens:
    """Each part is rounded down by itself, so that no part of the remainder is negative."""
    count, read, written, reasoning = (
        tokens.requests,
        tokens.cached_tokens,
        tokens.cache_write_tokens,
        tokens.reasoning_tokens,
    )
    return Tokens(
        input_tokens=sum(part // count for part in (tokens.input_tokens - read - written, read, written)),
        output_tokens=sum(part // count for part in (tokens.output_tokens - reasoning, reasoning)),
        cached_tokens=read // count,
        cache_write_tokens=written // count,
        reasoning_tokens=reasoning // count,
    )


def _price(model: str, tokens: Tokens, moment: float) -> float | None:
    import genai_prices

    # Some providers report parts that exceed their whole, which genai-prices would refuse to price.
    read = min(tokens.cached_tokens, tokens.input_tokens)
    usage = genai_prices.Usage(
        input_tokens=tokens.input_tokens,
        output_tokens=tokens.output_tokens,
        cache_read_tokens=read,
        cache_write_tokens=min(tokens.cache_write_tokens, tokens.input_tokens - read),
        output_reasoning_tokens=min(tokens.reasoning_tokens, tokens.output_tokens),
    )
    when = datetime.fromtimestamp(moment, UTC)
    for provider, name in _spellings(model):
        with contextlib.suppress(LookupError, ValueError):
            price = genai_prices.calc_price(usage, name, provider_id=provider, genai_request_timestamp=when)
            return float(price.total_price)
    return None


def _spellings(model: str) -> Iterator[tuple[str | None, str]]:
    """The providers and names under which a model may be listed. The provider that its name gives comes first."""
    if prefixed := _PREFIXED.fullmatch(model):
        yield _PROVIDER_IDS.get(prefixed[1], prefixed[1]), prefixed[2]
    name = model.rpartition("/")[2]
    yield "aws" if _BEDROCK.match(name) else None, name


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:.4f}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
