"""How the console's pages grow with the store: `python -m bench.console FOLDER`, in a clean environment.

The stores stay in the folder, so a second call with the same folder only measures.
"""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import sys
import time
from pathlib import Path

import httpx
from fastapi import Request

from flyteplugins.agents.core import Runs, RunSuspended, ask_user
from flyteplugins.agents.core._journal.choice import Stores
from flyteplugins.agents.core._journal.protocol import StoredRun
from flyteplugins.agents.core.adapter import Answer, Call, Outcome, Prompt, RunOptions, open_run
from flyteplugins.agents.core.web import User, create_app

from . import workloads
from .scale import use
from .tables import row, spread, table

_SIZES = (1000, 100_000)
_TENANTS = 10
_RARE = 10  # How many runs wait, have failed and are cancelled, in a store of any size.
_ROUNDS = 15
_SCOPED = {"x-tenant": "t0"}


async def record(run_id: str, tenant: int, ending: str = "finished") -> None:
    """Make a run of three turns."""

    async def ask(number: int) -> Answer:
        return Answer(payload=None, calls=[Call(workloads.call_id(), "page", {"number": number})])

    async def read(number: int) -> Outcome:
        if ending == "waiting" and number == 2:
            await ask_user("Read on?", answer_type=bool)
        return Outcome(value=await workloads.page(number))

    options = RunOptions(run_id=run_id, labels={"tenant": f"t{tenant}"}, on_wait="suspend")
    with contextlib.suppress(RunSuspended, EOFError):
        async with open_run(sdk="bench", name="reader", input="Read three pages.", options=options) as run:
            for number in range(3):
                answer = await run.branch().turn(Prompt(model="instant"), functools.partial(ask, number))
                await run.branch().call(answer.calls[0], functools.partial(read, number))
            if ending != "finished":
                raise EOFError
            run.finish(workloads.DONE, None)
    if ending == "cancelled":
        await Runs().cancel(run_id)


async def fill(count: int) -> None:
    """Give the current store `count` runs. Most are copies of one finished run for each tenant."""
    store, originals = Stores().shared, []
    for tenant in range(_TENANTS):
        await record(f"run-{tenant}-of-many", tenant)
        originals.append((await store.read(f"run-{tenant}-of-many")).entries)
    for ending in ("waiting", "failed", "cancelled"):
        for number in range(_RARE):
            await record(f"{ending}-{number}", number % 2, ending)

    def copy(number: int) -> StoredRun:
        entries = [dataclasses.replace(one, time=one.time - number) for one in originals[number % _TENANTS]]
        return StoredRun(f"run-{number}-of-many", "", entries)

    numbers = range(_TENANTS, count - 3 * _RARE)
    for start in range(0, len(numbers), 1000):
        await store.add([copy(number) for number in numbers[start : start + 1000]])


def pages(count: int) -> dict[str, tuple[str, dict[str, str], str]]:
    """Each page's address, the request's headers, and a text that the page must have."""
    return {
        "The inbox": ("/", {}, "waiting-9"),
        "The inbox, for a scoped user": ("/", _SCOPED, "waiting-8"),
        "The list": ("/runs", {}, "cancelled-9"),
        "The list, for a scoped user": ("/runs", _SCOPED, "run-20-of-many"),
        "The list, by label": ("/runs?label=tenant=t3", {}, "run-23-of-many"),
        "The list of finished runs": ("/runs?status=finished", {}, "run-11-of-many"),
        "The list of failed runs": ("/runs?status=failed", {}, "failed-9"),
        "The list of failed runs, for a scoped user": ("/runs?status=failed", _SCOPED, "failed-8"),
        "The list of cancelled runs": ("/runs?status=cancelled", {}, "cancelled-9"),
        "The list of cancelled runs, for a scoped user": ("/runs?status=cancelled", _SCOPED, "cancelled-8"),
        "A page 200 runs from the end": (f"/runs?after=run-{count - 230}-of-many", {}, f"run-{count - 220}-of-many"),
        "Find by id": ("/runs?q=run-500-of-many", {}, "run-500-of-many"),
        "Find by the start of an id": ("/runs?q=run-500-", {}, "run-500-of-many"),
        "Find by a start that most ids have": ("/runs?q=run-", {}, "is ambiguous"),
        "A run": ("/run?id=run-500-of-many", {}, "run-500-of-many"),
    }


async def main(folder: Path) -> None:
    stores: dict[int, Runs] = {}
    for count in _SIZES:
        use("FLYTE_AGENTS_HOME", home := folder / f"console-{count}")
        if not home.exists():
            await fill(count)
        stores[count] = Runs()

    def authenticate(request: Request) -> User:
        tenant = request.headers.get("x-tenant")
        return User(name="bench", labels={"tenant": tenant} if tenant else {}, can_decide=True)

    async def milliseconds(count: int, page: str) -> float:
        address, headers, expected = pages(count)[page]
        began = time.process_time()
        response = await clients[count].get(address, headers=headers, follow_redirects=True)
        spent = time.process_time() - began
        assert response.status_code == (400 if expected == "is ambiguous" else 200), (page, response.status_code)
        assert expected in response.text, page
        return 1000 * spent

    clients = {
        count: httpx.AsyncClient(
            transport=httpx.ASGITransport(create_app(runs, authenticate=authenticate)), base_url="http://localhost"
        )
        for count, runs in stores.items()
    }
    table("Page", *(f"{count:,} runs, ms of CPU" for count in _SIZES), "Ratio")
    for page in pages(0):
        # The first round is left out, since it loads the templates and the prices.
        pairs = [[await milliseconds(count, page) for count in _SIZES] for _ in range(_ROUNDS + 1)][1:]
        row(page, *map(spread, zip(*pairs, strict=True)), spread((many / few for few, many in pairs), 2))


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # Each run that waits would print its question.
    asyncio.run(main(Path(sys.argv[1])))
