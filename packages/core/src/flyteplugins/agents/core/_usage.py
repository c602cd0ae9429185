"""What a run cost, and what it returns."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

OutputT = TypeVar("OutputT", covariant=True)


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """Model requests and their tokens. `cached_tokens` is the part of `input_tokens` read from a prompt cache."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(**{name: count + getattr(other, name) for name, count in counts(self).items()})

    def __sub__(self, other: "Tokens") -> "Tokens":
        return Tokens(**{name: count - getattr(other, name) for name, count in counts(self).items()})


def counts(tokens: Tokens) -> dict[str, int]:
    return {name: getattr(tokens, name) for name in Tokens.__dataclass_fields__}


@dataclass(frozen=True, kw_only=True)
class Usage(Tokens):
    """A run's totals over all its attempts and sub-agents. `paid` is the part that this attempt bought."""

    paid: Tokens = Tokens()

    @property
    def replayed(self) -> Tokens:
        """The part that earlier attempts bought."""
        return self - self.paid


@dataclass(frozen=True, kw_only=True)
class RunResult(Generic[OutputT]):
    """A finished run. `native` is the SDK's own result, and `run_id` is what `run_id=` takes to replay it."""

    output: OutputT
    usage: Usage
    run_id: str
    native: Any
