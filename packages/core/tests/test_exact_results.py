"""Pipelines, fan-outs and tools hand on what was returned: equal and of the same type, live and replayed."""

import dataclasses
import datetime
import threading
from collections.abc import Iterable

import flyte
import pytest
from pydantic import BaseModel, Field, SecretStr
from typing_extensions import TypedDict

from flyteplugins.agents.core import Runs, S, UnstorableResultError, fan_out, read_memory, step, tool

env = flyte.TaskEnvironment("exact_results")


class Order(BaseModel):
    amount: int = Field(0, serialization_alias="totalAmount")
    dry_run: bool = Field(False, exclude=True)


class RushOrder(Order):
    due: datetime.date


class Login(BaseModel):
    user: str
    token: SecretStr


@dataclasses.dataclass
class Rows:
    rows: Iterable[int]


class Totals(TypedDict):
    net: int


ORDER = RushOrder(amount=250, dry_run=True, due=datetime.date(2030, 1, 2))
AWKWARD = {"orders": [ORDER], "span": (1, 2), 1: b"\xff", "1": {3}, "huge": 10**5000}


def returning(value, ran, declared=None):
    async def make():
        ran.append("make")
        return value

    make.__annotations__ = {"return": declared} if declared else {}
    return make


@pytest.mark.parametrize(
    ("value", "declared"),
    [(ORDER, Order), (AWKWARD, None), (b"\xff", bytes), ({"net": 1, "gross": 2}, Totals)],
    ids=["model", "undeclared", "bytes", "extra key"],
)
async def test_step_and_element_give_what_was_returned(value, declared):
    ran = []
    pipeline = step(returning(value, ran, declared), writes="made") >> S.compute(copy=lambda state: state["made"])
    for _ in range(2):
        assert await pipeline.run(run_id="r", on_drift="raise") == {"made": value, "copy": value}
        assert await fan_out(returning(value, ran, declared), ["a"], run_id="f", on_drift="raise") == {"a": value}
        assert await fan_out(pipeline, ["a"], run_id="p") == {"a": {"element_id": "a", "made": value, "copy": value}}
    assert len(ran) == 3


async def test_child_task_gives_what_it_returned(in_task):
    ran = []
    task = env.task(returning(ORDER, ran, Order))
    for _ in range(2):
        assert await in_task(lambda: step(task, writes="order").run()) == {"order": ORDER}
    assert (await in_task(tool(task, retry_safe=False), name="direct"), len(ran)) == (ORDER, 2)


async def test_model_of_changes_writes_every_field():
    for _ in range(2):
        state = await step(returning(ORDER, [])).run(run_id="r")
        assert state == {"totalAmount": 250, "dry_run": True, "due": ORDER.due}


async def test_declared_types_still_convert():
    async def describe(order: dict, plain: Order) -> str:
        return f"{order['totalAmount']} {plain.amount}"

    made = step(returning(ORDER, []), writes="order") >> step(returning({"amount": 3}, [], Order), writes="plain")
    for _ in range(2):
        state = await (made >> step(describe, writes="text")).run(run_id="r", on_drift="raise")
        assert state == {"order": ORDER, "plain": Order(amount=3), "text": "250 3"}


async def test_edit_of_an_earlier_result_is_replayed():
    ran = []

    async def discount(order: Order) -> None:
        ran.append("discount")
        order.amount -= 50

    pipeline = step(returning(ORDER.model_copy(), ran), writes="order") >> discount
    for _ in range(2):
        assert (await pipeline.run(run_id="r", on_drift="raise"))["order"].amount == 200
    assert ran == ["make", "discount"]


class Basket(BaseModel):
    amount: int = 100
    _edits: int = 0


async def reduce(basket: Basket) -> None:
    basket.amount -= 10


async def count(basket: Basket) -> None:
    basket._edits += 1


@pytest.mark.parametrize(("edit", "expected"), [(reduce, (90, 0)), (count, (100, 1))], ids=["field", "private"])
async def test_edit_of_an_object_that_the_caller_gave_is_replayed(edit, expected):
    for _ in range(2):
        basket = Basket()
        state = await step(edit).run(state={"basket": basket, "same": basket}, run_id="r", on_drift="raise")
        assert [(state[key].amount, state[key]._edits) for key in ("basket", "same")] == [expected] * 2
    assert basket == Basket()  # The step did not run again.


async def test_edit_of_a_part_of_another_key_is_the_same_live_and_replayed():
    first = S.compute(basket=lambda state: state["baskets"][0])
    pipeline = step(returning([Basket()], []), writes="baskets") >> first >> reduce
    for _ in range(2):
        state = await pipeline.run(run_id="r", on_drift="raise")
        assert (state["basket"].amount, state["baskets"][0].amount) == (90, 100)


