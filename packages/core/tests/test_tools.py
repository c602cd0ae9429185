"""The generic `tool`, its helpers, and finding a tool's task again on a worker."""

import importlib
import inspect
import pkgutil
import sys
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import flyte
import pydantic
import pytest

from flyteplugins.agents.core import (
    ConfigError,
    Task,
    ToolTaskResolver,
    attach_tool_resolver,
    coerce_tool_args,
    task_json_schema,
    tool,
)
from flyteplugins.agents.core._tools.body import Body
from flyteplugins.agents.core._tools.resolver import as_tool_task
from flyteplugins.agents.core._tools.task import run_task

SHOP = """
import flyte
from flyteplugins.agents.core import tool

env = flyte.TaskEnvironment("shop")

@tool(name="give_back")
@env.task(retries=2)
async def wrapped(order: str) -> int:
    return len(order)

@env.task(retries=2)
def bare(order: str) -> int:
    return len(order)
"""


@dataclass
class Line:
    price: float


class Basket(pydantic.BaseModel):
    prices: list[float]


async def refund(order: str, amount: float, speed: Literal["slow", "fast"] = "slow") -> str:
    """Refund an order."""
    return f"{order} {amount!r} {speed}"


def as_task(func):
    return flyte.TaskEnvironment("tools").task(func)


@pytest.mark.parametrize("make", [tool, tool()], ids=["bare", "called"])
def test_task_becomes_an_async_function_with_its_signature(make):
    made = make(task := as_task(refund))
    assert inspect.iscoroutinefunction(made)
    assert inspect.signature(made) == inspect.signature(refund)
    assert (made.__name__, made.__doc__) == ("refund", "Refund an order.")
    assert made.__wrapped_task__ is task
    assert isinstance(task.task_resolver, ToolTaskResolver)


def test_renaming_a_task_tool_leaves_the_task_alone():
    made = tool(as_task(refund), name="give_back", description="Give it back.")
    assert (made.__name__, made.__doc__) == ("give_back", "Give it back.")
    assert (refund.__name__, refund.__doc__) == ("refund", "Refund an order.")


async def test_task_tool_runs_outside_a_task():
    assert await tool(as_task(refund))("A", amount=42) == "A 42.0 slow"


async def test_task_tool_runs_as_a_child_action_inside_one(in_task):
    def charge(amount: float) -> tuple[str, float]:
        return flyte.ctx().action.name, amount

    async def body():
        return flyte.ctx().action.name, await tool(as_task(charge))(42)

    parent, (child, amount) = await in_task(body)
    assert child != parent
    assert repr(amount) == "42.0"


class Doubler:
    def __call__(self, number: int) -> int:
        return number * 2

    async def later(self, number: int) -> int:
        return number * 2


@pytest.mark.parametrize("func", [lambda number: number * 2, Doubler()], ids=["function", "object"])
def test_other_callables_come_back_as_they_are(func):
    assert tool(func, name="double", description="Double it.") is func
    assert (func.__name__, func.__doc__, func(2)) == ("double", "Double it.", 4)


async def test_bound_method_can_be_renamed():
    made = tool(Doubler().later, name="double")
    assert (made.__name__, list(inspect.signature(made).parameters)) == ("double", ["number"])
    assert inspect.iscoroutinefunction(made)
    assert await made(2) == 4


def test_what_cannot_be_called_is_refused():
    with pytest.raises(ConfigError, match="not 'refund'"):
        tool("refund")


def test_schema_has_the_tasks_inputs():
    schema = task_json_schema(as_task(refund))
    assert {name: field["type"] for name, field in schema["properties"].items()} == {
        "order": "string",
        "amount": "number",
        "speed": "string",
    }
    assert schema["properties"]["speed"]["enum"] == ["slow", "fast"]
    assert sorted(schema["required"]) == ["amount", "order"]


def coerced(hint, value):
    """As a `repr`, because `1 == 1.0 == True`."""

    async def takes(value: int) -> None: ...

    task = as_task(takes)
    takes.__annotations__["value"] = hint
    return repr(coerce_tool_args(task, {"value": value})["value"])


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (float, 42, 42.0),
        ("float", 42, 42.0),
        (Annotated[float, "dollars"], 42, 42.0),
        (float | None, 42, 42.0),
        (float | None, None, None),
        (int, 42, 42),
        (int | float, 42, 42),
        (dict[str, list[float]], {"a": [1, 2.5]}, {"a": [1.0, 2.5]}),
        (list[Line], [{"price": 1}], [Line(1.0)]),
        (Basket, {"prices": [1]}, Basket(prices=[1.0])),
        (date, "2030-01-02", date(2030, 1, 2)),
    ],
)
def test_arguments_take_the_declared_type_at_any_depth(hint, value, expected):
    assert coerced(hint, value) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (float, True, True),
        (int, False, False),
        (dict[str, list[float]], {"a": [1, True]}, {"a": [1.0, True]}),
        (tuple[float, float], [1, True], (1.0, True)),
        (Line, {"price": True}, Line(True)),
        (Basket, {"prices": [1, True]}, Basket.model_construct(prices=[1.0, True])),
    ],
)
def test_bool_never_becomes_a_number(hint, value, expected):
    assert coerced(hint, value) == repr(expected)


@pytest.mark.parametrize(("hint", "value"), [(float, "plenty"), (int, 1.5), ("Undefined", 1), (Doubler, 1)])
def test_argument_that_cannot_be_coerced_is_left_alone(hint, value):
    assert coerced(hint, value) == repr(value)


def test_coercion_keeps_unknown_arguments_and_the_callers_dict():
    given = {"amount": 1, "extra": 2}
    assert repr(coerce_tool_args(as_task(refund), given)) == "{'amount': 1.0, 'extra': 2}"
    assert repr(given) == "{'amount': 1, 'extra': 2}"


@pytest.fixture
def shop(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(SHOP)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("shop")
    del sys.modules["shop"]


def on_worker(task, root):
    """What a worker loads, given only the strings in its command and a new import of the module."""
    path, args = task.task_resolver.import_path, task.task_resolver.loader_args(task=task, root_dir=root)
    assert all(isinstance(arg, str) for arg in args)
    del sys.modules["shop"]
    return pkgutil.resolve_name(path)().load_task(args)


def test_worker_finds_the_task_behind_its_tool(shop, tmp_path):
    assert on_worker(shop.wrapped.__wrapped_task__, tmp_path) is sys.modules["shop"].wrapped.__wrapped_task__


def test_worker_finds_a_task_that_kept_its_name(shop, tmp_path):
    tool(shop.bare)
    assert on_worker(shop.bare, tmp_path) is sys.modules["shop"].bare


@pytest.mark.parametrize("name", ["wrapped", "bare"])
async def test_worker_rebuilds_the_derived_task(shop, tmp_path, in_task, name):
    found = getattr(shop, name)
    derived = as_tool_task(getattr(found, "__wrapped_task__", found))
    loaded = on_worker(derived, tmp_path)
    assert (loaded.name, loaded.retries.count) == (f"shop.{name}", 2)
    assert loaded.interface == derived.interface
    assert (await in_task(lambda: run_task(Body(name, loaded.func, ()), loaded, {"order": "abc"}, Task()))).value == 3


def test_attaching_leaves_a_custom_resolver_and_other_objects_alone():
    task, other = as_task(refund), Doubler()
    task.task_resolver = custom = object()
    attach_tool_resolver(task)
    attach_tool_resolver(other)
    assert task.task_resolver is custom
    assert vars(other) == {}
