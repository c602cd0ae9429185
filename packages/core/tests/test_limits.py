import functools
import json

import pytest

from flyteplugins.agents.core import JournalError, UnstorableResultError
from flyteplugins.agents.core._codec import MAX_CHARACTERS


def nested(levels):
    return functools.reduce(lambda inner, _: [inner], range(levels), 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nested(100), "nested deeper than the 100 levels"),
        (lambda: nested(100_000), "nested too deep"),
        pytest.param(lambda: "x" * MAX_CHARACTERS, "a record holds up to 268,435,456", marks=pytest.mark.exhaustive),
    ],
)
async def test_result_past_a_limit_is_refused_and_its_tool_runs_once(call_tool, make, message):
    ran = []

    def fetch():
        return ran.append(1) or make()

    for _ in range(2):
        with pytest.raises(UnstorableResultError, match=f"The result of .*{message}"):
            await call_tool(fetch, run_id="r")
    assert ran == [1]


async def test_result_just_within_the_limit_is_replayed(call_tool):
    def fetch():
        return nested(99)

    await call_tool(fetch, run_id="r")
    outcome = await call_tool(fetch, run_id="r")
    assert (outcome.value, outcome.replayed) == (nested(99), True)


@pytest.mark.parametrize(("levels", "failed"), [(96, False), (97, True), (100_000, True)])
async def test_arguments_past_the_limit_go_back_to_the_model(call_tool, levels, failed):
    def store(value: list) -> str:
        return json.dumps(value)

    outcome = await call_tool(store, '{"value":' + "[" * levels + "]" * levels + "}", run_id="r")
    assert (outcome.failed, outcome.text.startswith("Invalid arguments")) == (failed, failed)


@pytest.mark.parametrize("levels", [101, 100_000])
async def test_input_past_the_limit_is_refused_before_any_step(call_tool, levels):
    def never():
        pytest.fail("It ran.")

    with pytest.raises(JournalError, match=r"Cannot record the input .* nested deeper"):
        await call_tool(never, input=nested(levels), run_id="r")
