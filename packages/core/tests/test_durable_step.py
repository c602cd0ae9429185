import asyncio
import json
import threading
from dataclasses import dataclass
from datetime import date
from unittest import mock

import flyte
import pydantic
import pytest

from flyteplugins.agents.core import UnstorableResultError, durable_step

APP = """
import os, flyte
from flyteplugins.agents.core import durable_step

async def draw():
    print("ran")
    return os.urandom(8).hex()

@flyte.TaskEnvironment("app").task
async def main() -> None:
    print(await durable_step("key", draw))
"""


class Work:
    """Counts its executions. Each gives the next outcome or, after those, a new value."""

    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)
        self.runs = 0

    async def __call__(self):
        self.runs += 1
        outcome = self.outcomes.pop(0) if self.outcomes else f"result {self.runs}"
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


async def test_task_retry_replays_the_finished_step_and_redoes_the_one_that_raised(in_task):
    first, second = Work(), Work(TimeoutError(), TimeoutError())

    async def body():
        return [await durable_step("first", first), await durable_step("second", second)]

    assert await in_task(body, retries=2) == ["result 1", "result 3"]
    assert (first.runs, second.runs) == (1, 3)


async def test_same_run_name_replays_and_another_starts_afresh(in_task):
    work = Work()
    results = [await in_task(lambda: durable_step("key", work), name=name) for name in "aba"]
    assert results == ["result 1", "result 2", "result 1"]
    assert work.runs == 2


async def test_new_process_replays_the_step(in_task, python, tmp_path):
    async def run_name():
        return flyte.ctx().action.run_name

    (tmp_path / "app.py").write_text(APP)
    code = "import app, flyte, sys; flyte.init(); flyte.with_runcontext(mode='local', name=sys.argv[1]).run(app.main)"
    name = await in_task(run_name)
    first, second = python(code, name), python(code, name)
    assert first == f"ran\n{second}"
    assert len(second) == 16


async def test_steps_are_found_by_name_and_key_not_by_order(in_task):
    work, steps = Work(), [("a", "ask"), ("b", "ask"), ("a", "check")]

    async def body():
        return {(key, name): await durable_step(key, work, name) for key, name in steps}

    first = await in_task(body)
    steps.reverse()
    assert await in_task(body) == first
    assert work.runs == 3


async def test_repeated_key_is_a_new_step_each_time_and_each_replays(in_task):
    work = Work()

    async def body():
        in_turn = [await durable_step("key", work) for _ in range(2)]
        return in_turn + await asyncio.gather(*(durable_step("key", work) for _ in range(2)))

    first = await in_task(body)
    assert len(set(first)) == 4
    assert await in_task(body) == first
    assert work.runs == 4


async def test_live_and_replayed_results_both_come_through_loads(in_task):
    work = Work(date(2030, 1, 2))

    def body():
        return durable_step("key", work, dumps=date.isoformat, loads=lambda text: ("loaded", text))

    assert await in_task(body) == await in_task(body) == ("loaded", "2030-01-02")
    assert work.runs == 1


@dataclass
class Order:
    lines: tuple[int, ...]


@pytest.mark.parametrize(
    ("result", "expected"),
    [(None, None), ("", ""), (Order((1, 2)), {"lines": [1, 2]}), ("\ud800", "\ud800"), ("x" * 11_000_000,) * 2],
    ids=["none", "empty", "dataclass", "lone-surrogate", "larger-than-a-trace"],
)
async def test_result_has_the_same_json_shape_live_and_replayed(in_task, result, expected):
    work = Work(result)
    for _ in range(2):
        assert await in_task(lambda: durable_step("key", work)) == expected
    assert work.runs == 1


class Order(pydantic.BaseModel):
    amount: int = pydantic.Field(0, serialization_alias="totalAmount")
    dry_run: bool = pydantic.Field(False, exclude=True)


class RushOrder(Order):
    token: pydantic.SecretStr


async def test_model_comes_back_whole_through_its_model_validate(in_task):
    work = Work(order := RushOrder(amount=250, dry_run=True, token="s3cret"))
    live, replayed = [await in_task(lambda: durable_step("key", work, loads=Order.model_validate)) for _ in range(2)]
    assert (live, type(replayed), replayed.amount, replayed.dry_run, work.runs) == (order, RushOrder, 250, True, 1)
    with pytest.raises(UnstorableResultError, match="`token` in the result of the step"):
        replayed.token.get_secret_value()


async def test_json_result_names_the_fields_that_it_lacks_and_keeps_every_key(in_task, caplog):
    work = Work({1: Order(amount=250), "1": 10**5000})
    for _ in range(2):
        assert await in_task(lambda: durable_step("key", work)) == {1: {"totalAmount": 250}, "1": 10**5000}
    assert ("lacks `Order.dry_run`" in caplog.text, work.runs) == (True, 1)


async def test_exception_reaches_the_caller_and_is_not_recorded(in_task):
    work = Work(error := TimeoutError("slow"))

    async def body():
        try:
            return await durable_step("key", work)
        except TimeoutError as caught:
            return caught, await durable_step("key", work)

    assert await in_task(body) == (error, "result 2")
    assert await in_task(body) == "result 2"
    assert work.runs == 2


async def test_unstorable_result_is_refused_by_name_and_not_recorded(in_task):
    work = Work({"guard": threading.Event()})

    async def refused():
        with pytest.raises(UnstorableResultError, match=r"`fetch` returned a `Event`.*dumps= and loads="):
            await durable_step("key", work, name="fetch")

    await in_task(refused)
    assert await in_task(lambda: durable_step("key", work, name="fetch")) == "result 2"


async def test_outside_a_task_it_runs_every_time_and_stores_nothing(tmp_path):
    work = Work(live := threading.Event(), (1, 2))
    assert await durable_step("key", work) is live
    assert await durable_step("key", work, dumps=json.dumps, loads=json.loads) == [1, 2]
    assert not list(tmp_path.iterdir())


async def test_outside_a_task_one_warning_says_that_it_is_not_stored(caplog):
    work = Work(1, 2)
    assert [await durable_step("key", work, name="at_the_top") for _ in range(2)] == [1, 2]
    assert caplog.text.count("The step `at_the_top` is not being stored") == 1


async def test_step_runs_inside_a_flyte_trace_of_its_name(in_task):
    async def in_a_trace():
        return flyte.ctx().action != flyte.ctx().task_action

    async def body():
        return await in_a_trace(), await durable_step("key", in_a_trace, name="ask_model")

    with mock.patch("flyte.trace", wraps=flyte.trace) as trace:
        assert await in_task(body) == (False, True)
    assert [call.args[0].__name__ for call in trace.call_args_list] == ["ask_model"]
