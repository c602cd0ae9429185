"""The codec that gives a recorded value back equal, and of the same type."""

import collections
import dataclasses
import datetime as dt
import enum
import json
import math
import sys
import threading
import zoneinfo
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, PrivateAttr, SecretBytes, SecretStr

from flyteplugins.agents.core import UnstorableResultError
from flyteplugins.agents.core._codec import serialise
from flyteplugins.agents.core._values.decode import decode
from flyteplugins.agents.core._values.encode import encode
from flyteplugins.agents.core.adapter import Outcome, pack, unpack

T = TypeVar("T")


class Colour(enum.StrEnum):
    RED = "red"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Order(BaseModel, extra="allow"):
    amount: Any = Field(0, serialization_alias="totalAmount")
    dry_run: Any = Field(False, exclude=True)
    _note: Any = PrivateAttr(None)


class RushOrder(Order):
    fee: Any = None


class Page(BaseModel, Generic[T]):
    item: T


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    held: Any


class Point(NamedTuple):
    x: Any


class Sku(str):
    pass


def rush_order(amount, dry_run, note, more):
    order = RushOrder(amount=amount, dry_run=dry_run, more=more)
    order._note = note
    return order


def replayed(value):
    return unpack(serialise(pack(value, "the value"))[1])


def anatomy(value):
    """Everything that tells two values apart, types included. It shares no code with the codec."""
    if isinstance(value, BaseModel):
        parts = anatomy([vars(value), value.model_extra, value.__pydantic_private__, value.model_fields_set])
    elif dataclasses.is_dataclass(value):
        parts = [anatomy(getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        parts = [(anatomy(key), anatomy(item)) for key, item in value.items()]
    elif isinstance(value, set | frozenset):
        parts = sorted(map(anatomy, value), key=repr)
    elif isinstance(value, list | tuple | collections.deque):
        parts = [anatomy(item) for item in value]
    else:
        parts = hex(value) if type(value) is int else repr(value)
    return type(value), parts


ZONES = st.sampled_from([None, dt.UTC, dt.timezone(dt.timedelta(hours=-3), "BRT"), zoneinfo.ZoneInfo("Europe/Oslo")])
KEYS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-2, 2),
    st.sampled_from(
        ["1", "$", "$exact", "json", "", "\ud800", Colour.RED, Access.READ | Access.WRITE, Sku("a"), b"\xff"]
    ),
    st.tuples(st.integers(0, 1)),
    st.dates(),
    st.uuids(),
)
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.integers(1, 3).map(lambda thousands: -(10 ** (2000 * thousands))),
    st.decimals(),
    st.fractions(),
    st.binary(max_size=3),
    st.datetimes(timezones=ZONES),
    st.times(),
    st.timedeltas(),
    st.sets(KEYS, max_size=3),
    st.frozensets(KEYS, max_size=3),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(collections.deque),
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3).map(collections.OrderedDict),
        st.builds(rush_order, inner, inner, inner, inner),
        inner.map(lambda item: Page[Any](item=item)),
        inner.map(Box),
        inner.map(Point),
    ),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(VALUES)
def test_any_value_comes_back_equal_and_of_the_same_type(value):
    before = anatomy(value)
    assert anatomy(replayed(value)) == before == anatomy(value)


@pytest.mark.parametrize(
    "value",
    [
        {1: "number", "1": "text"},
        {"$exact": 1, "json": 2},
        collections.Counter("aab"),
        collections.defaultdict(list, a=[1]),
        SimpleNamespace(at=Path("/a"), url=pydantic.HttpUrl("https://example.com/a")),
        pydantic.TypeAdapter(dt.datetime).validate_python("2030-01-02T03:04:05+02:00"),
        Page[int](item=1),
        SecretStr(""),
    ],
    ids=lambda value: type(value).__name__,
)
def test_less_common_values_come_back(value):
    again = replayed(value)
    assert (again, repr(again), type(again)) == (value, repr(value), type(value))


def test_plain_json_is_stored_as_it_is():
    value = {"a": [1, 2.5, None, True, {"$": "tuple"}, math.inf]}
    assert pack(value, "the value") is value
    for make in (Outcome.of, Outcome.exact, Outcome.of_sdk_tool):
        outcome = make("fetch", value)
        assert (outcome.value, outcome._exact) == (value, None)


def test_rebuilding_runs_no_validator_and_keeps_shared_and_cyclic_objects():
    class Node(BaseModel):
        depth: Annotated[int, pydantic.AfterValidator(lambda depth: depth + 1)]
        children: list[Any] = []
        parent: Any = Field(None, exclude=True)

    root = Node(depth=0)
    root.children += [Node(depth=1, parent=root)] * 2
    again = replayed(root)
    assert (type(again), again.depth, again.children[0].depth) == (Node, 1, 2)
    assert again.children[0] is again.children[1]
    assert again.children[0].parent is again


