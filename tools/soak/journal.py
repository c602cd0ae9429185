"""What a journal holds of one job, and who is writing to it, both seen from outside."""

import contextlib
import fcntl
import json
import os
import shutil
import sqlite3
import struct
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flyteplugins.agents.core._journal import schema
from flyteplugins.agents.core._journal.database import FILE_NAME
from flyteplugins.agents.core._journal.sqlite_entries import read_entries
from flyteplugins.agents.core._records import entries as records
from flyteplugins.agents.core._records.entries import Entry

from .job import RECEIPT, TURN, Job

# The bytes of the -shm file that SQLite locks: https://sqlite.org/walformat.html#wal_locks
_WRITE_LOCK, _RECOVERY_LOCK = 120, 122
_FLOCK = "hhqqi4x"


@dataclass
class Recorded:
    """Turns are known by their slots, and calls by their orders. `remembered` counts the exchanges in memory."""

    runs: dict[str, list[Entry]] = field(default_factory=dict)
    turns: set[str] = field(default_factory=set)
    started: set[str] = field(default_factory=set)
    finished: set[str] = field(default_factory=set)
    decided: set[str] = field(default_factory=set)
    remembered: int = 0
    damage: list[str] = field(default_factory=list)

    @property
    def committing(self) -> bool:
        """Whether memory has the exchange, and the run's own log does not say so yet."""
        paths = (entry.path for entries in self.runs.values() for entry in entries)
        return bool(self.remembered) and not any(path.startswith("$memory-saved") for path in paths)


class Journal:
    """A `shared` one is read in place. Any other is read from a copy, which leaves recovery to the next attempt."""

    def __init__(self, home: Path, *, shared: bool = False) -> None:
        self.home = home
        self._shared = shared
        # Closing any descriptor of a file drops all of a process's locks on it, so `writer` must not overlap a read.
        self.looking = threading.RLock()

    def writer(self) -> int | None:
        """The process that is inside a write transaction."""
        with self.looking, contextlib.suppress(FileNotFoundError), (self.home / f"{FILE_NAME}-shm").open("rb") as file:
            writing, recovering = (_holder(file.fileno(), byte) for byte in (_WRITE_LOCK, _RECOVERY_LOCK))
            return None if recovering else writing
        return None

    def read(self, job: Job, *, check_file: bool = True) -> Recorded:
        with self.looking, tempfile.TemporaryDirectory() as copy:
            for file in () if self._shared else self.home.glob(f"{FILE_NAME}*"):
                if not file.name.endswith("-shm"):
                    shutil.copy(file, copy)
            if not (path := (self.home if self._shared else Path(copy)) / FILE_NAME).exists():
                return Recorded()
            try:
                with contextlib.closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as db:
                    db.execute("BEGIN")
                    return _recorded(db, job, check_file) if schema.version(db) else Recorded()
            except (sqlite3.Error, schema.UnusableError) as error:
                return Recorded(damage=[str(error)])


def _holder(descriptor: int, byte: int) -> int | None:
    query = struct.pack(_FLOCK, fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
    kind, *_, pid = struct.unpack(_FLOCK, fcntl.fcntl(descriptor, fcntl.F_GETLK, query))
    return int(pid) if kind == fcntl.F_WRLCK else None


def _recorded(db: sqlite3.Connection, job: Job, check_file: bool) -> Recorded:
    found = Recorded()
    if check_file:
        found.damage += [problem for (problem,) in db.execute("PRAGMA integrity_check") if problem != "ok"]
        found.damage += [f"a row of {row[0]} refers to nothing" for row in db.execute("PRAGMA foreign_key_check")]
    its_runs = "SELECT id FROM runs JOIN entries ON run = key AND position = 1 WHERE instr(body, ?)"
    answered = {name for (name,) in db.execute("SELECT name FROM records WHERE folder = 'answers'")}
    for (run_id,) in db.execute(its_runs, (f"[{job.name}]",)).fetchall():
        found.runs[run_id] = read_entries(db, run_id)
        _add_steps(found, found.runs[run_id], answered)
    exchanges = db.execute("SELECT body FROM records WHERE folder GLOB 'memory/*'")
    found.remembered = sum(json.loads(body)["run"] in found.runs for (body,) in exchanges)
    return found


def _add_steps(found: Recorded, entries: list[Entry], answered: set[str]) -> None:
    arguments: dict[str, Any] = {}
    results, requests = set[tuple[str, str]](), dict[str, str]()
    for entry in entries:
        if entry.kind in ("turn", "outcome", "value", "memory", "decision"):
            if (entry.kind, entry.path) in results:
                found.damage.append(f"{entry.path} has a second {entry.kind}")
            results.add((entry.kind, entry.path))
        match entry:
            case records.Turn():
                found.turns.update(TURN.findall(entry.text))
                calls = enumerate(entry.calls or (), 1)
                arguments |= {entry.path.call(number): args for number, (_, _, args) in calls}
            case records.CallStarted():
                found.started.add((entry.args or arguments.get(entry.path, {})).get("order", ""))
            case records.CallFinished():
                found.finished.update(RECEIPT.findall(json.dumps([entry.result, entry.extra], ensure_ascii=False)))
            case records.ApprovalRequested():
                if requests.setdefault(entry.path, entry.id) != entry.id:
                    found.damage.append(f"{entry.path} has a second request")
                arguments[entry.path] = entry.args
                if entry.id in answered:
                    found.decided.add(entry.args["order"])
            case records.ApprovalDecided():
                found.decided.add(arguments[entry.path]["order"])
