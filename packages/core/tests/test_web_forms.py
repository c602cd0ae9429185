"""The console's answer forms, for the types that the browser tests leave out."""

import datetime
import decimal
import uuid
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from flyteplugins.agents.core import Wait
from flyteplugins.agents.core.web._forms import AnswerForm


class Line(BaseModel):
    name: str
    count: int = Field(default=1, gt=0)


class Order(BaseModel):
    gift: Line | None
    lines: list[Line] = Field(min_length=1)


class Tree(BaseModel):
    name: str
    parent: "Tree | None" = None


def form_for(answer_type, typed):
    schema, now = TypeAdapter(answer_type).json_schema(), datetime.datetime.now(datetime.UTC)
    common = {"run_id": "r", "tool": None, "args": None, "until": None, "asked_by": "r", "agent": "a", "path": ""}
    wait = Wait(id="abc", kind="question", schema=schema, since=now, **common)
    return AnswerForm(wait, {f"answer{name}": [text] for name, text in typed.items()})


@pytest.mark.parametrize(
    ("answer_type", "typed", "value"),
    [
        (str, {"": "One\r\ntwo"}, "One\ntwo"),
        (int | None, {"": ""}, None),
        (bool, {"": "1"}, False),
        (decimal.Decimal, {"": "0.10"}, "0.10"),
        (datetime.datetime, {"": "2031-02-03T04:05"}, "2031-02-03T04:05Z"),
        (datetime.time, {"": "04:05"}, "04:05"),
        (list[int], {".0": ""}, []),
        (list[list[int]], {".0.0": "1", ".0.1": "", ".0.2": "2", ".1.0": "3"}, [[1, 2], [3]]),
        (tuple[int, str], {"": '[1, "a"]'}, [1, "a"]),
        (Any, {"": "null"}, None),
        (Order, {".0.0": "", ".1.0.0": "Cup"}, {"gift": None, "lines": [{"name": "Cup"}]}),
        (Tree, {".0": "a", ".1": '{"name": "b"}'}, {"name": "a", "parent": {"name": "b"}}),
    ],
)
def test_what_is_typed_becomes_the_answer(answer_type, typed, value):
    form = form_for(answer_type, typed)
    assert (form.check(), form.root.value) == (True, value)


@pytest.mark.parametrize(
    ("answer_type", "typed", "place", "problem"),
    [
        (str, {"": " "}, "", "Fill this in."),
        (int, {"": "1.5"}, "", "Enter a whole number"),
        (float, {"": "nan"}, "", "Enter a number"),
        (bool, {"": "7"}, "", "Choose one."),
        (uuid.UUID, {"": "x"}, "", "This is not a valid uuid."),
        (Annotated[int, Field(lt=5)] | None, {"": "5"}, "", "Enter a number that is below 5."),
        (Any, {"": "{"}, "", "This is not valid JSON"),
        (Any, {"": "[" * 100_000}, "", "This is not valid JSON"),
        (set[int], {".0": "1", ".1": "1"}, "", "Give each item only once."),
        (Order, {}, ".1", "Give at least 1."),
        (Order, {".0.1": "2", ".1.0.0": "Cup"}, ".0.0", "Fill this in."),
        (Order, {".1.0.0": "", ".1.1.0": "Cup", ".1.1.1": "0"}, ".1.1.1", "Enter a number that is above 0."),
    ],
)
def test_problem_is_given_to_the_field_that_is_wrong(answer_type, typed, place, problem):
    form = form_for(answer_type, typed)
    assert not form.check()
    [wrong] = [field for field in form.root.walk() if field.problem]
    assert wrong.name == f"answer{place}"
    assert wrong.problem.startswith(problem)
