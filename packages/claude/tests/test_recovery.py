"""One bad answer fails at most a few attempts, and no call that succeeded is repeated."""

import contextlib
from unittest import mock

import claude_agent_sdk as sdk
import pytest

from flyteplugins.agents.core.testing import Call, Failure, Reply, _ledger
from flyteplugins.agents.core.testing._provider._anthropic import Anthropic

exhaustive = pytest.mark.exhaustive
LOOKUP = Reply(calls=[Call("lookup", {"order": "7"})])


async def attempts_until_done(world, keywords):
    """Retry a run, and return how many attempts it took."""
    for number in range(1, 4):
        with contextlib.suppress(sdk.ResultError):
            assert (await world.run_with(keywords | {"run_id": "retried"})).output == "Done."
            return number
    await world.run_with(keywords | {"run_id": "retried"})
    return 4


@pytest.mark.parametrize(
    ("bad", "delegated", "attempts"),
    [
        (Call("lookup", '{"order": "BAD'), False, 2),
        pytest.param(Call("lookup", '{"order": "BAD'), True, 2, marks=exhaustive),
        pytest.param(Call("BAD name", {}), False, 3, marks=exhaustive),
        pytest.param(Call("BAD name", {}), True, 3, marks=exhaustive),
    ],
)
async def test_call_that_the_provider_refuses_to_read_back_is_asked_for_again(world, bad, delegated, attempts):
    def script(conversation):
        if delegated and "You specialise." not in conversation.instructions:
            return Reply(text="Done.") if conversation.results else Reply(calls=[world.driver.ask_specialist("Go.")])
        if len(conversation.results) > 1:
            return Failure(400, "messages.3: invalid tool_use")
        return replies.pop(0)

    world.script, replies = script, [LOOKUP, Reply(calls=[bad]), Reply(text="Done.")]
    tools = [world.driver.native_tool(_ledger.lookup)]
    keywords = world.driver.with_sub_agent(tools=[], instructions="You specialise.", its_tools=tools)
    assert (await attempts_until_done(world, keywords), world.ran) == (attempts, ["lookup"])


@exhaustive
@pytest.mark.parametrize("reason", ["max_tokens", "refusal", "model_context_window_exceeded"])
async def test_answer_that_was_cut_off_is_asked_for_again(world, reason):
    def whole(wire, answer, original=Anthropic.whole):
        return original(wire, answer) | ({"stop_reason": reason} if answer.text == "Cut" else {})

    world.script = lambda conversation: Reply(text="Cut") if conversation.results else LOOKUP
    with mock.patch.object(Anthropic, "whole", whole):
        with pytest.raises(sdk.ResultError):
            await world.run(run_id="retried")
        world.script = lambda _: Reply(text="Done.")
        assert (await attempts_until_done(world, world.built()), world.ran) == (1, ["lookup"])


@exhaustive
async def test_summary_that_the_cli_cannot_use_is_asked_for_again(world):
    def script(conversation):
        if "SUMMARY" in "".join(conversation.prompts):
            return Reply(text="Done.")
        if "summary" in conversation.prompts[-1].lower():
            return Reply(text=summary)
        return LOOKUP if len(conversation.results) < 3 else Failure(400, "prompt is too long: 250000 tokens > 200000")

    world.script, summary = script, ""
    with pytest.raises(sdk.ResultError):
        await world.run(run_id="retried")
    summary = "<summary>SUMMARY</summary>"
    assert (await attempts_until_done(world, world.built()), world.ran) == (1, ["lookup"] * 3)


@exhaustive
async def test_run_goes_on_after_the_cli_gave_up_on_invalid_structured_output(world):
    world.script = lambda conversation: Reply(output={"response": "many"}) if conversation.results else LOOKUP
    with pytest.raises(sdk.ResultError):
        await world.run(run_id="retried", output_type=int)
    world.script = lambda _: Reply(output={"response": 3})
    assert ((await world.run(run_id="retried", output_type=int)).output, world.ran) == (3, ["lookup"])