async def test_secret_is_not_stored_and_a_retry_that_needs_it_says_so(caplog):
    ran, tokens = [], []

    async def fetch(login: Login) -> None:
        tokens.append(login.token.get_secret_value())
        if len(tokens) == 1:
            raise ConnectionError

    pipeline = step(returning(Login(user="ada", token="s3cret"), ran, Login), writes="login") >> fetch
    with pytest.raises(ConnectionError):
        await pipeline.run(run_id="r")
    assert "`login.token` in the result of `make` is a secret" in caplog.text
    with pytest.raises(UnstorableResultError, match=r'`login\.token` in the result of `make`.*on_drift="rerun"'):
        await pipeline.run(run_id="r")
    assert (tokens, len(ran)) == (["s3cret"], 1)

    await pipeline.run(run_id="r", on_drift="rerun")
    assert (tokens, len(ran), b"s3cret" in await Runs().export("r")) == (["s3cret"] * 2, 2, False)
    assert (await pipeline.run(run_id="r", on_drift="raise"))["login"].user == "ada"


async def test_step_that_is_not_retry_safe_never_runs_again_for_its_secret():
    ran = []
    pipeline = step(tool(returning(SecretStr("s3cret"), ran), retry_safe=False), writes="key")
    await pipeline.run(run_id="r")
    with pytest.raises(UnstorableResultError, match=r"`key` in the result of `make`.*fork"):
        (await pipeline.run(run_id="r", on_drift="rerun"))["key"].get_secret_value()
    assert ran == ["make"]


async def test_iterator_is_named_and_left_for_the_next_step(caplog):
    async def first(page: Rows) -> int:
        return next(iter(page.rows))

    rows = iter([1, 2, 3])
    pipeline = step(returning(Rows(rows), []), writes="page") >> step(first, writes="first")
    assert ((await pipeline.run(run_id="r"))["first"], list(rows)) == (1, [2, 3])
    assert "`page.rows` in the result of `make` is an iterator" in caplog.text
    replayed = await pipeline.run(run_id="r", on_drift="raise")
    with pytest.raises(UnstorableResultError, match=r"`page\.rows`"):
        list(replayed["page"].rows)


@pytest.mark.parametrize("kind", ["lock", "cycle"])
async def test_step_whose_result_cannot_be_stored_runs_once(kind):
    ran, value = [], []
    value.append(threading.Lock() if kind == "lock" else value)
    for _ in range(2):
        with pytest.raises(UnstorableResultError, match="`make`"):
            await step(returning(value, ran), writes="made").run(run_id="r")
    assert ran == ["make"]


async def test_persistent_keys_keep_their_types():
    saving = step(returning(ORDER, []), writes="user:order") >> step(returning((1, 2), []), writes="app:span")
    await saving.run(run_id="first", name="shop", memory_key="ada")
    later = await S.set(seen=True).run(run_id="second", name="shop", memory_key="ada")
    assert later == {"user:order": ORDER, "app:span": (1, 2), "seen": True}
    (exchange,) = await read_memory("ada")
    assert exchange["state"] == {"user:order": {"totalAmount": 250, "due": "2030-01-02"}}


async def test_fork_and_export_keep_the_types(tmp_path, monkeypatch):
    ran = []
    pipeline = step(returning(AWKWARD, ran), writes="made") >> S.compute(copy=lambda state: state["made"])
    await pipeline.run(run_id="r")
    exported = await Runs().export("r")
    monkeypatch.setenv("FLYTE_AGENTS_HOME", str(tmp_path / "elsewhere"))
    await Runs().import_(exported)
    forked = (await Runs().fork("r", at="compute_copy-1")).id
    for run_id in ("r", forked):
        assert await pipeline.run(run_id=run_id, on_drift="raise") == {"made": AWKWARD, "copy": AWKWARD}
    assert ran == ["make"]


def cursor():
    yield 1
    raise ConnectionError("cursor closed")


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (cursor, "cursor closed"),
        (lambda: 10**5000, "1" + "0" * 5000),
        (lambda: {1: "a", "1": "b"}, '{"1 (int)":"a","1":"b"}'),
    ],
    ids=["raises when read", "huge", "keys written alike"],
)
async def test_tool_that_returned_has_an_outcome(desk, make, told):
    ran = []

    def report(text: str):
        ran.append(text)
        return make()

    for _ in range(2):
        assert told in (await desk(report).run.aio("Go.", run_id="r")).summary
    assert ran == ["Go."]
