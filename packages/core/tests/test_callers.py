"""A caller never gets another caller's records, and never loses its own."""

import asyncio
import datetime
import itertools
import re
import uuid
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy
import pytest
from pydantic import SecretStr

from flyteplugins.agents.core import Context, DriftError, Param, S, durable_step, fan_out, step, tool
from flyteplugins.agents.core.adapter import Answer, Prompt, RunOptions, Tool, open_run


@dataclass
class Customer:
    name: str
    api_key: str = field(default_factory=lambda: uuid.uuid4().hex)
    pin: SecretStr = field(default_factory=lambda: SecretStr(uuid.uuid4().hex))
    seen: datetime.datetime = field(default_factory=datetime.datetime.now)
    client: object = field(default_factory=object)


@pytest.fixture
def balance():
    """Asks one question with the given `deps=`. `balance.paid` lists for whom the model really answered."""

    async def run(deps, **options):
        async def ask():
            if (name := getattr(deps, "name", "")) == "down":
                raise ConnectionError("The provider is down.")
            run.paid.append(name)
            return Answer(payload=name)

        keywords = {"input": "Balance?", "options": RunOptions(**options), "context": {"deps": deps}}
        async with open_run(sdk="bare", name="bank", **keywords) as opened:
            return opened.finish((await opened.branch().turn(Prompt(model="m"), ask)).payload, None).output

    run.paid = []
    return run


def each(balance, *names, **options):
    async def body():
        return [await balance(Customer(name), **options) for name in names]

    return body


async def test_each_caller_gets_the_run_with_its_own_deps(balance, in_task):
    await in_task(each(balance, "a", "b"))
    assert await in_task(each(balance, "b", "a", "c")) == ["b", "a", "c"]
    assert balance.paid == ["a", "b", "c"]


async def test_caller_without_a_match_stops(balance, in_task):
    await in_task(each(balance, "a"))
    with pytest.raises(Exception, match=r"another deps\.name\..*run_id="):
        await in_task(each(balance, "b"))
    assert await in_task(each(balance, "b", on_drift="continue")) == ["a"]
    assert await in_task(each(balance, "b", on_drift="rerun")) == ["b"]
    assert (await in_task(each(balance, "a")), balance.paid) == (["a"], ["a", "b"])


async def test_one_failed_caller_does_not_stop_the_rest(balance, in_task):
    async def loop():
        return [
            (await asyncio.gather(balance(Customer(name)), return_exceptions=True))[0] for name in ("a", "down", "c")
        ]

    assert [str(answer) for answer in await in_task(loop)] == ["a", "The provider is down.", "c"]


@dataclass
class Company:
    number: int


class Slotted:
    __slots__ = ("id",)

    def __init__(self, id):
        self.id = id


def with_orders(name):
    customer = SimpleNamespace(orders=[])
    customer.orders += [SimpleNamespace(customer=customer, others=customer.orders) for _ in range(1000)]
    return SimpleNamespace(large=customer, who=SimpleNamespace(name=name))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Customer("a"), Company(1)),
        (Slotted(1), Slotted(2)),
        ({"id": 1, "db": object()}, {"id": 2, "db": object()}),
        ([*range(1000), 1], [*range(1000), 2]),
        (with_orders("a"), with_orders("b")),
    ],
    ids=["class", "slots", "dict", "long", "cyclic"],
)
async def test_deps_of_any_shape_tell_callers_apart(balance, first, second):
    await balance(first, run_id="r")
    await balance(first, run_id="r", on_drift="raise")
    with pytest.raises(DriftError, match="deps"):
        await balance(second, run_id="r", on_drift="raise")


async def test_log_in_deps_does_not_tell_callers_apart(balance):
    deps = SimpleNamespace(name="a", log=[])
    await balance(deps, run_id="first")
    deps.log.append("What a tool did, which its replay will not.")
    await balance(deps, run_id="second")
    assert await balance(SimpleNamespace(name="a", log=[]), run_id="second", on_drift="raise") == "a"


async def test_other_deps_under_a_run_id_are_drift(balance, caplog):
    await balance(Customer("a"), run_id="r")
    with pytest.raises(DriftError, match=r"deps\.name"):
        await balance(Customer("b"), run_id="r", on_drift="raise")
    assert await balance(Customer("b"), run_id="r") == "a"
    assert "deps.name" in caplog.text


async def test_callers_with_their_own_instructions_find_their_runs_in_any_order(desk, in_task):
    async def answers(*names):
        return [await desk(instructions=f"You serve {name}.").run.aio("Balance?") for name in names]

    first = await in_task(lambda: answers("a", "b"))
    second = await in_task(lambda: answers("b", "a"))
    assert ([answer.summary for answer in second[::-1]], desk.asked) == ([answer.summary for answer in first], 2)
    assert "You serve a." in first[0].summary


async def test_caller_with_other_tool_params_stops(call_tool, in_task):
    def balance(customer: Param[str], token: Param[str]) -> str:
        return customer

    def ask(customer, **options):
        made = Tool(balance, params={"customer": customer, "token": uuid.uuid4().hex})
        return in_task(lambda: call_tool(made, **options))

    await ask("a")
    with pytest.raises(Exception, match=r"the params of the tool `balance`.*another caller's.*run_id="):
        await ask("b")
    assert [(await ask("a")).replayed, (await ask("b", on_drift="continue")).replayed] == [True, True]


