import asyncio
from typing import Any, Literal

import agents
import pydantic
import pytest

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.testing import Call, Failure, Reply, _ledger
from flyteplugins.agents.core.testing._suite.timeouts import cancel_and_retry
from flyteplugins.agents.openai import tool


def once(name, **args):
    return lambda conversation: Reply(text="Done.") if conversation.results else Reply(calls=[Call(name, args)])


@pytest.fixture(params=[tool, agents.function_tool], ids=["ours", "sdk"])
def make(request):
    return request.param


async def test_timeout_is_an_outcome_that_replays(world, make):
    started = []

    async def hang() -> str:
        started.append(True)
        await asyncio.Event().wait()

    world.script = once("hang")
    for _ in range(2):
        await world.run(tools=[make(hang, timeout=0.05)], run_id="r")
    assert "timed out" in world.last.results[0].text
    assert (len(started), len(world.provider.answered)) == (1, 2)


async def test_failure_error_function_words_the_error(world, make):
    def pay() -> str:
        raise KeyError("iban")

    world.script = once("pay")
    await world.run(tools=[make(pay, failure_error_function=lambda _, error: f"Sorry: {error!r}")], run_id="r")
    assert world.last.results[0].text == "Sorry: KeyError('iban')"


async def test_without_an_error_function_the_run_fails(world, make):
    def pay() -> str:
        raise KeyError("iban")

    world.script = once("pay")
    with pytest.raises(agents.UserError, match="iban"):
        await world.run(tools=[make(pay, failure_error_function=None)], run_id="r")
    assert len(world.provider.exchanges) == 1


async def test_disabled_tool_is_not_offered(world, make):
    def shown() -> None: ...

    def hidden() -> None: ...

    world.script = lambda _: Reply(text="Hello.")
    await world.run(tools=[make(shown), make(hidden, is_enabled=lambda context, agent: False)], run_id="r")
    assert list(world.last.tools) == ["shown"]


async def test_input_guardrail_keeps_the_tool_from_running(world, make):
    ran = []

    @agents.tool_input_guardrail
    def forbid(data):
        return agents.ToolGuardrailFunctionOutput.reject_content("Not today.")

    def pay() -> None:
        ran.append(True)

    world.script = once("pay")
    await world.run(tools=[make(pay, tool_input_guardrails=[forbid])], run_id="r")
    assert (ran, world.last.results[0].text) == ([], "Not today.")


async def test_run_context_reaches_the_tool_and_not_the_model(world):
    def whoami(context: agents.RunContextWrapper[dict]) -> str:
        return context.context["user"]

    world.script = once("whoami")
    await world.run(tools=[whoami], context={"user": "u7"}, run_id="r")
    assert (world.last.tools["whoami"]["properties"], world.last.results[0].text) == ({}, "u7")


async def test_tool_works_under_the_sdks_own_runner(world):
    def double(number: int) -> int:
        return number * 2

    world.script = once("double", number=21)
    await agents.Runner.run(agents.Agent("a", model=world.driver.model("gpt-5"), tools=[tool(double)]), "Go.")
    assert world.last.results[0].text == "42"


class Line(pydantic.BaseModel):
    sku: str
    note: str = ""


def test_schema_is_strict_where_it_can_be():
    def closed(lines: list[Line], speed: Literal["slow", "fast"] = "slow") -> None: ...

    def opened(labels: dict[str, Any]) -> None: ...

    assert tool(closed).strict_json_schema
    assert tool(closed).params_json_schema["required"] == ["lines", "speed"]
    assert not tool(opened).strict_json_schema
    with pytest.raises(ConfigError, match="no strict schema"):
        tool(opened, strict_mode=True)


def test_unknown_option_is_an_error():
    def pay() -> None: ...

    with pytest.raises(TypeError, match="timeuot"):
        tool(pay, timeuot=3)


async def test_tool_with_a_guardrail_stays_outside_snippets(world):
    guard = agents.tool_input_guardrail(lambda _: agents.ToolGuardrailFunctionOutput.reject_content("Blocked."))
    world.script = lambda c: (
        Reply(text="No.") if c.results else Reply(calls=[Call("run_code", {"code": 'await refund("7")'})])
    )
    await world.run(
        tools=[_ledger.lookup, tool(_ledger.refund, tool_input_guardrails=[guard])], code_mode=True, run_id="r"
    )
    assert (world.ran, sorted(world.last.tools)) == ([], ["refund", "run_code"])


async def test_sdks_sync_tool_outlasts_a_cancelled_run(world, caplog):
    assert await cancel_and_retry(world, caplog, agents.function_tool) == [False]


async def test_retry_gets_past_cut_off_arguments_that_the_provider_refuses(world):
    arguments = iter(['{"order": "7', {"order": "7"}])

    def script(conversation):
        if not conversation.results:
            return Reply(calls=[Call("lookup", next(arguments))])
        return Reply(text="Done.") if world.ran else Failure(400)

    world.script = script
    with pytest.raises(Exception, match="scripted failure"):
        await world.run(run_id="r")
    assert ((await world.run(run_id="r")).output, world.ran) == ("Done.", ["lookup"])


async def test_providers_refusal_of_the_account_repeats_no_failed_tool(world):
    async def charge() -> str:
        await _ledger.act_async("charge")
        raise TimeoutError

    world.script = lambda conversation: Failure(400) if conversation.results else Reply(calls=[Call("charge")])
    for _ in range(3):
        with pytest.raises(Exception, match="scripted failure"):
            await world.run(tools=[charge], run_id="r")
    assert (world.ran, len(world.provider.answered)) == (["charge"], 1)
