"""What a run and its child tasks on a cluster tell each other. Only the run itself can write to its log.

A backend starts a task again if its pod is lost, or if it has forgotten that the task has finished. So a task that
must not be repeated needs a permit, which only its first start can use. Without one, as in a copy of the run in
another store, it never acts.
"""

import uuid
from dataclasses import dataclass

from .._codec import Json, digest
from .protocol import Records

PARENT = "tasks"
_SHARED_BUDGET = "shared-budget"


def folder_of(run_id: str) -> str:
    return f"{PARENT}/{digest(run_id, 32)}"


@dataclass(frozen=True)
class Permit:
    """The right to act once. `id` is that of the run's `UnsafeStarted` entry, and `url` is the store's."""

    url: str
    run_id: str
    id: str

    async def grant(self, records: Records) -> None:
        await records.create(folder_of(self.run_id), self.id, {})

    async def use(self, records: Records) -> bool:
        """Return whether the caller may act. If so, nobody else ever may."""
        folder, own = folder_of(self.run_id), {"by": uuid.uuid4().hex}
        is_granted = bool(await records.read(folder, [self.id]))
        return is_granted and await records.create(folder, f"{self.id}-used", own) == own

    async def keep_report(self, records: Records, report: Json) -> None:
        await records.create(folder_of(self.run_id), f"{self.id}-report", report)

    async def report(self, records: Records) -> Json:
        """What the task that used the permit has reported, or `None` if it has not got that far."""
        return next(iter((await records.read(folder_of(self.run_id), [f"{self.id}-report"])).values()), None)


async def share_budget(records: Records, run_id: str) -> None:
    """Tell a run that a task spends its budget too."""
    await records.create(folder_of(run_id), _SHARED_BUDGET, {})


async def is_budget_shared(records: Records, run_id: str) -> bool:
    return bool(await records.read(folder_of(run_id), [_SHARED_BUDGET]))
