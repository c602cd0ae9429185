"""Requests to cancel a run. Only a run's one writer can add to its log, so a request waits here until that has."""

import contextlib
from collections.abc import Iterable

from .._codec import Json, digest
from . import signals
from .protocol import Records, Store

_FOLDER = "cancellations"


async def request(records: Records, run_id: str, details: dict[str, Json]) -> Json:
    """Ask for a run to be cancelled, and return the first such request."""
    first = await records.create(_FOLDER, _name(run_id), details)
    signals.ring(_FOLDER)
    return first


async def requested(records: Records, run_id: str) -> Json:
    return (await records.read(_FOLDER, [_name(run_id)])).get(_name(run_id))


def expecting(store: Store, run_id: str, callback: signals.Callback) -> contextlib.AbstractContextManager[None]:
    return signals.expecting(store, _FOLDER, _name(run_id), callback, is_small=True)


async def remove(records: Records, run_ids: Iterable[str]) -> None:
    await records.delete(_FOLDER, map(_name, run_ids))


async def among(records: Records, run_ids: Iterable[str]) -> list[str]:
    """Those of the runs that have a request."""
    names = set(await records.names(_FOLDER))
    return [run_id for run_id in run_ids if _name(run_id) in names]


def _name(run_id: str) -> str:
    return digest(run_id, 32)
