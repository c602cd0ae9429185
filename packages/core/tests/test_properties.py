"""What holds for any value and any shape of run."""

import asyncio
import json
import uuid
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from hypothesis import given, settings
from hypothesis import strategies as st

from flyteplugins.agents.core._codec import serialise
from flyteplugins.agents.core._records import encoding
from flyteplugins.agents.core._records.blobs import BlobReader
from flyteplugins.agents.core._records.entries import Value
from flyteplugins.agents.core._records.paths import StepPath, segment
from flyteplugins.agents.core.adapter import Answer, Call, Outcome, Prompt, RunOptions, open_run

quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)

TEXT = st.text(st.characters() | st.sampled_from('\ud800\0\n\u2028"\\/.%@$'), max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
NAME = st.lists(st.sampled_from(["a", "/", ".", "1", "@", "$", "%2F", "turn-1", "é", "x" * 90]), max_size=3).map(
    "".join
)


@dataclass
class Receipt:
    scan: bytes
    pages: list[bytes]
    total: Decimal
    at: datetime
    tags: frozenset[int]
    lines: dict[int, tuple[str, float]]


@quick
@given(JSON, TEXT, st.sampled_from([0, 40_000]))
def test_entry_is_read_back_as_the_live_run_saw_it(value, path, padding):
    encoded, entry = encoding.encode(Value(path=StepPath(path), value=[value, "x" * padding]))
    record, digest = encoding.parse(encoded.body.encode())
    if digest:
        reader, content = BlobReader(digest), encoded.blob.content
        for start in range(0, len(content), 7):
            reader.feed(content[start : start + 7])
        record["value"] = reader.value()
    read = encoding.from_record(record)
    assert (read, bool(digest), "\n" in encoded.body) == (entry, bool(padding), False)
    assert json.dumps(read.value[0]) == json.dumps(value)


@quick
@given(
    st.builds(
        Receipt,
        total=st.decimals(allow_nan=False, allow_infinity=False),
        lines=st.dictionaries(st.integers(), st.tuples(st.text(), st.floats(allow_nan=False))),
    )
)
def test_typed_result_comes_back_equal(receipt):
    assert Outcome(value=serialise(Outcome.of("tool", receipt).value)[1])._as_python(Receipt) == receipt


@quick
@given(st.binary() | JSON.filter(lambda value: "\\ud800" not in json.dumps(value)))
def test_any_result_reaches_the_model_as_utf8_and_python_as_itself(result):
    outcome = Outcome.of("tool", result)
    assert outcome.text.encode().decode() == outcome.text
    assert outcome._as_python(type(result)) == result


@quick
@given(st.sets(NAME | TEXT, max_size=20))
def test_names_make_distinct_segments_without_separators(names):
    segments = set(map(segment, names))
    assert len(segments) == len(names)
    assert not any(set(found) & set("/.$") or len(found) > 80 for found in segments)


@quick
@given(
    st.dictionaries(st.lists(NAME, max_size=2).map(tuple), st.lists(st.integers(0, 3), max_size=3), max_size=4),
    st.randoms(),
)
def test_each_step_gets_its_own_record_in_whatever_order_steps_start(shape, random):
    """`shape` has each branch's turns, as their numbers of calls. All calls have the same id and name."""
    ran, run_id = [], uuid.uuid4().hex

    def shuffled(items):
        return random.sample(list(items), len(items))

    async def call(branch, asked):
        async def execute():
            return ran.append(asked.args) or Outcome(value=asked.args)

        assert (await branch.call(asked, execute)).value == asked.args

    async def converse(run, names):
        for turn, count in enumerate(shape[names]):
            calls = [Call("id", "tool", {"at": [*names, turn, index]}) for index in range(count)]

            async def ask(calls=calls):
                return ran.append("turn") or Answer(payload=None, calls=calls)

            assert (await run.branch(*names).turn(Prompt(model="none"), ask)).calls == calls
            await asyncio.gather(*(call(run.branch(*names), asked) for asked in shuffled(calls)))

    async def attempt():
        async with open_run(sdk="bare", name="agent", input="Go.", options=RunOptions(run_id=run_id)) as run:
            await asyncio.gather(*(converse(run, names) for names in shuffled(shape)))
            run.finish(None, None)

    for _ in range(2):
        asyncio.run(attempt())
        assert len(ran) == sum(len(turns) + sum(turns) for turns in shape.values())
