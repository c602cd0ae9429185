"""The queue of jobs: tickets that each tell workers to look at one job at some time.

A job's log decides whether it runs. Its ticket is created before the write that calls for it, so a crash can leave a
ticket too many, which a worker throws away, but never one too few.
"""

import math
import time
import uuid
from collections.abc import Iterable

from .._codec import Json, digest
from . import signals
from .protocol import Records

FOLDER = "queue"


async def add(records: Records, run_id: str, job: str, *, due: float | None = None, wait: str | None = None) -> None:
    """Have a job looked at now, or when it is `due`. `wait` is the id of a wait that is about to be answered."""
    if due is None:
        name = f"{math.floor(time.time() * 1000):014}-{_key(run_id)}-{uuid.uuid4().hex[:8]}"
    else:  # Asking twice for one time makes one ticket.
        name = f"{math.ceil(due * 1000):014}-{_key(run_id)}-0"
    await records.create(FOLDER, name, {"run": run_id, "job": job, "wait": wait})


def announce() -> None:
    """Tell this process's workers that a ticket's job is ready."""
    signals.ring(FOLDER)


async def due(records: Records) -> dict[str, list[str]]:
    """The names of the tickets whose time has come, by a key for their job, and oldest first."""
    by_job: dict[str, list[str]] = {}
    for name in await records.names(FOLDER, before=f"{math.floor(time.time() * 1000) + 1:014}"):
        by_job.setdefault(name.split("-")[1], []).append(name)
    return by_job


async def read(records: Records, names: Iterable[str]) -> dict[str, Json]:
    return await records.read(FOLDER, names)


def age(name: str) -> float:
    return time.time() - int(name.partition("-")[0]) / 1000


async def remove(records: Records, names: Iterable[str]) -> None:
    await records.delete(FOLDER, names)


async def remove_all(records: Records, run_ids: Iterable[str]) -> None:
    if keys := set(map(_key, run_ids)):
        await remove(records, [name for name in await records.names(FOLDER) if name.split("-")[1] in keys])


def _key(run_id: str) -> str:
    return digest(run_id, 20)
