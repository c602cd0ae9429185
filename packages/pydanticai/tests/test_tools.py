"""The SDK's tool options, results and signals, and what is refused."""

import asyncio
import datetime
import json
import time
from unittest import mock

import flyte
import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryImage,
    ModelRetry,
    RunContext,
    Tool,
    ToolReturn,
    UnexpectedModelBehavior,
)
from pydantic_ai.capabilities import AbstractCapability

from flyteplugins.agents.core import ConfigError, step
from flyteplugins.agents.core.testing import Call, Reply, _ledger
from flyteplugins.agents.core.testing._suite.media import png
from flyteplugins.agents.core.testing._suite.timeouts import cancel_and_retry
from flyteplugins.agents.pydanticai import run_agent, tool

MODEL = "openai:gpt-5"
LOOKUP = Call("lookup", {"order": "7"})
env = flyte.TaskEnvironment("pydanticai_tools")
kinds = pytest.mark.parametrize("make", [Tool, tool, env.task], ids=["native", "function", "task"])


async def live_and_replayed(world, **keywords):
    """Crash after one call. Gives the resumed result, having checked that the next request was the same."""
    world.crash_at(2)
    result = await world.in_task(lambda: world.attempt(world.run(on_drift="raise", **keywords)), retries=1)
    live, replayed = world.provider.exchanges[1:3]
    assert live.body == replayed.body
    return result


@kinds
async def test_tool_return_keeps_its_content_and_metadata(world, make):
    async def photograph() -> ToolReturn:
        await _ledger.act_async("photograph")
        image = BinaryImage(png(3), media_type="image/png")
        return ToolReturn({"taken": True}, content=["The parcel:", image], metadata={"camera": 2})

    world.script = lambda c: Reply(text="Seen.") if c.results else Reply(calls=[Call("photograph")])
    result = await live_and_replayed(world, tools=[make(photograph)])
    assert (world.ran, json.loads(world.last.results[0].text)) == (["photograph"], {"taken": True})
    assert (world.last.media, result.native.all_messages()[2].parts[0].metadata) == (["image/png"], {"camera": 2})


@kinds
async def test_image_reaches_the_model_as_an_image(world, turns, make):
    async def photograph() -> list[BinaryImage]:
        await _ledger.act_async("photograph")
        return [BinaryImage(png(3), media_type="image/png")]

    turns("photograph")
    result = await live_and_replayed(world, tools=[make(photograph)])
    assert (world.ran, world.last.results[0].media) == (["photograph"], ["image/png"])
    assert result.native.all_messages()[2].parts[0].content[0].data == png(3)


@pytest.mark.parametrize("make", [Tool, tool])
async def test_data_shaped_like_a_file_stays_data(world, turns, make):
    data = {"kind": "image-url", "url": "http://127.0.0.1/a.png", "media_type": "image/png"}

    async def fetch() -> dict:
        await _ledger.act_async("fetch")
        return data

    turns("fetch")
    await live_and_replayed(world, tools=[make(fetch)])
    assert json.loads(world.last.results[0].text) == data


async def test_retries_that_an_outage_used_up_do_not_trap_the_run(world):
    outage = True

    async def stock() -> str:
        await _ledger.act_async("stock")
        if outage:
            raise ModelRetry("The warehouse answers 503.")
        return "7 left"

    def script(conversation):
        if conversation.results and conversation.results[-1].text == "7 left":
            return Reply(text="In stock.")
        return Reply(calls=[Call("stock", {}) if conversation.results else Call("lookup", {"order": "7"})])

    world.script, tools = script, [_ledger.lookup, Tool(stock, max_retries=1)]
    with pytest.raises(UnexpectedModelBehavior, match="exceeded max retries"):
        await world.run(tools=tools, run_id="r")
    outage = False
    assert (await world.run(tools=tools, run_id="r")).output == "In stock."
    assert world.ran == ["lookup", "stock", "stock", "stock"]


@kinds
async def test_model_retry_is_replayed_and_counts_against_max_retries(world, turns, make):
    async def pay() -> str:
        await _ledger.act_async("pay")
        raise ModelRetry("Ask for the IBAN.")

    def paying(max_retries):
        return [
            make(pay, max_retries=max_retries) if make in (Tool, tool) else tool(make(pay), max_retries=max_retries)
        ]

    turns("pay", "pay", "pay")
    with pytest.raises(UnexpectedModelBehavior, match="exceeded max retries count of 2"):
        await live_and_replayed(world, tools=paying(2))
    # Only the turn that used up the retries is asked for again. The two before it are replayed, and still count.
    with pytest.raises(UnexpectedModelBehavior, match="exceeded max retries count of 2"):
        await world.in_task(lambda: world.run(tools=paying(2)))
    assert (world.ran, len(world.provider.answered)) == (["pay"] * 4, 4)
    await world.in_task(lambda: world.run(tools=paying(3)))
    assert (world.ran, len(world.provider.answered)) == (["pay"] * 5, 6)
    assert all("Ask for the IBAN." in result.text for result in world.last.results)


async def test_native_tools_exception_fails_the_run_and_is_not_recorded(world, turns):
    async def pay() -> str:
        if "#1" in await _ledger.act_async("pay"):
            raise KeyError("account")
        return "Paid."

    turns("pay")
    with pytest.raises(KeyError):
        await world.run(tools=[Tool(pay)], run_id="r")
    await world.run(tools=[Tool(pay)], run_id="r")
    assert (world.last.results[0].text, len(world.provider.answered)) == ("Paid.", 2)


