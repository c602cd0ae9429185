"""Prices model turns, at the list prices that genai-prices has."""

import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime

from .._usage import Spend, Tokens, counts

_PREFIXED = re.compile(r"([\w-]+)[/:](.+)")  # LiteLLM's "groq/model", or Pydantic AI's "groq:model".
_PROVIDER_IDS = {"together_ai": "together", "fireworks_ai": "fireworks"}
_BEDROCK = re.compile(r"([a-z-]+\.)?(amazon|anthropic|cohere|deepseek|meta|mistral|openai|qwen)\.")


def cost_of(spend: Spend, moment: float) -> float | None:
    """Return the cost of some turns at the list prices of `moment`, or `None` if a model's price is unknown."""
    total = 0.0
    for model, tokens in spend:
        # A price can depend on a prompt's size, so price the sum as `count` turns of average size.
        count, typical = tokens.requests, _average(tokens)
        last = tokens - Tokens(**{name: part * (count - 1) for name, part in counts(typical).items()})
        each, rest = price_of(model, typical, moment), price_of(model, last, moment)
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


def price_of(model: str, tokens: Tokens, moment: float) -> float | None:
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
