"""A retry repeats a step's edit to an object of the caller's that cannot be stored whole, or else it stops."""

import dataclasses
import threading

import numpy as np
import pytest

from flyteplugins.agents.core import Runs, UnstorableResultError, step, tool


class Account:
    def __init__(self, owner=None):
        self.total, self._tags, self.owner, self.parts = 100, [], owner, []


class Slotted:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 100


@dataclasses.dataclass
class Services:
    lock: object = dataclasses.field(default_factory=threading.Lock)
    total: int = 100


class Client:
    def __init__(self):
        self.calls, self.connected, self._sent, self._lock = 0, False, [], threading.Lock()

    def send(self):
        self.calls += 1
        self._sent.append(Account())

    def connect(self):
        self.connected, self.token, self._socket = True, "s3cret", object()


class Job:
    """A pipeline that edits an object, and then fails once in the step that reads it."""

    def __init__(self, change, view, edits=1, **options):
        self.edits, self.reads = 0, 0

        async def edit(state: dict) -> None:
            self.edits += 1
            change(state["it"])

        async def read(state: dict) -> dict:
            self.reads += 1
            if self.reads == 1:
                raise ConnectionError
            return {"seen": view(state["it"])}

        self.pipeline = step(read)
        for _ in range(edits):
            self.pipeline = step(tool(edit, **options)) >> self.pipeline

    async def run(self, value, **options):
        return (await self.pipeline.run(state={"it": value}, run_id="r", **options))["seen"]

    async def fail(self, value):
        with pytest.raises(ConnectionError):
            await self.run(value)


def discount(account):
    account.total -= 10


@pytest.mark.parametrize(
    ("make", "change", "view", "expected"),
    [
        (Account, discount, lambda it: it.total, 80),
        (Slotted, discount, lambda it: it.total, 80),
        (Services, discount, lambda it: it.total, 80),
        (Account, lambda it: it._tags.append((1,)), lambda it: it._tags, [(1,), (1,)]),
        (Account, lambda it: setattr(it, "note", "new"), lambda it: it.note, "new"),
        (lambda: Account(Account()), lambda it: discount(it.owner), lambda it: it.owner.total, 80),
        (lambda: [Account()], lambda it: discount(it[0]), lambda it: it[0].total, 80),
        (Client, Client.send, lambda it: it.calls, 2),
    ],
    ids=["object", "slots", "beside a lock", "private", "new attribute", "nested", "in a list", "client"],
)
async def test_edited_attributes_are_set_again(make, change, view, expected):
    job = Job(change, view, edits=2)
    await job.fail(make())
    assert await job.run(value := make(), on_drift="raise") == expected
    assert (view(value), job.edits) == (expected, 2)


async def test_client_that_connected_is_left_as_it_is(caplog):
    job = Job(Client.connect, lambda it: it.connected)
    await job.fail(Client())
    assert "A step changed `it.connected` in place" in caplog.text
    assert (await job.run(Client()), job.edits) == (False, 1)
    assert "s3cret" not in repr(await Runs().export("r"))


def double(array):
    array *= 2


def frame():
    import pandas  # It is slow to import, and only these tests need it.

    return pandas.DataFrame({"price": [1, 2], "name": ["a", "b"]})


UNSTORABLE = pytest.mark.parametrize(
    ("make", "change", "view", "expected"),
    [
        (lambda: np.ones(2), double, lambda it: it.tolist(), [4, 4]),
        (lambda: Services(total=np.ones(2)), lambda it: double(it.total), lambda it: it.total.tolist(), [4, 4]),
        (Account, lambda it: it.parts.append(Account()), lambda it: len(it.parts), 2),
        (frame, lambda it: it.replace({"price": {1: 2, 2: 3}}, inplace=True), lambda it: it.price.tolist(), [3, 3]),
    ],
    ids=["array", "array in an object", "new object", "frame"],
)


@UNSTORABLE
async def test_retry_that_lacks_an_edit_stops_until_the_step_is_rerun(make, change, view, expected):
    job = Job(change, view, edits=2)
    await job.fail(make())
    with pytest.raises(UnstorableResultError, match=r'edited `it\S*` in place.*on_drift="rerun"'):
        await job.run(make())
    assert (job.edits, job.reads) == (2, 1)
    assert await job.run(make(), on_drift="rerun") == expected
    with pytest.raises(UnstorableResultError):  # A finished run would return the object without its edits.
        await job.run(make())


@UNSTORABLE
@pytest.mark.parametrize("on_drift", ["continue", "rerun"])
async def test_retry_with_the_edited_object_goes_on(make, change, view, expected, on_drift):
    job = Job(change, view, edits=2)
    await job.fail(value := make())
    assert (await job.run(value, on_drift=on_drift), job.edits) == (expected, 2)


async def test_edit_that_makes_an_object_unstorable_stops_the_retry():
    job = Job(lambda it: setattr(it, "total", np.ones(2)), repr)
    await job.fail(Services(lock=None))
    with pytest.raises(UnstorableResultError, match=r"edited `it\.total` in place"):
        await job.run(Services(lock=None))


async def test_unsafe_step_is_not_run_again_for_its_edit():
    job = Job(double, lambda it: it.tolist(), retry_safe=False)
    await job.fail(np.ones(2))
    with pytest.raises(UnstorableResultError):
        await job.run(np.ones(2), on_drift="rerun")
    assert (job.edits, job.reads) == (1, 1)