async def test_enqueued_message_is_sent_again_after_a_crash(world):
    async def remind(ctx: RunContext) -> str:
        ctx.enqueue("Mind the deadline.")
        return await _ledger.act_async("remind")

    world.script = lambda c: Reply(text="Noted.") if c.results else Reply(calls=[Call("remind")])
    await live_and_replayed(world, tools=[remind])
    assert (world.ran, world.last.prompts[1:]) == (["remind"], ["Mind the deadline."])


async def test_timeout_is_an_outcome(world, turns):
    async def stall() -> str:
        await _ledger.act_async("stall")
        return await asyncio.Future()

    turns("stall")
    for _ in range(2):
        await world.run(tools=[tool(stall, timeout=1)], run_id="r")
    assert world.ran == ["stall"]
    assert "Timed out" in world.last.results[0].text


async def test_prepare_and_args_validator_are_honoured(world, turns):
    seen = []

    async def book(day: datetime.date) -> str:
        return await _ledger.act_async("book")

    def validator(ctx, day):
        seen.append(day)
        raise ModelRetry("Closed that day.")

    turns(Call("book", {"day": "2026-01-02"}))
    await world.run(tools=[tool(book, args_validator=validator), tool(_ledger.lookup, prepare=lambda *_: None)])
    assert (seen, world.ran, set(world.last.tools)) == ([datetime.date(2026, 1, 2)], [], {"book"})
    assert "Closed that day." in world.last.results[0].text


async def test_tool_that_opts_out_runs_in_every_attempt(world, turns):
    turns(LOOKUP)
    for _ in range(2):
        await world.run(tools=[tool(_ledger.lookup, durable=False)], run_id="r")
    assert (world.ran, len(world.provider.answered)) == (["lookup"] * 2, 2)


async def test_tool_works_in_an_agent_that_is_not_durable(world, turns):
    turns(Call("refund", {"order": "7"}))
    await Agent(MODEL, tools=[tool(_ledger.refund)]).run("Go.")
    assert (world.ran, world.journal.exists()) == (["refund"], False)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"timout": 1}, TypeError, "timout"),
        ({"takes_ctx": True}, ConfigError, "takes_ctx"),
        ({"require_parameter_descriptions": True}, ConfigError, "`order` of `pay`"),
    ],
)
def test_bad_option_is_refused_by_name(options, error, message):
    def pay(order: str) -> None: ...

    with pytest.raises(error, match=message):
        tool(pay, **options)


async def test_conversation_kept_by_the_provider_is_refused(world):
    with pytest.raises(ConfigError, match=r"openai_conversation_id.*durable=False"):
        await world.run(model_settings={"openai_conversation_id": "conv_1"})
    assert world.provider.exchanges == []


@pytest.mark.parametrize("make", [Tool, tool])
async def test_approval_asked_from_a_tools_body_goes_to_the_gate(world, turns, make):
    async def pay(ctx: RunContext) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return await _ledger.act_async("pay")

    turns("pay")
    for answer in (False, True):
        await world.run(tools=[make(pay)], run_id=str(answer), approval_callback=lambda *_, answer=answer: answer)
        assert world.ran == ["pay"] * answer


async def test_system_prompt_outlasts_the_memory_window(world):
    world.script = lambda _: Reply(text="Hello.")
    for prompt in "abc":
        agent = Agent(MODEL, system_prompt="Be brief.")
        await world.run_with({"agent": agent, "memory_key": "ann", "memory_window": 1, "run_id": prompt}, prompt)
    assert (world.last.prompts, world.last.instructions) == (["b", "c"], "Be brief.")


async def test_snippets_calls_pass_the_agents_hooks(world, turns):
    class Guard(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            if call.tool_name == "refund":
                raise ModelRetry("Blocked.")
            return args

    turns(Call("run_code", {"code": "await lookup('7')\nawait refund('7')"}))
    await world.run(capabilities=[Guard()], code_mode=True, run_id="r")
    assert (world.ran, "Blocked." in world.last.results[0].text) == (["lookup"], True)


async def test_output_function_of_a_pipeline_step_runs_once(world):
    def book(seat: int) -> dict:
        return booked.append(seat) or {"seat": seat}

    booked, world.script = [], lambda _: Reply(calls=[Call("final_result", {"seat": 4})])
    for _ in range(2):
        assert await step(run_agent, "Book.", model=MODEL, output_type=book).run(run_id="r") == {"output": {"seat": 4}}
    assert booked == [4]


async def test_flagged_call_that_was_approved_in_time_runs_after_the_deadline(world):
    def refund() -> None:
        ran.append(1)

    def attempt():
        return world.run(tools=[Tool(refund, requires_approval=True)], approval_timeout=600, run_id="r")

    ran, world.script = [], lambda it: Reply(text="Done.") if it.results else Reply(calls=[Call("refund")])
    [request] = await world.waiting(first := asyncio.ensure_future(attempt()))
    first.cancel()
    await asyncio.wait([first])
    await world.command("approve", request["id"])
    with mock.patch("time.time", return_value=time.time() + 601):
        await attempt()
    assert ran == [1]


async def test_sdks_sync_tool_outlasts_a_cancelled_run(world, caplog):
    assert await cancel_and_retry(world, caplog, Tool) == [False]


async def test_tool_that_is_not_retry_safe_warns_outside_any_run(caplog):
    def pay() -> None: ...

    await Agent("test", tools=[tool(pay, retry_safe=False)]).run("Pay.")
    assert "`pay` has retry_safe=False" in caplog.text
