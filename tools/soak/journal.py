"""Reads a journal from outside, without changing it."""

import asyncio
import contextlib
import json
import shutil
import sqlite3
import tempfile
from collections.abc import Mapping
from pathlib import Path

from flyteplugins.agents.core import JournalError
from flyteplugins.agents.core._journal import schema
from flyteplugins.agents.core._journal.bucket import Bucket
from flyteplugins.agents.core._journal.database import FILE_NAME
from flyteplugins.agents.core._journal.object_folder import RUNS, RunFolder, unseal
from flyteplugins.agents.core._journal.sqlite_entries import read_entries

from .job import Job
from .recorded import Recorded


class Journal:
    """A SQLite journal in `home`, within the folder `disk` that a power cut hits.

    A `shared` one is read in place. Any other is read from a copy, which leaves recovery to the next attempt.

    Attributes:
        environment: The variables that lead an attempt to it.
    """

    def __init__(self, disk: Path, *, shared: bool = False) -> None:
        disk.mkdir(parents=True, exist_ok=True)
        self.disk, self.home = disk, disk / "store"
        self.environment = {"FLYTE_AGENTS_HOME": str(self.home)}
        self._shared = shared

    def read(self, job: Job, *, check_file: bool = True) -> Recorded:
        with tempfile.TemporaryDirectory() as copy:
            for file in () if self._shared else self.home.glob(f"{FILE_NAME}*"):
                if not file.name.endswith("-shm"):
                    shutil.copy(file, copy)
            if not (path := (self.home if self._shared else Path(copy)) / FILE_NAME).exists():
                return Recorded()
            try:
                with contextlib.closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as db:
                    db.execute("BEGIN")
                    return _read_database(db, job, check_file) if schema.version(db) else Recorded()
            except (sqlite3.Error, schema.UnusableError) as error:
                return Recorded(damage=[str(error)])


class ObjectJournal(Journal):
    """A journal in a folder or, given a `url` and the variables that reach it, in a bucket."""

    def __init__(self, disk: Path, url: str | None = None, access: Mapping[str, str] | None = None) -> None:
        super().__init__(disk)
        self._url = url or str(self.home)
        self.environment = {"FLYTE_AGENTS_STORE": self._url, **(access or {})}
        self._bucket = Bucket(self._url)
        self._first_entries: dict[str, bytes] = {}

    def read(self, job: Job, *, check_file: bool = True) -> Recorded:
        try:
            return asyncio.run(self._read(job))
        except (JournalError, ValueError) as error:
            return Recorded(damage=[str(error)])

    async def _read(self, job: Job) -> Recorded:
        bucket, mark, runs = self._bucket, _mark(job).encode(), {}
        listed: dict[str, list[str]] = {}
        for path in await bucket.names(RUNS):
            name, _, file = path.partition("/")
            listed.setdefault(name, []).append(file)
        for name, files in listed.items():
            if mark not in self._first_entries.get(name, mark):  # It is an earlier job's.
                continue
            folder = RunFolder(bucket, name, name)
            folder.names = files
            batches = await folder.batches()
            if bodies := [body for batch in batches for body in batch.bodies]:
                self._first_entries[name] = bodies[0]
                if mark in bodies[0]:
                    runs[batches[0].head["run"]] = await folder.entries(batches)
        exchanges = await bucket.read("memory", await bucket.names("memory"))
        return Recorded.of(runs, await bucket.names("answers"), (unseal(one).head for one in exchanges.values()))


def _mark(job: Job) -> str:
    """A text that the first entry of each of the job's runs has. A stored journal has no other job's runs."""
    return "" if job.shape == "migration" else f"[{job.name}]"


def _read_database(db: sqlite3.Connection, job: Job, check_file: bool) -> Recorded:
    its_runs = db.execute(
        "SELECT id FROM runs JOIN entries ON run = key AND position = 1 WHERE instr(body, ?)", (_mark(job),)
    ).fetchall()
    answered = {name for (name,) in db.execute("SELECT name FROM records WHERE folder = 'answers'")}
    exchanges = [json.loads(body) for (body,) in db.execute("SELECT body FROM records WHERE folder GLOB 'memory/*'")]
    found = Recorded.of({run_id: read_entries(db, run_id) for (run_id,) in its_runs}, answered, exchanges)
    if check_file:
        found.damage += [problem for (problem,) in db.execute("PRAGMA integrity_check") if problem != "ok"]
        found.damage += [f"a row of {row[0]} refers to nothing" for row in db.execute("PRAGMA foreign_key_check")]
    return found