async def test_caller_with_other_tool_params_stops_within_a_tool(call_tool, desk):
    todo, served = ["a", "b"], []

    def balance(text: str, customer: Param[str]) -> str:
        return customer

    async def serve_all() -> None:
        for customer in list(todo):
            served.append((customer, await desk(tool(balance, params={"customer": customer})).run.aio("Balance?")))
            todo.remove(customer)
            if customer == "a":
                raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        await call_tool(serve_all, run_id="r")
    with pytest.raises(DriftError, match=r"the params of the tool `balance`.*another caller's"):
        await call_tool(serve_all, run_id="r")
    assert [customer for customer, _ in served] == ["a"]


async def test_value_without_json_form_does_not_hide_its_neighbours(in_task):
    def price(row: dict) -> int:
        return row["id"]

    async def prices(*ids):
        return [
            (await step(price, writes="price").run(state={"row": {"id": id, "db": object()}}))["price"] for id in ids
        ]

    assert await in_task(lambda: prices(1, 2)) == [1, 2]
    assert await in_task(lambda: prices(2)) == [2]


async def test_numpy_scalars_count_by_value():
    def price(row: dict) -> int:
        return int(row["id"])

    await fan_out(price, [{"element_id": "first", "row": {"id": numpy.int64(1)}}], run_id="r")
    with pytest.raises(DriftError, match="other values"):
        await fan_out(price, [{"element_id": "first", "row": {"id": numpy.int64(2)}}], run_id="r")


async def test_inserted_guard_runs_and_takes_no_record():
    checked = []

    def is_paid(state):
        checked.append("paid")
        return True

    def is_allowed(state):
        checked.append("allowed")
        return False

    await S.guard(is_paid, "Not paid.").run(run_id="r")
    with pytest.raises(Exception, match="Not allowed"):
        await (S.guard(is_allowed, "Not allowed.") >> S.guard(is_paid, "Not paid.")).run(run_id="r")
    assert checked == ["paid", "allowed"]


async def test_inserted_step_leaves_its_namesake_its_record():
    told = []

    def notify(who: str) -> None:
        told.append(who)

    await step(notify, who="customer").run(run_id="r")
    await (step(notify, who="manager") >> step(notify, who="customer")).run(run_id="r")
    assert told == ["customer", "manager"]


async def test_fan_out_with_another_target_of_the_same_name_stops():
    def double(n: int) -> int:
        return 2 * n

    def square(n: int) -> int:
        return n * n

    await fan_out(double, [{"element_id": "a", "n": 3}], name="sums", run_id="r")
    with pytest.raises(DriftError, match="another function"):
        await fan_out(square, [{"element_id": "a", "n": 3}], name="sums", run_id="r")


@pytest.mark.parametrize("tenant", [str, uuid.UUID, lambda id: {"id": id}])
async def test_fan_out_for_another_tenant_in_its_closure_stops(in_task, tenant):
    def reports(whose):
        async def report(element_id: Context[str]) -> str:
            return f"{element_id} of {whose}"

        return fan_out(report, ["sales"])

    first = await in_task(lambda: reports(tenant("1" * 32)))
    assert await in_task(lambda: reports(tenant("1" * 32))) == first
    with pytest.raises(Exception, match="other values in its closure"):
        await in_task(lambda: reports(tenant("2" * 32)))


async def test_counter_of_a_steps_object_is_no_other_caller(in_task):
    class Crm:
        calls = 0

        async def fetch(self, element_id: Context[str]) -> int:
            self.calls += 1
            return self.calls

    async def both():
        crm = Crm()
        return [await fan_out(crm.fetch, [id]) for id in "ab"]

    assert await in_task(both) == await in_task(both) == [{"a": 1}, {"b": 2}]


async def test_renamed_step_stops_and_does_not_run_again():
    told = []

    def notify() -> None:
        told.append("customer")

    await step(notify).run(name="desk", run_id="r")
    with pytest.raises(DriftError, match="`notify`, which is now called `tell`"):
        await step(tool(notify, name="tell")).run(name="desk", run_id="r")
    assert told == ["customer"]


@pytest.mark.parametrize("order", ["cab", "bca"])
async def test_replays_finish_in_their_first_order(in_task, order):
    turns = {name: asyncio.Event() for name in order}

    async def search(name):
        async def work():
            await turns[name].wait()
            return name

        return await durable_step(name, work)

    async def research():
        found, following = "", itertools.chain(order, order)
        turns[next(following)].set()
        for done in asyncio.as_completed([search(name) for name in "abc"]):
            found += await done
            turns[next(following)].set()
        return found

    assert [await in_task(research) for _ in range(2)] == [order, order]


async def test_secret_in_tool_context_can_be_rotated(call_tool):
    def whoami(token: Context[SecretStr]) -> int:
        return len(token.get_secret_value())

    assert (await call_tool(whoami, run_id="r", tool_context={"token": SecretStr("old")})).value == 3
    assert (await call_tool(whoami, run_id="r", tool_context={"token": SecretStr("newer")})).replayed


async def test_other_change_in_tool_context_names_its_key(call_tool):
    def whoami(token: Context[str]) -> int:
        return len(token)

    await call_tool(whoami, run_id="r", tool_context={"token": "old", "tenant": "a"})
    with pytest.raises(DriftError, match=r"another 'token' in tool_context=.*SecretStr"):
        await call_tool(whoami, run_id="r", tool_context={"token": "newer", "tenant": "a"})


async def test_starting_afresh_beside_a_finished_run_warns_and_names_the_key(call_tool, in_task, caplog):
    def whoami(token: Context[str]) -> int:
        return len(token)

    await in_task(lambda: call_tool(whoami, tool_context={"token": "old"}))
    assert "afresh" not in caplog.text
    await in_task(lambda: call_tool(whoami, tool_context={"token": "newer"}))
    assert re.search("afresh.*another 'token' in tool_context=.*SecretStr", caplog.text)
