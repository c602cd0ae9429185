from __future__ import annotations

import threading
from dataclasses import dataclass
from datetime import date, datetime
from typing import NotRequired, TypedDict

import flyte
import pydantic
import pytest
from flyte.io import DataFrame, Dir, File

from flyteplugins.agents.core import (
    AgentError,
    ConfigError,
    Context,
    ExecutionContext,
    Input,
    Param,
    Task,
    ToolError,
    task_json_schema,
    tool,
)
from flyteplugins.agents.core.adapter import Tool
from flyteplugins.agents.core.reference import assemble, passthrough, wait

env = flyte.TaskEnvironment("binder")
TITLES = {"title": "T", "subtitle": "S"}
UNIT = "T — S [x/unassigned]"


@pytest.mark.parametrize(
    ("args", "params", "context", "expected"),
    [
        ({}, {}, {}, {"message": UNIT}),
        ({"note": None}, {}, {}, {"message": UNIT}),
        ({"note": "n"}, {"repeat": 2.0}, {"element_id": "e1"}, {"message": "T — S [x/e1] T — S [x/e1]", "detail": "n"}),
        ({"note": ""}, {}, {}, {"message": UNIT, "detail": ""}),
        ({}, {"repeat": 0}, {}, {"message": ""}),
        ({}, {"repeat": -1}, {"tag": "not a param"}, {"message": ""}),
    ],
)
async def test_assemble(call_tool, args, params, context, expected):
    made = Tool(assemble, params={"tag": "x", **params})
    assert (await call_tool(made, TITLES | args, tool_context=context)).value == expected


@pytest.mark.parametrize("args", [TITLES | {"note": 1}, TITLES | {"tag": "y"}, {"title": "T"}])
async def test_bad_inputs_are_the_models_to_fix(call_tool, args):
    assert "Invalid arguments" in (await call_tool(Tool(assemble, params={"tag": "x"}), args)).text


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "needs `tag`"),
        ({"tag": "x", "repeat": 2.5}, "`repeat` in tool"),
        ({"tag": None}, "`tag` in tool"),
        ({"tag": "x", "repaet": 2}, "'repaet', which is no Param.*tag, repeat"),
        ({"tag": "x", "title": "T"}, "'title', which is no Param"),
    ],
)
def test_bad_params_are_refused_at_definition(params, message):
    with pytest.raises(ConfigError, match=message):
        Tool(assemble, params=params)


async def test_passthrough_has_only_the_inputs(call_tool):
    made = Tool(passthrough, params={"secret": 1})
    assert made.parameters["additionalProperties"] is True
    assert (await call_tool(made, {"a": None, "b": 2}, tool_context={"c": 3})).value == {"a": None, "b": 2}
    assert (await call_tool(made)).value == {}


@pytest.mark.parametrize("make", [lambda func: func, env.task], ids=["function", "task"])
async def test_task_shows_the_whole_call_read_only(call_tool, in_task, make):
    async def look(task: Task, context: ExecutionContext) -> list:
        with pytest.raises(TypeError):
            task.inputs["a"] = 2
        return [task.id == context.idempotency_key, dict(task.inputs), dict(task.params), dict(task.context)]

    made = Tool(make(look), params={"b": 2})
    outcome = await in_task(lambda: call_tool(made, {"a": 1}, tool_context={"c": 3}))
    assert outcome.value == [True, {"a": 1}, {"b": 2}, {"c": 3}]


def test_wait_looks_at_the_flag():
    context = ExecutionContext()
    assert wait(0.02) == wait(0.02, context) == {"cancelled": False}
    threading.Timer(0.02, context.cancel).start()
    assert wait(600, context) == {"cancelled": True}
    assert wait(0, context) == wait(-1, context) == {"cancelled": False}


def test_callbacks_run_once_in_order_even_if_one_fails():
    context, heard = ExecutionContext(), []
    for callback in (lambda: heard.append(1), lambda: 1 / 0, lambda: heard.append(2)):
        context.on_cancel(callback)
    context.cancel()
    context.cancel()
    context.on_cancel(lambda: heard.append(3))
    assert (heard, context.is_cancelled) == ([1, 2, 3], True)


async def test_call_that_cancels_itself_is_not_recorded(call_tool):
    runs = []

    def give_up(context: ExecutionContext) -> int:
        if not runs:
            context.cancel()
        runs.append(context.idempotency_key)
        return len(runs)

    with pytest.raises(AgentError, match="was cancelled"):
        await call_tool(give_up, run_id="r")
    assert (await call_tool(give_up, run_id="r")).value == 2


@dataclass
class Window:
    start: datetime


class Client:
    def __init__(self):
        self.calls = 0


class Line(TypedDict):
    price: float
    note: NotRequired[str]


@pytest.mark.parametrize("make", [lambda func: func, env.task], ids=["function", "task"])
async def test_markers_are_found_in_unions_and_values_are_converted(call_tool, in_task, make):
    async def plan(count: Input[int] | None, window: Param[Window] | None, region: Context[str] | None) -> str:
        return repr((count, window, region))

    made = Tool(make(plan), params={"window": {"start": "2026-01-02T00:00:00"}})
    assert list(made.parameters["properties"]) == ["count"]
    assert (await in_task(lambda: call_tool(made))).value == repr((None, Window(datetime(2026, 1, 2)), None))


