import json
import re
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flyteplugins.agents.core import fingerprint, jsonable

PAYLOADS = """
import dataclasses, json, pydantic
from flyteplugins.agents.core._codec import fingerprint

@dataclasses.dataclass
class Filter:
    tags: object

class Query(pydantic.BaseModel):
    tags: set[str]
    filter: object = None

class Plain:
    def __init__(self, tags):
        self.tags = tags

tags = set("abcdefghij")
payloads = [
    tags,
    [{"deep": (tags,)}],
    {frozenset(tags), frozenset("xyz"), 1, None},
    {frozenset(tags): 1},
    dict.fromkeys(tags),
    Filter([tags]),
    Query(tags=tags, filter=Filter(tags)),
    Plain(tags),
]
print(json.dumps([list(tags), [fingerprint({"payload": payload}) for payload in payloads]]))
"""


@dataclass
class Line:
    amount: object


class Invoice(pydantic.BaseModel):
    amount: int


def test_fingerprint_is_the_same_whatever_the_hash_seed(python):
    orders, prints = zip(*(json.loads(python(PAYLOADS, PYTHONHASHSEED=seed)) for seed in "123"), strict=True)
    assert len(set(map(tuple, orders))) == 3, "the seeds must really reorder the set"
    assert prints[0] == prints[1] == prints[2]


def test_fingerprint_is_a_sha256_that_ignores_key_order():
    first = fingerprint({"model": "m", "settings": {"a": 1, 2: "b"}})
    assert re.fullmatch("[0-9a-f]{64}", first)
    assert first == fingerprint({"settings": {2: "b", "a": 1}, "model": "m"})


def test_different_payloads_have_different_fingerprints():
    values = [None, "None", "", 0, False, 1, True, 1.5, "1", [], {}, [1, 2], [2, 1], [[1], 2], ["a", "b"], ["ab"]]
    values += [{1: "a"}, {"1": "a"}, {"x"}, {"x", "y"}, b"a", b"b", date(2030, 1, 1), date(2030, 1, 2)]
    values += [Line(1), Line(2), Line({"x"}), Invoice(amount=3), Invoice(amount=4)]
    assert len({fingerprint({"value": value}) for value in values}) == len(values)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.text("a1", max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a1", max_size=1), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(JSON, max_size=10))
def test_json_payloads_share_a_fingerprint_only_if_they_are_equal(values):
    distinct = {json.dumps(value, sort_keys=True) for value in values}
    assert len({fingerprint({"value": value}) for value in values}) == len(distinct)


def test_fingerprint_takes_other_values_as_their_text():
    assert fingerprint({"price": Decimal("1.50")}) == fingerprint({"price": "1.50"})


class SdkObject:
    def to_dict(self):
        return {"day": date(2030, 1, 2)}


class Opaque:
    def __str__(self):
        return "opaque"


class Unfinished(Opaque):
    def to_dict(self):
        raise RuntimeError("The stream is still open.")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"a": [1, None, True]}, {"a": [1, None, True]}),
        (Line((Invoice(amount=1),)), {"amount": [{"amount": 1}]}),
        ([SdkObject()], [{"day": "2030-01-02"}]),
        ({"kept": 1, "client": Opaque()}, {"kept": 1, "client": "opaque"}),
        (b"\x00\x80\x00", "AIAA"),
        (Unfinished(), "opaque"),
    ],
)
def test_jsonable_gives_plain_json(value, expected):
    assert jsonable(value) == expected


def test_cycle_breaks_neither_jsonable_nor_fingerprint():
    cycle = ["start"]
    cycle.append(cycle)
    assert "start" in json.dumps(jsonable(cycle))
    assert fingerprint({"value": cycle}) != fingerprint({"value": ["start"]})
