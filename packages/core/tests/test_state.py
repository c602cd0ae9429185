import copy
import dataclasses

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flyteplugins.agents.core import S, StateDelta, StateReplacement


@dataclasses.dataclass
class Order:
    total: float
    note: str = ""


class Model(pydantic.BaseModel):
    total: int


UI = "_a2ui_data_default"
CASES = [
    (S.pick("a", "z", "app:x"), {"a": None, "b": 1, "app:x": 2, "App:y": 3}, {"a": None, "app:x": 2}),
    (S.pick(), {"a": 1, "temp:t": 2}, {"temp:t": 2}),
    (S.drop("a", "z", "user:u"), {"a": 1, "b": 2, "user:u": 3}, {"b": 2, "user:u": 3}),
    (S.rename(a="b", b="a"), {"a": 1, "b": 2}, {"b": 1, "a": 2}),
    (S.rename(a="b", b="c"), {"a": 1, "b": 2}, {"b": 1, "c": 2}),
    (S.rename(a="b", c="", **{"app:x": "y"}), {"a": 1, "b": 2, "c": 3, "app:x": 4}, {"b": 1, "c": 3, "app:x": 4}),
    (S.default(a=1, b=2, c=3), {"a": None, "b": 0}, {"a": None, "b": 0, "c": 3}),
    (S.merge("b", "z", "n", "a", into="a"), {"a": 1, "b": "x", "n": None}, {"a": "x\n1", "b": "x", "n": None}),
    (S.merge("z", into="m"), {}, {"m": ""}),
    (S.merge("a", "b", into="m", fn=divmod), {"a": 7, "b": 2}, {"a": 7, "b": 2, "m": (3, 1)}),
    (S.transform("a", str) >> S.transform("z", int), {"a": None}, {"a": "None"}),
    (S.transform("a", lambda items: items.append(2) or items), {"a": [1]}, {"a": [1, 2]}),
    (S.compute(a=lambda s: 5, b=lambda s: s["a"]), {"a": 1}, {"a": 5, "b": 1}),
    (S.capture("m") >> S.identity() >> S.guard(bool) >> S.require("a"), {"a": 1}, {"a": 1}),
    (S.when("a", S.set(x=1)) >> S.when("z", S.set(y=1)) >> S.when(bool, S.drop("a")), {"a": 1}, {"x": 1}),
    (S.branch("a", **{"True": S.set(x=1), "key": S.set(x=2)}), {"a": True}, {"a": True, "x": 1}),
    (S.branch("a", default=S.set(x=1), **{"None": S.set(x=2)}), {"a": None}, {"a": None}),
    (S.accumulate("a") >> S.accumulate("z"), {"a": [0], "a_all": [1]}, {"a": [0], "a_all": [1, [0]], "z_all": []}),
    (S.counter("n") >> S.counter("m", -0.5), {"m": 1}, {"n": 1, "m": 0.5}),
    (S.history("a", 2), {"a": 2, "a_history": [1, 2]}, {"a": 2, "a_history": [2, 2]}),
    (S.history("a", 1), {"a_history": [1, 2]}, {"a_history": [1, 2]}),
    (S.validate(Order) >> S.validate(Model), {"total": "3", "more": 1}, {"total": "3", "more": 1}),
    (
        S.flatten("c") >> S.drop("c"),
        {"c": {"db": {"host": "h", "e": {}}, 1: [2]}},
        {"db.host": "h", "db.e": {}, "1": [2]},
    ),
    (
        S.unflatten(),
        {"a": {"x": 1}, "a.y": 2, "user:a.b": 3, ".": 4},
        {"a": {"x": 1, "y": 2}, "user:a.b": 3, "": {"": 4}},
    ),
    (
        S.zip("a", "b") >> S.zip("a", "z", into="e") >> S.drop("a", "b"),
        {"a": "xy", "b": [1]},
        {"zipped": [("x", 1)], "e": []},
    ),
    (S.to_ui("a", "z") >> S.to_ui("b") >> S.drop("a", "b"), {"a": None, "b": 2}, {UI: {"a": None, "b": 2}}),
    (S.from_ui("a", "z") >> S.from_ui("a", surface="s"), {UI: {"a": 1, "b": 2}}, {UI: {"a": 1, "b": 2}, "a": 1}),
    (S.group_by("i", lambda x: x, "g") >> S.drop("i"), {"i": [1, None, "1"]}, {"g": {"1": [1, "1"], "None": [None]}}),
    (S.pick("a") >> S.rename(a="x") | S.default(y=1), {"a": 1, "b": 2}, {"x": 1, "y": 1}),
    (S.counter("n") + S.counter("n"), {}, {"n": 1}),
    (S.set(a=1) + S.set(a=2) + (lambda s: {"b": 3}) + (lambda s: None), {}, {"a": 2, "b": 3}),
    (S.pick("a") + S.pick("b"), {"a": 1, "b": 2, "c": 3}, {"a": 1, "b": 2}),
    (S.set(z=0) + S.pick("a"), {"a": 1, "b": 2}, {"a": 1, "z": 0}),
    (S.drop("a") + S.drop("b"), {"a": 1, "b": 2, "c": 3}, {"c": 3}),
    (S.drop("a") + S.set(a=9), {"a": 1}, {"a": 9}),
    (S.rename(a="x") + S.rename(b="y"), {"a": 1, "b": 2}, {"x": 1, "y": 2}),
]


@pytest.mark.parametrize(("transform", "state", "expected"), CASES, ids=[case[0].__name__ for case in CASES])
def test_transform(transform, state, expected):
    before = copy.deepcopy(state)
    assert (transform.apply(state), state) == (expected, before)


