import asyncio
import itertools
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import flyte
import pytest
from a2ui.core.schema.v0_9 import A2uiClientDataModel, UpdateDataModelMessage
from flyte.ai.agents import LLMMessage

from flyteplugins.agents.core import (
    Agent,
    ConfigError,
    Context,
    DriftError,
    S,
    StateDelta,
    ToolError,
    fan_out,
    read_memory,
    step,
    tool,
)
from flyteplugins.agents.core._journal.sqlite import SqliteJournal
from flyteplugins.agents.core.reference import assemble

env = flyte.TaskEnvironment("pipeline")


@pytest.fixture
def agent():
    async def call_llm(model, system, messages, tools):
        made.asked.append(messages[-1]["content"])
        return LLMMessage(content=f"<{messages[-1]['content']}>")

    made = Agent(call_llm=call_llm)
    made.asked = []
    return made


@dataclass
class Price:
    total: float


async def test_retry_goes_on_at_the_step_that_failed(agent, in_task):
    ran, clock, limit = [], itertools.count(), [0]

    @env.task
    async def price(kind: str, rate: float = 2) -> Price:
        ran.append(kind)
        return Price(len(kind) * rate)

    pipeline = (
        S.capture("ticket")
        >> S.compute(at=lambda _: next(clock))
        >> step(agent, "{ticket} {{at}} {at}{nothing?} {not a key}", writes="kind")
        >> step(price, writes="price") + S.when(lambda _: next(clock) == 1, step(agent, writes="echo"))
        >> S.guard(lambda state: state["price"].total < limit[0], "Too dear.")
        >> S.branch("at", **{"0": step(agent, "{price}", writes="answer")})
    )
    with pytest.raises(Exception, match="The step `guard-1` failed: Too dear"):
        await in_task(lambda: pipeline.run("{price}"))
    limit[0] = 100
    state = await in_task(lambda: pipeline.run("{price}", on_drift="raise"))
    assert agent.asked == ["{price} {at} 0 {not a key}", "{price}", '{"total":56.0}']
    assert (len(ran), state["price"], state["at"], state["echo"]) == (1, Price(56), 0, "<{price}>")


async def test_sides_of_a_sum_overlap_and_one_that_fails_lets_the_other_finish():
    met, ran = asyncio.Barrier(2), []

    async def slow(state: dict) -> dict:
        await met.wait()
        await asyncio.sleep(0.05)
        return {"slow": len(ran.append("slow") or ran)}

    async def flaky() -> dict:
        ran.append("flaky")
        if len(ran) == 1:
            await met.wait()
            raise ConnectionError
        return {"flaky": True}

    pipeline = S.identity() + slow + flaky
    with pytest.raises(ConnectionError, match="In the step `flaky-1`"):
        await pipeline.run(run_id="r")
    assert (await pipeline.run(run_id="r"), ran) == ({"slow": 2, "flaky": True}, ["flaky", "slow", "flaky"])


async def test_contract_is_checked_before_the_first_model_call(agent):
    first = step(agent, "Hi", writes="kind") >> S.counter("n") >> S.default(tone="") >> S.accumulate("kind")
    with pytest.raises(
        ConfigError, match="`require_knid` reads 'knid'; `answer` reads 'kind'; `answer` reads 'user:x'"
    ):
        await (first >> S.require("knid") >> S.drop("kind") >> step(agent, "{kind}{user:x}{n}", writes="answer")).run(
            run_id="r"
        )
    assert agent.asked == []
    with pytest.raises(ConfigError, match="The step `answer` reads 'kind', which is not in the state"):
        await (S.identity() >> (lambda _: None) >> step(agent, "{kind}", writes="answer")).run(run_id="s")
    with pytest.raises(TypeError, match="pipeline step"):
        first.apply({})


async def test_drift_and_a_new_step(agent):
    def pipeline(prompt, *before):
        return (
            S.identity()
            >> sum(before, S.identity())
            >> step(agent, prompt, writes="a")
            >> step(agent, "{a}", writes="b")
        )

    await pipeline("1").run(run_id="r")
    await pipeline("1", step(agent, "new", writes="c")).run(run_id="r", on_drift="raise")
    assert (await pipeline("2").run(run_id="r"))["b"] == "<<1>>"
    with pytest.raises(DriftError, match="at a-1"):
        await pipeline("2").run(run_id="r", on_drift="raise")
    for _ in range(2):
        assert (await pipeline("2").run(run_id="r", on_drift="rerun"))["b"] == "<<2>>"
    assert agent.asked == ["1", "<1>", "new", "2", "<2>"]


