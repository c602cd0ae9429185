"""What hooks and validators decide, and tools that come and go."""

import dataclasses

import pytest
from pydantic_ai import ModelResponse, ModelRetry, SkipModelRequest, SkipToolExecution, TextPart, Tool
from pydantic_ai.capabilities import Hooks
from pydantic_ai.exceptions import RetryModelRequest
from pydantic_ai.result import FinalResult
from pydantic_graph import End

from flyteplugins.agents.core.testing import _ledger
from flyteplugins.agents.core.testing._suite import decisions
from flyteplugins.agents.core.testing._suite.decisions import DECIDED
from flyteplugins.agents.core.testing._world import calling

BOTH = ["lookup", "reserve"]


def support(world, lookup=None, validator=None, func=_ledger.lookup, **hooks):
    tools = [Tool(func, **(lookup or {})), _ledger.reserve]
    agent = world.driver.agent("support", tools=tools, capabilities=[Hooks(**hooks)] if hooks else [])
    if validator:
        agent.output_validator(validator)
    return {"agent": agent}


def before_tool(on, signal=SkipToolExecution):
    async def hook(ctx, *, call, tool_def, args):
        if on and call.tool_name == "lookup":
            raise signal(DECIDED)
        return args

    return hook


def after_tool(on):
    async def hook(ctx, *, result, **_):
        return DECIDED if on else result

    return hook


def before_model(on):
    async def hook(ctx, request):
        if on and len(request.messages) > 1:
            raise SkipModelRequest(ModelResponse([TextPart(DECIDED)]))
        return request

    return hook


def after_model(on):
    async def hook(ctx, *, request_context, response):
        return ModelResponse([TextPart(DECIDED)]) if on else response

    return hook


def after_node(on):
    async def hook(ctx, *, node, result):
        return End(FinalResult(DECIDED)) if on and type(node).__name__ == "CallToolsNode" else result

    return hook


def after_run(on):
    async def hook(ctx, *, result):
        return dataclasses.replace(result, output=DECIDED) if on else result

    return hook


def args_validator(on):
    def validate(ctx, order):
        if on:
            raise ModelRetry(DECIDED)

    return validate


def output_validator(on):
    def validate(ctx, output: str) -> str:
        if on and not ctx.retry:
            raise ModelRetry(DECIDED)
        return output

    return validate


HOOKS = {
    "before_tool_execute": (lambda on: {"before_tool_execute": before_tool(on)}, ["reserve"]),
    "before_tool_execute, retry": (lambda on: {"before_tool_execute": before_tool(on, ModelRetry)}, ["reserve"]),
    "before_tool_execute, removed": (lambda on: {"before_tool_execute": before_tool(True)} if on else {}, ["reserve"]),
    "after_tool_execute": (lambda on: {"after_tool_execute": after_tool(on)}, BOTH),
    "before_model_request": (lambda on: {"before_model_request": before_model(on)}, ["lookup"]),
    "after_model_request": (lambda on: {"after_model_request": after_model(on)}, []),
    "after_node_run": (lambda on: {"after_node_run": after_node(on)}, ["lookup"]),
    "after_run": (lambda on: {"after_run": after_run(on)}, BOTH),
    "args_validator": (lambda on: {"lookup": {"args_validator": args_validator(on)}}, ["reserve"]),
    "output_validator": (lambda on: {"validator": output_validator(on)}, BOTH),
}
DEFAULT = ("before_tool_execute", "before_model_request", "after_node_run", "output_validator")


@pytest.mark.parametrize("hook", [pytest.param(h, marks=[] if h in DEFAULT else pytest.mark.exhaustive) for h in HOOKS])
async def test_decision_stands_in_a_replay(world, hook):
    options, ran = HOOKS[hook]
    await decisions.check_decision_stands(world, lambda on: support(world, **options(on)), ran)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rejects", [True, False])
async def test_answer_that_a_hook_rejected_or_accepted_stays_so(world, rejects):
    def keywords(on):
        async def hook(ctx, *, request_context, response):
            seen.append(response)
            if on and len(seen) == 1:
                raise RetryModelRequest
            return response

        seen = []
        return {**support(world, after_model_request=hook), "run_id": "r"}

    world.script = calling("lookup")
    first = await world.run_with(keywords(rejects))
    again = await world.run_with({**keywords(not rejects), "on_drift": "raise"})
    assert (again.output, world.ran, len(world.provider.answered)) == (first.output, ["lookup"], 2 + rejects)


async def test_tool_whose_exception_a_hook_handled_does_not_run_again(world):
    async def lookup(order: str):
        raise KeyError(await _ledger.act_async("lookup"))

    async def recover(ctx, *, error, **_):
        return f"Failed: {error}"

    world.script = calling("lookup")
    keywords = {**support(world, func=lookup, tool_execute_error=recover), "run_id": "r", "on_drift": "raise"}
    await world.crash(2, world.run_with(keywords))
    await world.run_with(keywords)
    assert world.ran == ["lookup"]
    assert "Failed: 'lookup #1 done" in world.last.results[0].text


@pytest.mark.exhaustive
async def test_hook_may_still_block_an_unfinished_call(world):
    await decisions.check_unfinished_call_can_be_blocked(
        world, lambda on: support(world, before_tool_execute=before_tool(on))
    )


def offering(offered):
    async def prepare(ctx, definition):
        return definition if offered else None

    return {"prepare": prepare}


@pytest.mark.parametrize("rejected", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
async def test_finished_call_replays_without_its_tool(world, rejected):
    def build(offered):
        return support(world, {**offering(offered), "args_validator": args_validator(rejected)})

    await decisions.check_tool_that_is_gone(world, build, ran=not rejected)


@pytest.mark.exhaustive
async def test_call_to_a_tool_that_was_not_offered_yet_never_runs(world):
    await decisions.check_unknown_tool_stays_unknown(world, lambda offered: support(world, offering(offered)))
