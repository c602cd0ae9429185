"""What callbacks and plug-ins decide, and tools that come and go."""

import pytest
from google.adk.models import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools.base_toolset import BaseToolset
from google.genai import types

from flyteplugins.agents.core.testing import _ledger
from flyteplugins.agents.core.testing._suite import decisions
from flyteplugins.agents.core.testing._suite.decisions import DECIDED
from flyteplugins.agents.core.testing._world import calling

BOTH = ["lookup", "reserve"]


def support(world, *, offered=True, plugins=(), **options):
    tools = [_ledger.lookup] * offered + [_ledger.reserve]
    return {"agent": world.driver.agent("support", tools=tools, **options), "plugins": list(plugins)}


def content(on):
    return types.ModelContent(DECIDED) if on else None


def response(on):
    return LlmResponse(content=content(on)) if on else None


def result(on):
    return lambda tool, **_: {"result": DECIDED} if on and tool.name == "lookup" else None


def stop(on):
    def after_tool(tool_context, **_):
        if on:
            tool_context.actions.skip_summarization = True
            return {"result": DECIDED}
        return None

    return after_tool


def edit(on):
    def after_model(callback_context, llm_response):
        if on and llm_response.content.parts[-1].text:
            llm_response.content.parts[-1].text = DECIDED

    return after_model


def plugin(hook, func):
    async def method(self, **keywords):
        return func(**keywords)

    return {"plugins": [type("Plugin", (BasePlugin,), {hook: method})("guard")]}


HOOKS = {
    "before_run": (lambda on: plugin("before_run_callback", lambda **_: content(on)), []),
    "before_agent": (lambda on: {"before_agent_callback": lambda **_: content(on)}, []),
    "after_agent": (lambda on: {"after_agent_callback": lambda **_: content(on)}, BOTH),
    "before_model": (
        lambda on: {"before_model_callback": lambda llm_request, **_: response(on and len(llm_request.contents) > 1)},
        ["lookup"],
    ),
    "after_model": (lambda on: {"after_model_callback": lambda **_: response(on)}, []),
    "after_model, in place": (lambda on: {"after_model_callback": edit(on)}, BOTH),
    "before_tool": (lambda on: {"before_tool_callback": result(on)}, ["reserve"]),
    "before_tool, removed": (lambda on: {"before_tool_callback": result(True) if on else None}, ["reserve"]),
    "before_tool, of a plug-in": (lambda on: plugin("before_tool_callback", result(on)), ["reserve"]),
    "after_tool": (lambda on: {"after_tool_callback": result(on)}, BOTH),
    "after_tool, to stop": (lambda on: {"after_tool_callback": stop(on)}, ["lookup"]),
}
DEFAULT = ("before_agent", "before_model", "before_tool", "after_tool, to stop")


@pytest.mark.parametrize("hook", [pytest.param(h, marks=[] if h in DEFAULT else pytest.mark.exhaustive) for h in HOOKS])
async def test_decision_stands_in_a_replay(world, hook):
    options, ran = HOOKS[hook]
    await decisions.check_decision_stands(world, lambda on: support(world, **options(on)), ran)


async def test_each_callback_runs_once_for_each_event(world):
    seen = []
    hooks = [f"{when}_{what}" for what in ("agent", "model", "tool") for when in ("before", "after")]
    options = {f"{hook}_callback": lambda hook=hook, **_: seen.append(hook) for hook in hooks}
    world.script = calling("lookup")
    await world.run_with({**support(world, **options), "run_id": "r"})
    assert seen == [hooks[0], *hooks[2:], *hooks[2:4], hooks[1]]


@pytest.mark.exhaustive
async def test_callback_may_still_block_an_unfinished_call(world):
    await decisions.check_unfinished_call_can_be_blocked(
        world, lambda on: support(world, before_tool_callback=result(on))
    )


@pytest.mark.parametrize("blocked", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
async def test_finished_call_replays_without_its_tool(world, blocked):
    def build(offered):
        return support(world, offered=offered, before_tool_callback=result(blocked and offered))

    await decisions.check_tool_that_is_gone(world, build, ran=not blocked)


@pytest.mark.exhaustive
async def test_call_to_a_tool_that_was_not_offered_yet_never_runs(world):
    def build(offered):
        return support(world, offered=offered, on_tool_error_callback=lambda error, **_: {"error": "No such tool."})

    await decisions.check_unknown_tool_stays_unknown(world, build)


async def test_failure_to_close_does_not_fail_a_run_that_has_answered(world, caplog):
    class Tools(BaseToolset):
        async def get_tools(self, readonly_context=None):
            return []

        async def close(self):
            raise OSError("The toolset's server is gone.")

    class Plugin(BasePlugin):
        async def close(self):
            raise OSError("The plug-in's server is gone.")

    world.script = calling()
    keywords = {"agent": world.driver.agent("a", tools=[Tools()]), "plugins": [Plugin("p")], "run_id": "r"}
    assert (await world.run_with(keywords)).output.startswith("All done")
    assert caplog.text.count("Could not close") == 2