async def test_scopes(agent):
    pipeline = (
        S.counter("user:n")
        >> S.counter("app:n")
        >> S.compute(**{"temp:b": lambda s: s["temp:a"] + "!"})
        >> S.require("temp:b")
    )
    seen = []
    for run_id, key in [("1", "ann"), ("1", "ann"), ("2", "ann"), ("3", "bob"), ("4", None)]:
        await agent.run.aio("Hi.", memory_key=key, durable=False)
        state = await pipeline.run({"temp:a": "swordfish"}, run_id=run_id, memory_key=key, name="desk")
        seen.append((state["user:n"], state["app:n"], state["temp:b"]))
    assert seen == [(user, app, "swordfish!") for user, app in [(1, 1), (1, 1), (2, 2), (1, 3), (1, 4)]]
    assert [exchange["state"] for exchange in await read_memory("bob")] == [{}, {"user:n": 1}]
    assert not any(b"swordfish" in file.read_bytes() for file in Path(SqliteJournal().location).parent.iterdir())


async def test_ui_updates_fit_the_published_schema():
    client = A2uiClientDataModel(surfaces={"form": {"name": "Ann", "admin": True}})
    pipeline = S.from_ui("name", surface="form") >> S.set(**{"a/b": Price(3)}) >> S.to_ui("name", "a/b", surface="form")
    events = [event async for event in pipeline.stream(ui=client.model_dump(), run_id="r")]
    sent = [UpdateDataModelMessage.model_validate(e.data["message"]) for e in events if e.type == "ui_update"]
    assert [(u.surface_id, u.path, u.value) for u in (message.update_data_model for message in sent)] == [
        ("form", "/name", "Ann"),
        ("form", "/a~1b", {"total": 3}),
    ]
    assert "admin" not in events[-1].data["result"].output


async def test_gated_step_asks_once():
    asked, gated = [], step(tool(lambda: pytest.fail("It ran."), name="pay", requires_approval=True), writes="paid")
    for _ in range(2):
        with pytest.raises(ToolError, match="denied"):
            await gated.run(run_id="r", approval_callback=lambda *_: bool(asked.append(1)))
    assert asked == [1]


FAN_OUT = """
import asyncio, os, signal, sys
from flyteplugins.agents.core import Context, fan_out

async def square(element_id: Context[int]) -> int:
    if element_id == 500 and sys.argv[1] == "forwards":
        os.kill(os.getpid(), signal.SIGKILL)
    print(element_id, flush=True)
    return element_id**2

elements = list(range(1000))[:: 1 if sys.argv[1] == "forwards" else -1]
results = asyncio.run(fan_out(square, elements, concurrency=8, run_id="squares"))
assert list(results.items()) == [(number, number**2) for number in elements]
"""


def test_killed_fan_out_runs_only_what_was_unfinished():
    def run(direction):
        done = subprocess.run([sys.executable, "-c", FAN_OUT, direction], capture_output=True, text=True)
        return done.returncode, list(map(int, done.stdout.split()))

    async def finished():
        entries = (await SqliteJournal().read("squares")).entries
        return {int(entry.path.partition("-")[2]) for entry in entries if entry.kind == "outcome"}

    assert run("forwards")[0] == -signal.SIGKILL
    recorded = asyncio.run(finished())
    status, ran = run("backwards")
    assert (status, sorted(ran)) == (0, sorted(set(range(1000)) - recorded))
    assert 492 <= len(recorded) <= 507


async def test_fan_out_of_each_kind_of_target(agent, in_task):
    @env.task
    async def where(element_id: Context[str], region: Context[str]) -> list:
        return [element_id, region, flyte.ctx().action.name]

    elements, context = ["a", {"element_id": "b/..", "region": "eu"}], {"region": "us"}
    results = await in_task(lambda: fan_out(where, elements, tool_context=context))
    assert [result[:2] for result in results.values()] == [["a", "us"], ["b/..", "eu"]]
    assert len({result[2] for result in results.values()}) == 2
    made = tool(assemble, params={"tag": "x"})
    assert await fan_out(made, ["e"], inputs={"title": "T", "subtitle": "S"}, run_id="1") == {
        "e": {"message": "T — S [x/e]"}
    }
    assert await fan_out(step(agent, "{element_id}!"), [2, 1], run_id="2") == {2: "<2!>", 1: "<1!>"}
    pipeline = step(where, writes="at") >> S.transform("at", lambda at: at) >> S.pick("at")
    results = await in_task(lambda: fan_out(pipeline, elements, tool_context=context), name="3")
    assert [state["at"][:2] for state in results.values()] == [["a", "us"], ["b/..", "eu"]]


