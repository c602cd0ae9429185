"""The rules for state in a context, on the adapter API. The conformance suite has them under each SDK."""

import asyncio
import collections
import contextlib
import cProfile
import datetime
import decimal
import enum
import pathlib
import pstats
import random
import sqlite3
import threading
from dataclasses import dataclass, field

import numpy
import pydantic
import pytest

from flyteplugins.agents.core import ConfigError, UnstorableResultError, tool
from flyteplugins.agents.core._codemode.worker import Worker
from flyteplugins.agents.core._context import kinds
from flyteplugins.agents.core.adapter import (
    Answer,
    Call,
    Function,
    Outcome,
    Prompt,
    RunOptions,
    Tool,
    code_tool,
    in_thread,
    open_run,
)
from flyteplugins.agents.core.testing import World

pytestmark = pytest.mark.asyncio


@pytest.fixture
def world(tmp_path):
    with World(None, tmp_path / "world") as world:
        yield world


class KilledError(BaseException):
    pass


async def run(context, *turns, run_id="run", hook=lambda context, event: None):
    """Run each turn's functions side by side, as calls. `hook` runs before and after each, in every attempt."""

    async def call(branch, asked, func):
        async def execute():
            if asyncio.iscoroutine(result := func(context)):
                await result
            return Outcome(value="done")

        hook(context, "start")
        await branch.call(asked, execute)
        if asyncio.iscoroutine(ending := hook(context, "end")):
            await ending

    options = RunOptions(run_id=run_id)
    async with open_run(sdk="test", name="agent", input="", options=options, context={"deps": context}) as opened:
        branch = opened.branch()
        for turn in turns:
            funcs = turn if isinstance(turn, list) else [turn]
            calls = [Call(str(number), "act", {}) for number in range(len(funcs))]

            async def ask(calls=calls):
                return Answer(payload=None, calls=calls)

            await branch.turn(Prompt(model="m", tools={"act": {}}, messages=[]), ask)
            await asyncio.gather(*(call(branch, *pair) for pair in zip(calls, funcs, strict=True)))
        opened.finish(None, native=None)
    return context


def never(context):
    raise AssertionError("A finished call ran again.")


async def replayed(make, *turns, **keywords):
    """The context of a live run, and that of its replay."""
    live = await run(make(), *turns, **keywords)
    stand_ins = ([never] * len(turn) if isinstance(turn, list) else never for turn in turns)
    return live, await run(make(), *stand_ins, **keywords)


class Class(enum.Enum):
    FIRST = 1


@dataclass(slots=True)
class Leg:
    city: str
    bags: int = 0


class Trip(pydantic.BaseModel, extra="allow"):
    day: datetime.date | None = None
    legs: list[Leg] = []
    current: Leg | None = None
    prices: dict[tuple[str, Class], decimal.Decimal] = {}
    tags: set[str] = {"old"}
    _visits: int = 0


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __eq__(self, other):
        return vars(self) == vars(other)

    __hash__ = None


async def test_changes_come_back_in_place_with_their_types(world):
    def plan(trip):
        trip.day, trip.note, trip._visits = datetime.date(2030, 1, 2), b"\xff", 3
        trip.legs += [Leg("Oslo"), Leg("Rome")]
        trip.prices["Oslo", Class.FIRST] = decimal.Decimal("9.90")
        trip.tags ^= {"old", "new"}

    def pick(trip):
        trip.current = trip.legs[1]
        trip.current.bags += 1

    live, again = await replayed(Trip, plan, pick)
    assert (again, again.model_fields_set >= {"day"}) == (live, True)
    assert again.current is again.legs[1]


async def test_ordinary_objects_and_shared_parts_come_back(world):
    def change(state):
        state.cart.items.append(item := {"name": "tea"})
        state.latest, state._next = item, Plain(items=collections.deque([1], 2), owner=None)
        del state.gone

    live, again = await replayed(lambda: Plain(cart=Plain(items=[]), gone=1), change)
    assert again == live
    assert again.latest is again.cart.items[0]