async def test_live_object_in_the_context_does_not_change_the_runs_identity(call_tool):
    def use(client: Context[Client]) -> int:
        client.calls += 1
        return client.calls

    client = Client()
    assert [(await call_tool(use, tool_context={"client": client}, run_id="r")).value for _ in range(2)] == [1, 1]


async def test_result_that_lacks_a_required_key_is_the_tools_fault(call_tool):
    def quote(lines: list[Line]) -> Line:
        return lines[0] if lines else {"note": "none"}

    assert (await call_tool(quote, {"lines": [{"price": 2}]})).value == {"price": 2.0}
    assert pydantic.TypeAdapter(Tool(quote).returns).json_schema()["required"] == ["price"]
    outcome = await call_tool(quote, {"lines": []})
    assert outcome.failed
    assert outcome.text.startswith("ToolOutputError: `quote` ran, but its result lacks `price`.")


def test_bad_declarations_are_refused():
    def twice(x: Param[Context[int]]): ...
    def buried(x: list[Param[int]]): ...
    async def pay() -> None: ...

    with pytest.raises(ConfigError, match="two sources"):
        Tool(twice)
    with pytest.raises(ConfigError, match="keep the marker outermost"):
        Tool(buried)
    with pytest.raises(ConfigError, match="Remove its retries="):
        Tool(env.task(retries=2)(pay), retry_safe=False)
    for options in ({"requires_approval": "yes"}, {"requires_approval": None}, {"retry_safe": 0}, {"params": [1]}):
        with pytest.raises(ConfigError, match=f"{next(iter(options))}= takes"):
            Tool(pay, **options)


def test_no_other_schema_offers_a_hidden_parameter():
    with pytest.raises(ConfigError, match="the model would be asked"):
        pydantic.TypeAdapter(Param[str]).json_schema()
    assert list(task_json_schema(env.task(assemble))["properties"]) == ["title", "subtitle", "note"]
    assert list(pydantic.TypeAdapter(tool(assemble, params={"tag": "x"})).json_schema()["properties"]) == [
        "title",
        "subtitle",
        "note",
    ]


async def test_cores_tool_keeps_its_options_however_it_is_called(call_tool):
    asked, gated = [], tool(assemble, params={"tag": "x"}, requires_approval=True)

    async def twice() -> list:
        return [await gated("T", "S"), await gated("T", "S")]

    assert await tool(assemble, params={"tag": "x"})("T", subtitle="S") == {"message": UNIT}
    with pytest.raises(ConfigError, match="needs approval"):
        await gated("T", "S")
    outcome = await call_tool(twice, approval_callback=lambda made, _: not asked.append(made.name))
    assert (outcome.value, asked) == ([{"message": UNIT}] * 2, ["assemble"] * 2)
    assert "denied" in (await call_tool(gated, TITLES, approval_callback=lambda *_: False)).text


@dataclass
class Job:
    files: list[File]
    frames: list[DataFrame]


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (File(path="/data/a.csv", hash="true"), {"path": "/data/a.csv", "name": "../../x", "hash": "forged"}),
        (DataFrame(uri="/data/frame", format="parquet"), {"uri": "/data/frame"}),
    ],
    ids=["file", "frame"],
)
async def test_model_names_only_what_the_run_was_given(call_tool, given, sent):
    def load(job: Job) -> Job:
        return job

    empty, key = {"files": [], "frames": []}, "files" if isinstance(given, File) else "frames"
    args = {"job": empty | {key: [sent]}}
    assert "unknown to this run" in (await call_tool(load, args)).text
    assert (await call_tool(load, args, tool_context={"source": given})).value == empty | {key: [given.model_dump()]}


async def test_text_that_looks_like_a_reference_grants_nothing(call_tool):
    def echo() -> dict:
        return {"path": "/data/secret"}

    def folder() -> Dir:
        return Dir(path="/data")

    def listing(where: Dir) -> str:
        return where.path

    for source in (echo, folder):
        await call_tool(source, memory_key="ann")
    for where in ({"path": "/data/secret"}, {"path": "/data/.."}, "/data", {}):
        assert (await call_tool(listing, {"where": where}, memory_key="ann")).failed
    assert (await call_tool(listing, {"where": {"path": "/data"}}, memory_key="ann")).value == "/data"


async def test_guarded_tool_raises_what_the_model_would_be_told():
    with pytest.raises(ToolError, match="Invalid arguments"):
        await tool(assemble, params={"tag": "x"})("T", 3)


class Booking(pydantic.BaseModel, strict=True):
    day: date


async def test_strict_model_takes_what_json_can_say(call_tool):
    def book(booking: Booking) -> int:
        return booking.day.year

    assert (await call_tool(book, {"booking": {"day": "2030-01-02"}}, durable=False)).value == 2030
    assert (await call_tool(book, {"booking": {"day": 5}}, durable=False)).failed


async def test_direct_call_keeps_bytes():
    def reverse(data: bytes) -> list[bytes]:
        return [data[::-1]]

    assert await tool(reverse, params={})(b"\xff\x00") == [b"\x00\xff"]
