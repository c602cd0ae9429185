"""An option that was given wins over an inherited one, even when it equals the default."""

import copy
import dataclasses
import pickle

import flyte.ai.agents as flytes
import pytest

from flyteplugins.agents.core import Agent, fan_out, native, step, tool
from flyteplugins.agents.core.adapter import Entrypoints, RunOptions, open_run

RERUN = RunOptions(on_drift="rerun")


@pytest.mark.parametrize(
    "passed_on",
    [
        lambda options: options,
        copy.copy,
        lambda options: pickle.loads(pickle.dumps(options)),
        lambda options: dataclasses.replace(options, run_id="r"),
        RunOptions.for_sub_agent,
        lambda options: options.within(RunOptions(approval_timeout=1)),
        lambda options: RunOptions().with_defaults(options),
    ],
)
def test_options_remember_what_was_given(passed_on):
    given, left_out = passed_on(RunOptions(on_drift="continue")), passed_on(RunOptions())
    assert given == left_out
    assert (given._was_given("on_drift"), left_out._was_given("on_drift")) == (True, False)
    assert (given.with_defaults(RERUN).on_drift, left_out.with_defaults(RERUN).on_drift) == ("continue", "rerun")


def test_replaced_option_counts_as_given():
    assert dataclasses.replace(RunOptions(), on_drift="raise").with_defaults(RERUN).on_drift == "raise"


def test_options_are_still_a_plain_dataclass():
    values = dataclasses.asdict(RERUN)
    assert [name for name in values if name.startswith("_")] == []
    assert RunOptions(**values) == RERUN
    assert hash(RunOptions(**values)) == hash(RERUN)
    assert "_given" not in repr(RERUN)


@pytest.mark.parametrize(
    ("given", "defaults", "expected"),
    [
        ({"durable": False}, {"run_id": "r"}, {"durable": False}),
        ({"durable": True}, {"run_id": "r"}, {"run_id": "r"}),
        ({"durable": True}, {"durable": False}, {}),
        ({"run_id": "r"}, {"durable": False}, {"run_id": "r"}),
        ({"memory_key": None}, {"memory_key": "ann"}, {"memory_key": "ann"}),
    ],
)
def test_default_that_contradicts_a_given_option_is_dropped(given, defaults, expected):
    assert RunOptions(**given).with_defaults(RunOptions(**defaults)) == RunOptions(**expected)


def test_nested_run_inherits_approval_options_unless_it_was_given_none():
    outer = RunOptions(approval_callback=print, approval_timeout=5)
    assert RunOptions().within(outer) == outer
    assert RunOptions(approval_callback=None, approval_timeout=None).within(outer) == RunOptions().within(outer)


def calls_refund(offered):
    async def call_llm(model, system, messages, tools):
        offered.append([item["function"]["name"] for item in tools])
        if len(messages) == 1 and "refund" in offered[-1]:
            return flytes.LLMMessage(content=None, tool_calls=[{"id": "c", "name": "refund", "arguments": {}}])
        return flytes.LLMMessage(content="Done.")

    return call_llm


@pytest.mark.parametrize(("keywords", "expected"), [({}, "run_code"), ({"code_mode": False}, "refund")])
async def test_code_mode_false_wins_over_the_agents_own(keywords, expected):
    def refund() -> str:
        return "refunded"

    agent = Agent(call_llm=calls_refund(offered := []), tools=[refund], code_mode=True)
    await agent.run.aio("Refund it.", run_id="r", **keywords)
    assert offered[0] == [expected]


@pytest.mark.parametrize(
    ("keywords", "executions"),
    [({}, 1), ({"approval_callback": None}, 1), ({"approval_callback": lambda *_: False}, 0)],
)
async def test_approval_callback_none_wins_over_the_agents_own(keywords, executions):
    ran, asked = [], []

    @tool(requires_approval=True)
    def refund() -> None:
        ran.append(1)

    agent = Agent(call_llm=calls_refund([]), tools=[refund], approval_callback=lambda tool, args: not asked.append(1))
    await agent.run.aio("Refund it.", run_id="r", **keywords)
    assert len(ran) == len(asked) == executions


@pytest.mark.parametrize("start", ["pipeline", "fan_out"])
@pytest.mark.parametrize(
    ("outer", "own", "expected"),
    [
        ({}, {}, "rerun"),
        ({"on_drift": "continue"}, {}, "continue"),
        ({"on_drift": "raise"}, {"on_drift": "continue"}, "continue"),
    ],
)
async def test_step_gets_only_the_options_that_were_given(start, outer, own, expected):
    seen = []

    async def run(request):
        async with open_run(
            sdk="bare", name="a", input=request.input, options=request.options.with_defaults(RERUN)
        ) as run:
            seen.append(run.options.on_drift)
            return run.finish("Done.", None)

    asking = step(Entrypoints(run).run_agent, "Go.", **own)
    if start == "pipeline":
        await asking.run(run_id="r", **outer)
    else:
        await fan_out(asking >> (lambda state: None), [1], run_id="r", **outer)
    assert seen == [expected]


@pytest.mark.parametrize("name", ["run_agent", "run_agent_sync", "run_agent_result", "stream_agent"])
async def test_each_typed_entry_point_makes_an_agent_step(name):
    agent = Agent(call_llm=calls_refund([]), tools=[tool(lambda: None, name="noop")])
    assert await step(getattr(native, name), "Go.", agent=agent).run(run_id="r") == {"output": "Done."}
