"""History, limits, models, sub-agents and output functions."""

import json
from dataclasses import dataclass

import pydantic
import pytest
from pydantic_ai import (
    Agent,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextOutput,
    TextPart,
    ToolCallPart,
    ToolOutput,
    UsageLimitExceeded,
    UsageLimits,
    UserPromptPart,
)
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.models.fallback import FallbackModel

from flyteplugins.agents.core import ConfigError, DriftError, UnstorableResultError
from flyteplugins.agents.core.testing import Call, Failure, Reply, _ledger
from flyteplugins.agents.pydanticai import FlyteDurability, run_agent, run_agent_result, stream_agent

MODEL = "openai:gpt-5"
ALL_FOUR = ["lookup", "reserve", "refund", "notify"]


def history(name):
    """The same conversation each time, with new timestamps."""
    return [ModelRequest([UserPromptPart(f"I am {name}.")]), ModelResponse([TextPart("Hello.")])]


async def test_message_history_is_part_of_the_input(world):
    await world.crash(4, world.run(run_id="r", message_history=history("A")))
    result = await world.run(run_id="r", message_history=history("A"), on_drift="raise")
    assert (world.ran, len(world.provider.answered), world.last.prompts[0]) == (ALL_FOUR, 5, "I am A.")
    assert len(result.native.new_messages()) == len(result.native.all_messages()) - 2 == 10
    with pytest.raises(DriftError, match="another input"):
        await world.run(run_id="r", message_history=history("B"))


async def test_conversation_goes_on_after_both_of_its_runs_are_replayed(world, turns):
    turns()

    async def chat():
        first = await world.run("One.")
        return (await world.run("Two.", conversation=first.native.conversation, on_drift="raise")).output

    assert await world.in_task(chat) == await world.in_task(chat)
    assert (len(world.provider.answered), world.last.prompts) == (2, ["One.", "Two."])


async def test_call_left_open_in_the_history_runs_once(world):
    world.script = lambda _: Reply(text="Done.")
    messages = [ModelRequest([UserPromptPart("Go.")]), ModelResponse([ToolCallPart("lookup", {"order": "7"}, "c1")])]
    for _ in range(2):
        await world.run(None, run_id="r", message_history=messages)
    assert (world.ran, len(world.provider.answered)) == (["lookup"], 1)


async def test_deps_reach_tools_and_are_not_stored(world, turns):
    async def whose(ctx: RunContext[dict]) -> str:
        return ctx.deps["tenant"]

    turns("whose")
    await world.run(tools=[whose], deps={"tenant": "acme", "key": "hush-1"}, run_id="r")
    assert world.last.results[0].text == "acme"
    assert b"hush-1" not in world.stored()


@pytest.mark.parametrize("kind", ["model", "capability"])
async def test_fallbacks_answer_is_replayed_without_asking_either_model(world, kind):
    script = world.script
    world.script = lambda c: Failure(400, "bad key sk-secret") if c.model == "gpt-4.1" else script(c)

    def attempt():
        if kind == "model":
            agent = Agent(FallbackModel("openai:gpt-4.1", MODEL))
        else:
            agent = Agent("openai:gpt-4.1", capabilities=[ModelFallback(MODEL)])
        return world.run_with({"agent": agent, "tools": _ledger.TOOLS, "run_id": "r", "on_drift": "raise"})

    await world.crash(4, attempt())
    first, asked = await attempt(), len(world.provider.exchanges)
    assert (await attempt()).output == first.output
    assert (world.ran, len(world.provider.answered), len(world.provider.exchanges)) == (ALL_FOUR, 5, asked)
    assert b"sk-secret" not in world.stored()


def team(world, *, recorded, width=1):
    """A first agent that asks a helper, `width` times at once, and then looks up the order. The helper refunds."""
    helper = Agent(MODEL, instructions="Helper.", tools=[_ledger.reserve], capabilities=[FlyteDurability()] * recorded)

    async def ask(ctx: RunContext, about: str) -> str:
        return (await helper.run(about, usage=ctx.usage)).output

    def script(conversation):
        order = {"order": conversation.nonce}
        asking = [Call("ask", {"about": str(n)}) for n in range(width)]
        steps = (
            [[Call("reserve", order)]] if "Helper." in conversation.instructions else [asking, [Call("lookup", order)]]
        )
        return Reply(calls=steps[conversation.turn - 1]) if conversation.turn <= len(steps) else Reply(text="Done.")

    world.script = script
    return {"tools": [ask, _ledger.lookup], "run_id": "r"}


@pytest.mark.parametrize("recorded", [True, False], ids=["with the capability", "plain"])
@pytest.mark.parametrize("width", [1, 2])
async def test_totals_with_sub_agents_survive_a_crash(world, recorded, width, caplog):
    keywords, requests = team(world, recorded=recorded, width=width), 3 + 2 * width
    await world.crash(1 + 3 * width + 1, world.run(**keywords))
    result = await world.run(**keywords)
    native = result.native.usage
    assert len(world.provider.answered) == native.requests == result.usage.requests == requests
    assert native.total_tokens == result.usage.total_tokens == 110 * requests
    assert (native.tool_calls, result.usage.paid.requests) == (1 + 2 * width, 1)
    assert native.cost == requests * result.native.response.usage.cost
    assert caplog.text.count("'ask' ran an agent whose own steps are not recorded") == (not recorded)


