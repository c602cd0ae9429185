"""The local journal's index of runs: the tables `listings` and `labels`."""

import json
import sqlite3
from collections.abc import Mapping

from .._codec import dumps
from .._records.state import RunState
from .log import Listing, state_from
from .protocol import Index
from .schema import UnusableRunError
from .sqlite_entries import checksum, read_entries, run_key

_PAGE = 200
_MOST_COUNTED = 20_000
# A cancelled run has no summary, and few finished ones lack one.
_MAY_BE_CANCELLED = "summary IS NULL AND NOT unfinished"
_UNINDEXED = "SELECT id, origin FROM listings JOIN runs ON key = run WHERE started IS NULL LIMIT ?"
_DAMAGED = Listing(started=0, parent=None)


def update(db: sqlite3.Connection, key: int, length: int, listing: Listing) -> None:
    """Set a run's listing, as it is after `length` entries."""
    text = listing.summary and dumps(listing.summary)
    db.execute(
        "UPDATE listings SET started = :started, parent = :parent, unfinished = NOT :finished, asking = :asking, "
        "outermost = NOT EXISTS (SELECT 1 FROM runs WHERE id = :parent), summary = :text, checksum = :checksum "
        "WHERE run = :key",
        vars(listing) | {"key": key, "text": text, "checksum": text and checksum(key, length, text.encode())},
    )
    if listing.labels:  # A run never loses or changes a label.
        rows = [(key, label, listing.started) for label in _hashes(listing.labels)]
        db.executemany("INSERT OR IGNORE INTO labels VALUES (?, ?, ?)", rows)


def _hashes(labels: Mapping[str, str]) -> list[int]:
    return [run_key(json.dumps(label)) for label in labels.items()]


def has_unindexed_runs(db: sqlite3.Connection) -> bool:
    return bool(db.execute(_UNINDEXED, (1,)).fetchall())


def index_some_runs(db: sqlite3.Connection) -> None:
    """Index a batch of the runs that an earlier release recorded. Small batches keep writers from waiting long."""
    for run_id, origin in db.execute(_UNINDEXED, (_PAGE,)).fetchall():
        try:
            state = RunState.of(run_id, origin, read_entries(db, run_id, results=False))
            update(db, run_key(run_id), state.length, Listing.of(state))
        except UnusableRunError:  # It is listed all the same, and whoever reads it is told of the damage.
            (key,) = db.execute("SELECT key FROM runs NOT INDEXED WHERE id = ?", (run_id,)).fetchone()
            update(db, key, 0, _DAMAGED)


def summarised_state(db: sqlite3.Connection, run_id: str) -> RunState | None:
    """A run's state from its summary, if that is intact and the run has no later entry."""
    key = run_key(run_id)
    query = "SELECT CAST(summary AS BLOB), checksum, length FROM listings JOIN runs ON key = run WHERE run = ?"
    for text, stored_checksum, length in db.execute(query, (key,)).fetchall():
        if text and checksum(key, length, text) == stored_checksum:
            return state_from(json.loads(text))
    return None


def page(
    db: sqlite3.Connection, index: Index, labels: Mapping[str, str], before: tuple[float, int], cancelled: bool
) -> list[tuple[float, int, str]]:
    """The start time, key and id of the next runs in an index that have these labels, newest first."""
    condition = "listings.started IS NOT NULL" if index is Index.ALL else index.value
    if cancelled:  # This leaves in some nested runs, since a second condition could draw SQLite to the longer index.
        condition = _MAY_BE_CANCELLED
    hashes = _hashes(labels)
    source, tables, looked_up = "listings", "listings", len(hashes)
    if hashes and not ((cancelled or index is Index.UNFINISHED) and _is_shorter_than_label(db, condition, hashes[0])):
        # CROSS JOIN makes SQLite walk the first label's runs, and look up the rest for each.
        source, tables, looked_up = "labels", "labels CROSS JOIN listings USING (run)", looked_up - 1
        condition += " AND label = ?"
    condition += (
        f" AND EXISTS (SELECT 1 FROM labels AS other WHERE other.run = {source}.run AND other.label = ?)" * looked_up
    )
    return db.execute(
        f"SELECT {source}.started, run, id FROM {tables} CROSS JOIN runs ON key = run WHERE {condition} "
        f"AND ({source}.started, {source}.run) < (?, ?) ORDER BY {source}.started DESC, {source}.run DESC LIMIT ?",
        (*hashes, *before, _PAGE),
    ).fetchall()


def _is_shorter_than_label(db: sqlite3.Connection, condition: str, label: int) -> bool:
    """Whether fewer runs meet `condition` than have a label. A few failed runs may lie among a tenant's thousands."""
    count = "SELECT count(*) FROM (SELECT 1 FROM {} LIMIT ?)"
    (meeting,) = db.execute(count.format(f"listings WHERE {condition}"), (_MOST_COUNTED,)).fetchone()
    (labelled,) = db.execute(count.format("labels WHERE label = ?"), (label, meeting + 1)).fetchone()
    return bool(meeting < min(labelled, _MOST_COUNTED))


def children(db: sqlite3.Connection, run_id: str) -> list[str]:
    query = "SELECT id FROM listings JOIN runs ON key = run WHERE parent = ? ORDER BY started"
    return [child for (child,) in db.execute(query, (run_id,))]
