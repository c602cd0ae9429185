"""The Flyte runs of a job, as numbered records.

Whoever creates the next record has chosen the name of the next Flyte run. A backend starts one run for a name, so
anybody may ask for that run again if its launcher has died. The next record is created only after this one's end.
"""

import dataclasses
from dataclasses import dataclass

from .._codec import Json, digest
from .._flyte.backend import FlyteRun
from .protocol import Records

PARENT = "launches"
_ENDED = "-ended"
_SETTINGS = "launch-settings"


def folder_of(run_id: str) -> str:
    return f"{PARENT}/{digest(run_id, 32)}"


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One Flyte run of the deployed task `task`. If it `has_ended`, that run will not touch the job again."""

    number: int
    task: str
    run: FlyteRun
    time: float
    has_ended: bool = False


async def latest(records: Records, run_id: str) -> Launch | None:
    folder = folder_of(run_id)
    names = await records.names(folder)
    name = max((one for one in names if not one.endswith(_ENDED)), default="")  # A killed deletion may leave a mark.
    if not (name and (found := (await records.read(folder, [name])).get(name))):
        return None
    run, has_ended = FlyteRun(**found["run"]), f"{name}{_ENDED}" in names
    return Launch(number=int(name), task=found["task"], run=run, time=found["time"], has_ended=has_ended)


async def create(records: Records, run_id: str, launch: Launch) -> bool:
    """Return whether this launch has got its number."""
    value = {"task": launch.task, "run": dataclasses.asdict(launch.run), "time": launch.time}
    stored = await records.create(folder_of(run_id), f"{launch.number:09}", value)
    return bool(stored["run"] == value["run"])


async def end(records: Records, run_id: str, launch: Launch) -> None:
    await records.create(folder_of(run_id), f"{launch.number:09}{_ENDED}", {})


async def keep_settings(records: Records, task: str, settings: dict[str, Json]) -> None:
    """Store a launcher's settings for a task, so that they also hold for the runs that others launch."""
    if await records.create(_SETTINGS, digest(task, 32), settings) != settings:
        await records.replace(_SETTINGS, digest(task, 32), settings)


async def settings(records: Records, task: str) -> dict[str, Json]:
    return next(iter((await records.read(_SETTINGS, [digest(task, 32)])).values()), {})