async def test_only_changes_are_stored_and_never_a_credential(world, caplog):
    @dataclass
    class User:
        name: str
        api_key: str

    def make():
        user = User("north", "first-key")
        login = {"token": "old", "expires_at": 1, "key": pydantic.SecretStr("a"), "db": None, "ready": False}
        return Plain(notes="unchanged text", user=user, **login)

    def renew(state):
        state.token, state.expires_at, state.key = "hidden-1", 2, pydantic.SecretStr("hidden-2")
        state.user, state.other = User("south", "hidden-3"), {"password": "hidden-4", "age": 7}
        state.db = sqlite3.connect(":memory:")
        state.db.close()
        state.ready, state.copy, state.headers = True, "Bearer first-key", [("Cookie", "hidden-5")]

    _, again = await replayed(make, renew)
    assert (again.token, again.expires_at, again.key.get_secret_value(), again.db) == ("old", 1, "a", None)
    assert (again.user.name, again.other["age"], again.ready) == ("south", 7, False)
    with pytest.raises(UnstorableResultError, match=r"deps\.user\.api_key"):
        str(again.user.api_key)
    with pytest.raises(UnstorableResultError, match=r"deps\.other\.password"):
        str(again.other["password"])
    assert "`deps.token`" in caplog.text
    assert not any(text in world.stored() for text in (b"hidden-", b"unchanged text", b"first-key"))


async def test_state_that_only_looks_like_a_login_comes_back(world):
    @dataclass
    class Ticket:
        status: str = "open"

        def close(self):
            self.status = "closed"

    def change(state):
        state["ticket"].close()
        state |= {"page_token": "p2", "report": pathlib.Path("a.pdf"), "Reset password": "asked", "max_token": 9}

    live, again = await replayed(lambda: {"ticket": Ticket()}, change)
    assert again == live


async def test_holder_of_a_connection_is_left_for_a_tool_to_make_again(world):
    def connect(state):
        state.repository, state.session = Plain(lock=threading.Lock()), Plain(user="north", token="hidden")

    _, again = await replayed(lambda: Plain(repository=None, session=None), connect)
    assert again == Plain(repository=None, session=None)


async def test_use_of_a_missing_credential_stops_the_run_even_if_it_is_caught(world):
    def post(state):
        with contextlib.suppress(UnstorableResultError):
            str(state["user"]["api_key"])

    async def dies(state):
        raise KilledError

    with pytest.raises(KilledError):
        await run({}, lambda state: state.update(user={"api_key": "hidden"}), dies)
    with pytest.raises(UnstorableResultError, match="is a client or a credential"):
        await run({}, never, post)


async def test_moved_objects_stay_the_callers_own(world):
    def finish(state):
        state["done"].append(leg := state["todo"].pop(0))
        leg.bags = 1

    def make():
        return {"todo": [*(Leg(f"city-{number}") for number in range(300)), never], "done": []}

    await run(make(), finish, finish)
    legs = list((state := make())["todo"])
    await run(state, never, never)
    assert [id(leg) for leg in state["done"] + state["todo"]] == [id(leg) for leg in legs]
    assert [leg.bags for leg in legs[:3]] == [1, 1, 0]
    assert b"city-" not in world.stored()


@pytest.mark.parametrize("beside", [[], [lambda state: asyncio.sleep(0.01)]])
async def test_new_order_of_a_dict_comes_back(world, beside):
    async def touch(state):
        await asyncio.sleep(0.002)
        state["recent"]["c"] = 3
        state["recent"].move_to_end("a")

    _, again = await replayed(lambda: {"recent": collections.OrderedDict(a=1, b=2)}, [touch, *beside])
    assert list(again["recent"].items()) == [("b", 2), ("c", 3), ("a", 1)]


async def test_storage_is_linear_in_what_is_appended(world):
    await run([], *[lambda log, number=number: log.append(f"entry-{number:03}") for number in range(30)])
    with sqlite3.connect(world.journal) as db:
        assert sum("entry-000" in body for (body,) in db.execute("SELECT body FROM entries")) == 1


@pytest.mark.parametrize("change", ["new", "edited"])
async def test_resume_stops_without_an_array(world, caplog, change):
    def load(state):
        state["data"].fill(7) if change == "edited" else state.update(data=numpy.ones(3))

    await run({"data": numpy.zeros(3)}, load)
    assert "`act` changed `deps.data`" in caplog.text
    with pytest.raises(UnstorableResultError, match=r"`act` changed `deps\.data`.*ndarray"):
        await run({"data": numpy.zeros(3)}, never)


