"""What the harness changes in the product, within one forked process. The product has no hooks for any of it."""

import functools
from typing import Any
from unittest import mock

from flyteplugins.agents.core._journal import choice, disk
from flyteplugins.agents.core._journal.database import Database
from flyteplugins.agents.core._journal.object_folder import RunFolder
from flyteplugins.agents.core._journal.object_log import ClusterTask
from flyteplugins.agents.core._journal.objects import ObjectJournal

from .briefing import Briefing

_begin, _create = Database._transaction, RunFolder.create


async def _create_and_never_lose(folder: RunFolder, number: int, content: bytes) -> bool:
    await _create(folder, number, content)
    return True


# Each takes out one safeguard, so that a test can show that the storm notices.
FAULTS: dict[str, tuple[object, str, Any]] = {
    "commit-sync": (Database, "_transaction", lambda database, *, synced: _begin(database, synced=False)),
    "folder-sync": (disk, "sync_folder", lambda folder: None),
    "fence": (RunFolder, "create", _create_and_never_lose),
}


def apply(briefing: Briefing) -> None:
    if briefing.fault:
        mock.patch.object(*FAULTS[briefing.fault]).start()
    if briefing.takes_over:  # On a cluster, this comes from the task's context.
        as_task = functools.partial(ObjectJournal, task=ClusterTask("soak", briefing.number))
        mock.patch.object(choice, "ObjectJournal", as_task).start()