@pytest.mark.parametrize("recorded", [True, False], ids=["with the capability", "plain"])
async def test_limit_counts_what_a_sub_agent_spent_before_the_crash(world, recorded):
    keywords = team(world, recorded=recorded) | {"usage_limits": UsageLimits(request_limit=4)}
    await world.crash(4, world.run(**keywords))
    with pytest.raises(UsageLimitExceeded, match="request_limit of 4"):
        await world.run(**keywords)
    assert len(world.provider.answered) == 4


@pytest.mark.parametrize(("recorded", "runs"), [(True, 1), (False, 2)], ids=["with the capability", "plain"])
async def test_sub_agents_provider_error_fails_the_attempt(world, recorded, runs):
    keywords, script, outages = team(world, recorded=recorded), world.script, [Failure(400)]
    world.script = lambda c: outages.pop() if outages and c.results else script(c)
    with pytest.raises(Exception, match="scripted failure"):
        await world.run(**keywords)
    await world.run(**keywords)
    assert (world.ran, world.last.results[0].text) == (["reserve"] * runs + ["lookup"], "Done.")


class Ticket(pydantic.BaseModel):
    number: str


@dataclass
class Opaque:
    held: object


async def as_list(order: str) -> list[Ticket]:
    return [Ticket(number=await _ledger.act_async("file"))]


async def unannotated(order: str):
    return Ticket(number=await _ledger.act_async("file"))


async def from_text(text: str) -> Ticket:
    return Ticket(number=await _ledger.act_async("file"))


@pytest.mark.parametrize(
    ("output_type", "reply"),
    [
        (ToolOutput(as_list, name="file"), Reply(calls=[Call("file", {"order": "7"})])),
        (ToolOutput(unannotated, name="file"), Reply(calls=[Call("file", {"order": "7"})])),
        (TextOutput(from_text), Reply(text="File it.")),
    ],
    ids=["annotated", "unannotated", "text"],
)
async def test_output_function_runs_once_and_keeps_its_type(world, output_type, reply):
    world.script = lambda _: reply
    live, replayed = [await run_agent("Go.", model=MODEL, output_type=output_type, run_id="r") for _ in range(2)]
    assert live == replayed
    assert isinstance(live[0] if isinstance(live, list) else live, Ticket)
    assert (world.ran, len(world.provider.answered)) == (["file"], 1)


async def test_output_functions_retry_is_replayed(world):
    async def file(text: str) -> str:
        if "#1" in (receipt := await _ledger.act_async("file")):
            raise ModelRetry("Say it again.")
        return receipt

    world.script = lambda _: Reply(text="File it.")
    keywords = {"tools": [], "output_type": TextOutput(file), "run_id": "r", "on_drift": "raise"}
    await world.crash(2, world.run(**keywords))
    assert "#2" in (await world.run(**keywords)).output
    assert "Say it again." in json.dumps(world.provider.answered[1].body)
    assert (world.ran, len(world.provider.answered)) == (["file"] * 2, 2)


async def test_output_keeps_a_model_in_a_field_of_any_type(world):
    def file(text: str) -> Opaque:
        return Opaque(Ticket(number="1"))

    world.script = lambda _: Reply(text="File it.")
    for _ in range(2):
        assert await run_agent("Go.", model=MODEL, output_type=TextOutput(file), run_id="r") == file("")


async def test_output_that_cannot_be_stored_is_refused(world):
    unstorable = Opaque(object())

    def file(text: str) -> Opaque:
        return unstorable

    world.script = lambda _: Reply(text="File it.")
    with pytest.raises(UnstorableResultError, match="`file` returned a `object` inside a `Opaque`"):
        await run_agent("Go.", model=MODEL, output_type=TextOutput(file), run_id="r")
    assert await run_agent("Go.", model=MODEL, output_type=TextOutput(file), durable=False) is unstorable


async def test_replayed_arguments_are_spelt_as_the_provider_spelt_them(world, turns):
    spellings = ['{ "order" :"\\u00e9" }', '{"order":"é"}']
    turns(*(Call("lookup", text) for text in spellings))
    await world.crash(4, world.run(run_id="r"))
    messages = (await world.run(run_id="r")).native.all_messages()
    assert [part.args for message in messages for part in message.parts if part.part_kind == "tool-call"] == spellings


async def test_unrecorded_run_still_streams_and_counts(world, turns):
    turns(Call("lookup", {"order": "7"}))
    events = [event async for event in stream_agent("Go.", durable=False, **world.built())]
    result = events[-1].data["result"]
    assert "".join(e.data["text"] for e in events if e.type == "text_delta" and e.path == "turn-2") == result.output
    assert ([e.data["tool"] for e in events if e.type == "tool_end"], result.usage.total_tokens) == (["lookup"], 220)


@pytest.mark.parametrize(
    ("prompt", "keywords", "message"),
    [
        ("Go.", {}, "no default model"),
        ("Go.", {"agent": "support"}, "not a str"),
        ({"text": "Go."}, {"model": MODEL}, "not a dict"),
        (history("A"), {"model": MODEL}, "message_history="),
    ],
)
async def test_bad_input_is_refused(world, prompt, keywords, message):
    with pytest.raises(ConfigError, match=message):
        await run_agent_result(prompt, **keywords)
    assert world.provider.exchanges == []