@dataclass
class Tally:
    total: int = 0
    running: int = 0
    events: int = 0
    items: list = field(default_factory=list)


def adder(amount, rounds, *, dies=False):
    async def add(tally):
        tally.total += amount
        tally.running += 1
        tally.items.append(amount)
        await asyncio.sleep(rounds / 200)
        if dies:
            raise KilledError
        tally.running -= 1
        tally.items.append(-amount)

    return add


def count(tally, event):
    tally.events += 1


async def test_retry_with_the_same_object_changes_nothing_twice(world):
    tally = await run(Tally(), adder(1, 0), adder(2, 0))
    assert await run(tally, never, never) == Tally(total=3, items=[1, -1, 2, -2])
    tally.total, tally.items = 0, []
    assert await run(tally, never, never) == Tally(total=3, items=[1, -1, 2, -2])


@pytest.mark.parametrize("seed", range(6))
async def test_parallel_calls_and_their_hooks_end_as_they_first_did(world, seed):
    rng = random.Random(seed)
    turns = [[adder(rng.randrange(1, 4), rng.randrange(4)) for _ in range(4)] for _ in range(2)]
    live, again = await replayed(Tally, *turns, hook=count)
    assert (again, again.events, again.running) == (live, 16, 0)


@pytest.mark.parametrize("waits_in", ["the first attempt", "the replay"])
async def test_hook_that_waits_is_neither_undone_nor_counted_twice(world, waits_in):
    async def count_later(tally, seconds):
        await asyncio.sleep(seconds)
        tally.events += 1

    def hook(seconds):
        return lambda tally, event: count_later(tally, seconds) if event == "end" else None

    first, second = (0.03, 0) if waits_in == "the first attempt" else (0, 0.03)
    live = await run(Tally(), [adder(1, 0), adder(2, 8), adder(3, 9)], hook=hook(first))
    again = await run(Tally(), [never] * 3, hook=hook(second))
    assert (again, again.events) == (live, 3)


@pytest.mark.parametrize("changes", [False, True], ids=["reads", "writes"])
async def test_work_for_a_snippets_call_does_not_grow_with_the_calls_before_it(world, changes, monkeypatch):
    async def step(_, advance, /, *args, **kwargs):
        """On its own thread, the sandbox races with each call, and the count would depend on who wins."""
        return advance(*args, **kwargs)

    monkeypatch.setattr(Worker, "step", step)

    async def work_per_call(length, *, executions):
        """How many of core's functions run for each call of a snippet, in an attempt that is killed after it."""
        tally, ran, profile = Tally(), [], cProfile.Profile()

        async def visit() -> None:
            ran.append(1)
            tally.events += changes

        async def snippet(context):
            with profile:
                await code_tool([Function.of(Tool(visit))], RunOptions())(f"for _ in range({length}): await visit()")
            raise KilledError

        with pytest.raises(KilledError):
            await run(tally, snippet, run_id=f"run-{length}")
        assert (len(ran), tally.events) == (executions, length * changes)
        functions = pstats.Stats(profile).stats.items()
        return sum(calls for (file, _, _), (_, calls, *_) in functions if "flyteplugins" in file) / length

    live = [await work_per_call(length, executions=length) for length in (10, 80)]
    replay = [await work_per_call(length, executions=0) for length in (10, 80)]
    assert live[1] < 1.05 * live[0]
    assert replay[1] < 1.05 * replay[0]


@pytest.mark.parametrize("order", [1, -1])
async def test_killed_call_is_left_out_of_the_record_beside_it(world, order):
    async def dies_after_the_other(tally):
        tally.total += 10
        tally.items.append(10)
        while not world.recorded("outcome"):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        raise KilledError

    with pytest.raises(KilledError):
        await run(Tally(), [dies_after_the_other, adder(1, 4)][::order], hook=count)
    for first in (adder(10, 0), never):
        tally = await run(Tally(), [first, never][::order], hook=count)
        assert (tally.total, tally.events, tally.items) == (11, 4, [1, -1, 10, -10]), first