def test_value_as_deep_as_its_json_may_be_is_stored():
    value = None
    for _ in range(90):
        value = Box(value)
    assert replayed(value) == value


@pytest.mark.parametrize("secret", [SecretStr("swordfish"), SecretBytes(b"swordfish")], ids=["text", "bytes"])
def test_secret_is_named_and_not_stored_and_raises_only_when_used(secret, caplog):
    stored = pack({"login": Order(amount=secret, dry_run=True)}, "the state")
    assert "`login.amount` in the state is a secret" in caplog.text
    assert "swordfish" not in json.dumps(stored)
    again = unpack(stored)["login"]
    assert (again.dry_run, repr(again.amount), again.model_dump_json()) == (
        True,
        repr(secret),
        '{"amount":"**********"}',
    )
    with pytest.raises(UnstorableResultError, match=r"`login\.amount` in the state is a secret"):
        f"Bearer {again.amount.get_secret_value()}"


def test_secret_that_its_model_reveals_in_json_comes_back():
    class Login(BaseModel):
        token: Annotated[SecretStr, pydantic.PlainSerializer(SecretStr.get_secret_value, when_used="json")]

    assert replayed(Login(token="swordfish")).token.get_secret_value() == "swordfish"


def test_iterator_is_named_and_not_consumed(caplog):
    rows = iter([1, 2])
    again = replayed({"page": Box([rows]), "total": 2})
    assert (list(rows), again["total"]) == ([1, 2], 2)
    assert "`page.held[0]` in the value is an iterator" in caplog.text
    with pytest.raises(UnstorableResultError, match="is an iterator"):
        list(again["page"].held[0])


def test_what_only_the_class_can_make_is_made_by_it(caplog):
    class Money:
        def __init__(self, cents):
            self.cents = int(getattr(cents, "cents", cents))

        def __eq__(self, other):
            return self.cents == other.cents

    class Invoice(BaseModel):
        total: Annotated[Any, pydantic.AfterValidator(Money), pydantic.PlainSerializer(lambda money: money.cents)]
        dry_run: bool = Field(False, exclude=True)
        _lock = PrivateAttr(default_factory=threading.Lock)

    again = replayed(Invoice(total=250, dry_run=True))
    assert (again.total, again.dry_run, again._lock.locked()) == (Money(250), True, False)
    assert [message.split()[0] for message in caplog.messages] == ["`_lock`"]


@pytest.mark.parametrize(
    "written",
    [
        {"$": "object", "class": "this:Anything"},
        {"$": "object", "class": "subprocess:Popen", "fields": {"args": "true"}},
        {"$": "enum", "class": "builtins:print", "value": "x"},
        {"$": "reference", "class": "pathlib:Path", "value": "x"},
        {"$": "from a later release"},
    ],
    ids=["not-loaded", "not-a-model", "not-a-class", "not-a-reference", "unknown-kind"],
)
def test_record_imports_nothing_and_makes_no_other_kind_of_object(written):
    decoded = decode(written)
    assert "this" not in sys.modules
    with pytest.raises(UnstorableResultError, match="cannot be rebuilt"):
        repr(decoded.value)


def test_class_may_gain_a_default_or_be_renamed_between_attempts(caplog):
    exact = encode(Order(amount=Decimal(5)), "the value").json
    gained = decode(exact | {"class": f"{__name__}:RushOrder"}).value
    assert gained == RushOrder(amount=Decimal(5))
    renamed = Outcome(value={"held": 1}, _exact={"value": {"$": "object", "class": "app:Crate", "fields": {"held": 1}}})
    assert renamed.as_type(Box) == Box(1)
    assert "`app:Crate` cannot be rebuilt" in caplog.text


def test_set_that_a_model_saw_keeps_its_order():
    for members in (["a", "b", "c"], ["c", "b", "a"]):
        again = decode({"$": "set", "value": members}, keep_order=True).value
        assert (again, repr(again)) == (set(members), f"{{{repr(members)[1:-1]}}}")
        assert pydantic.TypeAdapter(Any).dump_python(again, mode="json") == members


def test_model_is_shown_every_key_and_every_digit():
    result = {1: "number", "1": "text", "big": Box(10**5000), "rows": Page[Any](item=iter([1, 2]))}
    shown = {"1 (int)": "number", "1": "text", "big": {"held": "1" + "0" * 5000}, "rows": {"item": [1, 2]}}
    assert Outcome.of("fetch", result).value == shown
