"""What a store keeps for `Runs.watch` beside the logs, in two folders for each outermost run."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from .._codec import digest
from .._errors import UnreadableRunError
from .protocol import Store

_PARENT = "watch"


@dataclass(frozen=True, kw_only=True)
class TextPiece:
    """A part of an answer that is still arriving. The names of the records sort in the order of the text.

    Attributes:
        attempt: The attempt of the run `run_id` that asked for the answer.
        offset: How many characters came before this piece. It is 0 again if the turn is asked again.
    """

    run_id: str
    attempt: int
    path: str
    model: str
    offset: int
    text: str


def text_folder(outermost_id: str) -> str:
    """Where a job's unfinished turns have their `TextPiece`s."""
    return f"{_PARENT}/{digest(outermost_id, 32)}/text"


def cursor_folder(outermost_id: str) -> str:
    """Where watchers keep the positions that are too large for a cursor."""
    return f"{_PARENT}/{digest(outermost_id, 32)}/cursors"


async def remove_all(store: Store, run_ids: Iterable[str]) -> None:
    """Remove what was kept for those of these runs that have been deleted."""
    if not (used := set(await store.records.folders(_PARENT))):
        return
    for run_id in run_ids:
        folders = used & {text_folder(run_id), cursor_folder(run_id)}
        with contextlib.suppress(UnreadableRunError):  # It is still there.
            if folders and not await store.get(run_id, summary=True):
                for folder in folders:
                    await store.records.delete(folder, await store.records.names(folder))