@pytest.mark.parametrize("other_takes", [False, True])
async def test_item_that_a_killed_call_took_is_not_lost(world, other_takes):
    async def take_and_die(todo):
        todo.pop(0)
        await asyncio.to_thread(world.wait_until, lambda: world.recorded("outcome"))
        raise KilledError

    async def other(todo):
        await asyncio.to_thread(world.wait_until, lambda: len(todo) < 3)
        return other_takes and todo.pop(0)

    with pytest.raises(KilledError):
        await run([1, 2, 3], [take_and_die, other])
    resume = run([1, 2, 3], [lambda todo: todo.pop(0), never])
    if other_takes:
        with pytest.raises(UnstorableResultError, match="interrupted after it had changed `deps`"):
            await resume
    else:
        assert await resume == [2, 3]


async def test_thread_whose_change_may_be_repeated_warns(world, caplog):
    changed = threading.Event()

    async def in_a_thread(tally, *, dies):
        def add():
            tally.total += 10
            changed.set()
            world.wait_until(lambda: world.recorded("outcome"))

        with in_thread():
            await asyncio.to_thread(add)
        if dies:
            raise KilledError

    async def beside(tally):
        await asyncio.to_thread(changed.wait)
        tally.total += 1

    with pytest.raises(KilledError):
        await run(Tally(), [lambda tally: in_a_thread(tally, dies=True), beside])
    assert "ran again" not in caplog.text
    await run(Tally(), [lambda tally: in_a_thread(tally, dies=False), never])
    assert "`act` ran again and changed `deps.total`" in caplog.text


@pytest.mark.parametrize("seed", range(4))
async def test_runs_that_share_an_object_may_be_replayed_in_any_order(world, seed):
    rng, live, again = random.Random(seed), Tally(), Tally()
    await asyncio.gather(*(run(live, adder(n + 1, rng.randrange(4)), run_id=f"run-{n}") for n in range(4)))
    await asyncio.gather(*(run(again, never, run_id=f"run-{n}") for n in rng.sample(range(4), 4)))
    assert again == live


async def test_class_that_is_gone_stops_the_resume(world):
    @dataclass
    class Receipt: ...

    await run({}, lambda state: state.update(receipt=Receipt()))
    Receipt.__qualname__ = "Renamed"
    with pytest.raises(UnstorableResultError, match=r"`deps\.receipt` cannot be restored"):
        await run({}, never)


async def test_on_replay_is_checked():
    with pytest.raises(ConfigError, match='"rerun" or "skip"'):
        tool(never, on_replay="again")
    with pytest.raises(ConfigError, match="not retry-safe"):
        Tool(never, on_replay="rerun", retry_safe=False)


class Cart(dict):
    total = 0


class Pile(list):
    taken = 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("beside", [[], [lambda _: asyncio.sleep(0)]])
async def test_attributes_of_a_container_come_back_with_its_items(world, beside):
    async def shop(deps):
        await asyncio.sleep(0)
        deps.cart[deps.pile.pop(0)], deps.cart.total, deps.pile.taken = 1, 9, 1

    def add(deps):
        deps.pile.append("jam")
        deps.pile.taken += 1

    for deps in await replayed(lambda: Plain(cart=Cart(), pile=Pile(["tea", "egg"])), [shop, *beside], add):
        assert (deps.cart, deps.cart.total, deps.pile, deps.pile.taken) == ({"tea": 1}, 9, ["egg", "jam"], 2)


@pytest.mark.exhaustive
async def test_own_class_with_close_is_state_although_the_program_is_installed(world, monkeypatch):
    class Ticket(Plain):
        def close(self):
            self.is_open = False

    class Desk(Plain):
        pass

    def serve(desk):
        desk.first.close()
        desk.second = Ticket(is_open=True)

    monkeypatch.setattr(kinds, "_LIBRARIES", (*kinds._LIBRARIES, __file__))
    monkeypatch.setitem(globals(), "Ticket", Ticket)
    Ticket.__qualname__ = "Ticket"
    _, again = await replayed(lambda: Desk(first=Ticket(is_open=True)), serve)
    assert again == Desk(first=Ticket(is_open=False), second=Ticket(is_open=True))
