"""What a run cost, and what it returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

OutputT = TypeVar("OutputT", covariant=True)

# A model's prices can rise with the size of the prompt. Nearly all thresholds are multiples of this many tokens.
_PRICE_BAND = 4000


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """Model requests and their tokens. A part that the provider does not report is 0.

    Attributes:
        cached_tokens: The part of `input_tokens` that was read from a prompt cache.
        cache_write_tokens: The part of `input_tokens` that was written to a prompt cache.
        reasoning_tokens: The part of `output_tokens` that the model spent on thinking.
    """

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Tokens") -> "Tokens":
        if other is NO_TOKENS and type(self) is Tokens:
            return self
        return Tokens(
            requests=self.requests + other.requests,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
        )

    def __sub__(self, other: "Tokens") -> "Tokens":
        return Tokens(**{name: count - getattr(other, name) for name, count in counts(self).items()})


NO_TOKENS = Tokens()


def counts(tokens: Tokens) -> dict[str, int]:
    return {name: getattr(tokens, name) for name in Tokens.__dataclass_fields__}


@dataclass(frozen=True, kw_only=True)
class Usage(Tokens):
    """A run's totals over all its attempts and sub-agents. `paid` is the part that this attempt bought."""

    paid: Tokens = NO_TOKENS

    @property
    def replayed(self) -> Tokens:
        """The part that earlier attempts bought."""
        return self - self.paid


@dataclass
class Spend:
    """Turns' tokens, summed by model and by the size of the prompt. That is enough to price them later."""

    _sums: dict[tuple[str, int], Tokens] = field(default_factory=dict)

    def add(self, model: str, turn: Tokens) -> None:
        if turn.total_tokens:
            key = model, (turn.input_tokens - 1) // _PRICE_BAND
            self._sums[key] = self._sums.get(key, NO_TOKENS) + replace(turn, requests=1)

    def __iter__(self) -> Iterator[tuple[str, Tokens]]:
        """Each model, with the sum of some of its turns that all have the same prices."""
        return ((model, tokens) for (model, _), tokens in self._sums.items())

    def to_json(self) -> list[Any]:
        return [[model, band, counts(tokens)] for (model, band), tokens in self._sums.items()]

    @classmethod
    def from_json(cls, rows: list[Any]) -> "Spend":
        return cls({(model, band): Tokens(**tokens) for model, band, tokens in rows})


@dataclass(frozen=True, kw_only=True)
class Spent:
    """What counts against a budget.

    Attributes:
        cost: In US dollars at list prices.
        unpriced: More than 0 if the cost lacks turns whose model has no known price.
        unreported: How many of the turns came without a count of their tokens.
    """

    cost: float = 0
    tokens: int = 0
    turns: int = 0
    unpriced: int = 0
    unreported: int = 0

    def __add__(self, other: "Spent") -> "Spent":
        return Spent(**{name: amount + getattr(other, name) for name, amount in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class RunResult(Generic[OutputT]):
    """A finished run. `native` is the SDK's own result, and `run_id` is what `run_id=` takes to replay it."""

    output: OutputT
    usage: Usage
    run_id: str
    native: Any
