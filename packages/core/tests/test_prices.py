"""Prices, as a budget and a run's summary use them."""

import time

import pytest

from flyteplugins.agents.core import Tokens
from flyteplugins.agents.core._report.prices import cost_of
from flyteplugins.agents.core._usage import Spend


def cost(model, *turns):
    spend = Spend()
    for turn in turns or [Tokens(input_tokens=1000)]:
        spend.add(model, turn)
    return cost_of(spend, time.time())


@pytest.mark.parametrize(
    "model",
    [
        "openai:gpt-4.1",
        "azure/gpt-4o",
        "gemini/gemini-2.5-flash",
        "vertex_ai/claude-sonnet-4@20250514",
        "bedrock/us.anthropic.claude-sonnet-4-20250514-v1:0",
        "bedrock/converse/amazon.nova-pro-v1:0",
        "us.anthropic.claude-sonnet-4-20250514-v1:0",
        "groq/llama-3.3-70b-versatile",
        "together_ai/meta-llama/Llama-3.3-70B-Instruct-Turbo",
        "openrouter/meta-llama/llama-3.3-70b-instruct",
    ],
)
def test_price_is_found_under_each_sdks_name_for_a_model(model):
    assert cost(model) > 0


def test_cache_writes_cost_more_and_a_sum_costs_what_its_turns_do():
    model, plain = "claude-sonnet-4-6", Tokens(input_tokens=1000, output_tokens=7)
    writes = Tokens(input_tokens=1000, output_tokens=7, cache_write_tokens=1000, reasoning_tokens=7)
    mixed = Tokens(input_tokens=1001, output_tokens=9, cached_tokens=500, cache_write_tokens=501, reasoning_tokens=2)
    assert cost(model, writes) - cost(model, plain) == pytest.approx(0.00075)
    assert cost(model, plain, writes, mixed) == pytest.approx(sum(cost(model, one) for one in (plain, writes, mixed)))