async def test_fan_out_fails_fast_or_collects():
    cancelled, broken = [], {"bad"}

    async def work(element_id: Context[str]) -> str:
        if element_id in broken:
            await asyncio.sleep(0.05)
            raise LookupError(element_id)
        try:
            return await asyncio.sleep(0 if cancelled else 60, element_id)
        except asyncio.CancelledError:
            cancelled.append(element_id)
            raise

    with pytest.raises(LookupError, match="In the element 'bad'"):
        await fan_out(work, ["slow", "bad", "never"], concurrency=2, run_id="r")
    results = await fan_out(work, ["slow", "bad"], on_error="collect", run_id="r")
    assert (cancelled, results["slow"], type(results["bad"])) == (["slow"], "slow", LookupError)
    broken.symmetric_difference_update({"bad", "slow"})
    assert await fan_out(work, ["slow", "bad"], run_id="r") == {"slow": "slow", "bad": "bad"}


@pytest.mark.parametrize(
    ("elements", "message"),
    [(["1", {"element_id": 1}], "Two elements"), ([{"id": 1}], "An element is"), ("ab", "a list")],
)
async def test_bad_elements(elements, message):
    with pytest.raises(ConfigError, match=message):
        await fan_out(len_of, elements)


def len_of(element_id: Context[str]) -> int:
    return len(element_id)


async def test_fan_out_never_gives_another_elements_result():
    paid = []

    async def pay(who: str) -> str:
        if who == "typo":
            raise LookupError(who)
        return paid.append(who) or who

    def batch(*names, **options):
        elements = [{"element_id": number, "who": who} for number, who in enumerate(names)]
        return fan_out(pay, elements, concurrency=1, run_id="r", **options)

    with pytest.raises(LookupError):
        await batch("ann", "typo")
    with pytest.raises(DriftError, match="element-0, but that element had other values"):
        await batch("cat", "dan")
    assert await batch("ann", "bob") == await batch("ann", "bob", on_drift="raise") == {0: "ann", 1: "bob"}
    assert await batch("cat", "bob", on_drift="rerun") == {0: "cat", 1: "bob"}
    assert paid == ["ann", "bob", "cat"]


async def test_failing_fast_records_the_threads_that_it_cannot_stop():
    sent, started, broken = [], threading.Barrier(2), ["bad"]

    def send(element_id: Context[str]) -> None:
        if broken:
            started.wait()
            if element_id in broken:
                raise LookupError
            time.sleep(0.1)
        sent.append(element_id)

    with pytest.raises(LookupError):
        await fan_out(send, ["slow", "bad", "later"], concurrency=2, run_id="r")
    assert sent == ["slow"]
    broken.clear()
    await fan_out(send, ["slow", "bad", "later"], concurrency=1, run_id="r")
    assert sent == ["slow", "bad", "later"]


async def test_async_step_may_return_a_delta_or_a_replacement():
    async def only_a(state):
        return S.pick("a")(state)

    async def add_z(state):
        return StateDelta({"z": 3})

    for _ in range(2):
        assert await (S.identity() >> only_a >> add_z).run({"a": 1, "b": 2}, run_id="r") == {"a": 1, "z": 3}


async def test_temp_key_never_repeats_an_approved_act():
    ran = []

    @tool(requires_approval=True)
    def charge() -> dict:
        return ran.append(1) or {"temp:receipt": 7}

    with pytest.raises(ConfigError, match="writes a temp: key"):
        step(charge, writes="temp:receipt")
    await step(charge).run(run_id="r", approval_callback=lambda *_: True)
    with pytest.raises(ConfigError, match="writes a temp: key"):
        await step(charge).run(run_id="r", approval_callback=lambda *_: True)
    assert ran == [1]


async def test_step_in_an_except_block_raises_its_own_error():
    async def down(*_):
        raise ConnectionError

    async def look() -> dict:
        raise LookupError

    try:
        await Agent(call_llm=down).run.aio("Go.", run_id="primary")
    except ConnectionError:
        with pytest.raises(LookupError):
            await step(look).run(run_id="fallback")
    else:
        pytest.fail("The primary agent did not fail.")