FAILURES = [
    (lambda: S.rename(a="x", b="x"), ValueError, "'x'"),
    (lambda: S.rename(a="user:x"), ValueError, "session key"),
    (lambda: S.history("a", 0), ValueError, "max_size"),
    (lambda: S.unflatten(""), ValueError, "empty"),
    (lambda: S.pick(["a"]), TypeError, "argument of its own"),
    (lambda: S.identity() >> 3, TypeError, "not 3"),
    (lambda: len >> S.identity(), TypeError, "unsupported operand"),
    (lambda: (S.identity() >> len)({}), TypeError, "returned a int"),
    (lambda: S.guard(bool, "Empty.")({}), ValueError, "^Empty.$"),
    (lambda: S.require("b", "c", "a")({"a": 0, "c": 1}), ValueError, "'b', 'a'"),
    (lambda: S.when(lambda s: s["z"], S.identity())({}), KeyError, "z"),
    (lambda: S.merge("a", into="m", fn=str)({}), ValueError, "lacks 'a'"),
    (lambda: S.accumulate("a", into="t")({"a": 1, "t": "text"}), TypeError, "not a list"),
    (lambda: S.counter("n")({"n": None}), TypeError, "NoneType"),
    (lambda: S.validate(Order)({"total": "much"}), ValueError, "Order"),
    (lambda: S.validate(Order)({}), ValueError, "total"),
    (lambda: S.validate(Order, strict=True)({"total": "3"}), ValueError, "Order"),
    (lambda: S.validate(Model, strict=True)({"total": "3"}), ValueError, "Model"),
    (lambda: S.flatten("a")({"a": None}), TypeError, "not a dict"),
    (lambda: S.unflatten()({"a.b": 2, "a": 1}), ValueError, "another value"),
    (lambda: S.unflatten()({"a.b.c": 2, "a.b": 1}), ValueError, "another value"),
    (lambda: S.zip("a")({"a": None}), TypeError, "NoneType"),
    (lambda: S.group_by("a", str, "g")({"a": None}), TypeError, "NoneType"),
]


@pytest.mark.parametrize(("act", "error", "message"), FAILURES)
def test_failure(act, error, message):
    with pytest.raises(error, match=message):
        act()


def test_calling_describes_the_change():
    state = {"a": 1, "b": 2, "app:x": 3}
    assert (S.set(a=1) >> S.set(c=2))(state) == StateDelta({"a": 1, "c": 2}) == {"a": 1, "c": 2}
    assert S.pick("a")(state) == StateReplacement({"a": 1}) != StateDelta({"a": 1})
    assert (S.set(**{"user:u": 1}) >> S.pick("a"))(state) == StateReplacement({"a": 1, "user:u": 1})
    with pytest.raises(dataclasses.FrozenInstanceError):
        S.identity()(state).updates = {}


def test_default_is_not_shared_between_uses():
    default = S.default(items=[])
    default.apply({})["items"].append(1)
    assert default.apply({}) == {"items": []}


def test_log(capsys):
    (S.log("a", "n", label="L") >> S.log())({"a": 1})
    assert capsys.readouterr().out == "[L] {'a': 1, 'n': '<missing>'}\n{'a': 1}\n"


@pytest.mark.parametrize(
    ("transform", "name", "reads", "writes"),
    [
        (S.pick("a", "b"), "pick_a_b", None, {"a", "b"}),
        (S.set(a=1) >> S.rename(a="b"), "set_a_then_rename_a", {"a"}, {"a", "b"}),
        (S.history("a") + S.drop("b"), "history_a_and_drop_b", None, None),
        (S.branch("k", x=S.counter("n"), y=S.capture("m")), "branch_k", {"k", "n"}, {"n", "m"}),
        (S.when(bool, S.to_ui("a")), "when", None, {UI}),
        (S.identity() >> len, "identity_then_len", None, None),
    ],
)
def test_metadata(transform, name, reads, writes):
    assert (transform.__name__, transform.reads, transform.writes) == (name, reads, writes)


session = st.sampled_from("abcd")
keys = session | st.sampled_from(["app:x", "user:y", "temp:z"])
states = st.dictionaries(keys, st.integers(0, 3))
leaves = st.one_of(
    st.lists(keys).map(lambda chosen: S.pick(*chosen)),
    st.lists(keys).map(lambda chosen: S.drop(*chosen)),
    st.builds(lambda old, new: S.rename(**{old: new}), keys, session),
    states.map(lambda values: S.set(**values)),
    states.map(lambda values: S.default(**values)),
    keys.map(S.counter),
    keys.map(lambda key: S.compute(**{key: len})),
    st.just(S.unflatten()),
)
transforms = st.recursive(
    leaves,
    lambda inner: (
        st.builds(lambda a, b: a >> b, inner, inner)
        | st.builds(lambda a, b: a + b, inner, inner)
        | st.builds(S.when, keys, inner)
    ),
    max_leaves=4,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@seeded
@given(transforms, transforms, transforms, states)
def test_chaining_is_associative_and_equals_its_steps_in_turn(a, b, c, state):
    assert ((a >> b) >> c)(state) == (a >> (b >> c))(state)
    assert (a >> b >> c).apply(state) == c.apply(b.apply(a.apply(state)))


@seeded
@given(transforms, states)
def test_identity_is_neutral(a, state):
    assert (S.identity() >> a)(state) == a(state) == (a >> S.identity())(state) == (a + S.identity())(state)


@seeded
@given(transforms, states)
def test_scoped_keys_survive_and_the_description_is_true(a, state):
    scoped, change = {key: value for key, value in state.items() if ":" in key}, a(state)
    assert scoped.keys() <= a.apply(state).keys()
    assert a.apply(state) == (state | change.updates if isinstance(change, StateDelta) else scoped | change.new_state)
