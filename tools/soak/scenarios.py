"""The storm, and the scenarios beside it: a migration, a second writer, a crowd and a full disk."""

import contextlib
import itertools
import random
import shutil
import threading
import traceback
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from cluster.s3 import BUCKET

from . import tour
from .attempt import PATIENCE
from .disk import empty_wal, small_disk
from .draws import any_job, plain_job
from .forks import Forks
from .job import Job
from .journal import Journal, ObjectJournal
from .kills import Kill
from .tally import Tally
from .trial import Trial

_RUNS_PER_JOURNAL = 3
_KILLS_PER_MEMBER = 2
_KILLS_PER_STOP = 2
_KILLS_UNDER_A_WORKER = 6  # Its pause before a retry doubles with each death that follows no recorded step.


@dataclass(kw_only=True)
class Soak:
    """Every choice comes from the seed and the job's label, so it is the same whichever other jobs run.

    Attributes:
        folder: Where the journal and logs of a job with a violation are kept.
        kills_per_run: After this many, a run is left to finish.
        s3: The variables that lead to an S3 server, if there is one.
        fault: The safeguard to take out of the product.
    """

    seed: int
    forks: Mapping[str, Forks]
    folder: Path
    tally: Tally
    kills_per_run: int = 4
    s3: Mapping[str, str] | None = None
    fault: str | None = None
    # Flyte's folder for a local run is named after the run, and two soaks may share a seed.
    _suffix: str = field(default_factory=lambda: uuid.uuid4().hex[:6])

    def warm_up(self, kind: str) -> None:
        """Runs that nobody kills, which show the fork server what else to import."""
        for number, (shape, host) in enumerate([("sub-agent", "Flyte task"), ("MCP server", "worker")]):
            name, rng = self._draw(f"{kind}-calm-{number}")
            job = replace(plain_job(rng, name, kind, shape), host=host)
            with self._journal(name, job.store) as journal, self._trial(job, journal, ["not killed"]) as trial:
                if trial.attempt().output:
                    self.forks[kind].preload(trial.folder)

    def tour(self, kind: str) -> None:
        """A run for each feature and entry point. Its first kill is certain, and its second is drawn."""
        for number, stop in enumerate(tour.stops(self.forks[kind].sdk(kind), has_s3=bool(self.s3))):
            name, rng = self._draw(f"{kind}-tour-{number}")
            job = tour.job_at(stop, rng, name, kind)
            with self._journal(name, job.store) as journal, self._trial(job, journal, job.features) as trial:
                trial.batter(self._kills(rng, trial, _KILLS_PER_STOP, certain=True))
                trial.require_a_kill()
        # The storm's own rounds count from 0.
        self.migration(kind, -1, 1, certain=True)
        self.rival(kind, -2, 1, takes_over=True, certain=True)
        self.rival(kind, -3, 1, takes_over=False, certain=True)

    def storm(self, kind: str, number: int, most: int) -> int:
        """A few runs on one journal, each killed again and again. Returns how many kills that took, up to `most`."""
        name, rng = self._draw(f"{kind}-{number}")
        store = rng.choices(["SQLite", "folder store", "S3" if self.s3 else "folder store"], [11, 7, 2])[0]
        said, kills = defaultdict[str | None, list[str]](list), 0
        with self._journal(name, store) as journal:
            for run in range(_RUNS_PER_JOURNAL):
                name, rng = self._draw(f"{kind}-{number}-{run}")
                job = any_job(rng, name, kind, self.forks[kind].sdk(kind), store)
                with self._trial(job, journal, job.features, said[job.memory_key]) as trial:
                    if trial.batter(self._kills(rng, trial, most - kills)).output and job.memory_key:
                        said[job.memory_key].append(job.prompt)
                kills += trial.oracle.counts["kills"]
                if kills >= most or trial.oracle.violations:
                    break
        return kills

    def migration(self, kind: str, number: int, most: int, *, certain: bool = False) -> int:
        """As `storm`, with a journal of format 1. With `certain`, the run cannot outrun its first kill."""
        name, rng = self._draw(f"{kind}-{number}")
        job = Job(
            name=name, kind=kind, shape="migration", store=rng.choice(["SQLite", "folder store"]), power_cuts=True
        )
        with self._journal(name, job.store) as journal, self._trial(job, journal, job.features) as trial:
            trial.batter(self._kills(rng, trial, most, certain=certain))
            if certain:
                trial.require_a_kill()
        return trial.oracle.counts["kills"]

    def rival(self, kind: str, number: int, most: int, *, takes_over: bool, certain: bool = False) -> int:
        """More attempts start while the first one is waiting for the model.

        They must be refused. If they are retries of a cluster task, they take over, and the first must stop instead.
        """
        name, rng = self._draw(f"{kind}-{number}")
        stores = ["folder store", *(["S3"] if self.s3 else []), *([] if takes_over else ["SQLite"])]
        job = replace(plain_job(rng, name, kind), store=rng.choice(stores))
        rows, moment = [*job.features, "takeover" if takes_over else "second writer"], rng.randint(1, 2)
        with self._journal(name, job.store) as journal, self._trial(job, journal, rows) as trial:
            trial.patches["takes_over"] = takes_over
            kills = self._kills(rng, trial, most)

            def first_kill(after: int) -> Kill | None:
                return Kill(turn=job.last_turn) if certain else Kill(after=after) if most else None

            def refused(error: str, who: str) -> None:
                trial.oracle.require(error == "RunConflictError", f"{who} was not stopped, and ended with {error!r}")

            def start_rival(turn: str) -> None:
                if turn == f"{name}/support/{moment}" and len(trial.attempts) == 1:
                    if takes_over:  # The kill comes after a live step, by when the run has been taken over.
                        trial.attempt(first_kill(rng.randint(2, 4)))
                    else:
                        refused(trial.attempt(may_fail=True).error_name, "the second writer")

            trial.on_request = start_rival
            if takes_over:
                refused(trial.attempt(may_fail=True).error_name, "the attempt that was taken over")
            else:
                trial.attempt(first_kill(6))
            if not trial.oracle.violations:
                trial.batter(kills)
            if certain:
                trial.require_a_kill()
        return trial.oracle.counts["kills"]

    def crowd(self, size: int) -> None:
        """Processes that create one journal together, and all have it open at once. Every other one is killed."""
        everyone, members = threading.Barrier(size), list[Trial]()

        def member(number: int, kind: str) -> None:
            name, rng = self._draw(f"crowd-{number}")
            job = replace(plain_job(rng, name, kind), memory_key=kind, approver=rng.choice(["callback", "operator"]))
            kills = [Kill.drawn(rng, job) for _ in range(number % 2 * _KILLS_PER_MEMBER)]
            with self._trial(job, journal, [*job.features, "crowd"]) as trial:

                def meet(_: str) -> None:
                    trial.on_request = lambda _: None
                    everyone.wait(PATIENCE - 10)

                trial.on_request = meet
                trial.batter(replace(kill, after=kill.after or 1) for kill in kills)
            members.append(trial)

        journal = Journal(self.folder / "journal-crowd", shared=True)
        with ThreadPoolExecutor(size) as pool:
            list(pool.map(member, range(size), itertools.cycle(self.forks)))
        for trial in members:  # A later writer must not have undone an earlier one's work.
            trial.oracle.violations.clear()
            trial.oracle.inspect(journal.read(trial.job))
            self._note(trial, ["crowd"], Counter())

    def full_disk(self, kind: str, number: int) -> None:
        """The disk fills during a run, is still full for its retry, and then has room."""
        name, rng = self._draw(f"{kind}-disk-{number}")
        job, requests = plain_job(rng, name, kind), itertools.count(1)
        moment, room = rng.randint(1, 2), rng.randrange(0, 65_536, 4096)
        with (
            small_disk(self.folder / f"disk-{name}") as disk,
            self._trial(job, Journal(disk.folder), [f"full disk ({disk.name})"]) as trial,
        ):

            def fill_at_its_moment(_: str) -> None:
                if next(requests) == moment:
                    empty_wal(trial.journal.home)
                    disk.fill(trial.attempts[-1].pid, room)

            trial.on_request = fill_at_its_moment
            endings = [trial.attempt(may_fail=True)]
            trial.oracle.require(endings[0].error, "the run did not fail on a full disk")
            trial.on_fork = lambda pid: disk.fill(pid, 0)
            endings.append(trial.attempt(may_fail=True))
            for error in (ending.error for ending in endings if ending.error):
                clear = error.startswith(f"JournalError: The journal {trial.journal.home}") and disk.complaint in error
                trial.oracle.require(clear, f"the error for a full disk is {error}")
            trial.on_fork = lambda _: None
            disk.free()
            trial.attempt()

    def _draw(self, label: str) -> tuple[str, random.Random]:
        return f"{label}-{self._suffix}", random.Random(f"{self.seed}/{label}")

    def _kills(self, rng: random.Random, trial: Trial, most: int, *, certain: bool = False) -> Iterator[Kill]:
        most = min(most, self.kills_per_run, _KILLS_UNDER_A_WORKER if trial.job.host == "worker" else most)
        while certain and not trial.oracle.counts["kills"]:  # An attempt may stop for a person before it gets there.
            yield Kill.certain(rng, trial.job)
        while trial.oracle.counts["kills"] < most:
            yield Kill.drawn(rng, trial.job)

    @contextlib.contextmanager
    def _journal(self, name: str, store: str) -> Iterator[Journal]:
        """A new journal. It is deleted afterwards, unless one of its jobs has left evidence."""
        disk = self.folder / f"journal-{name}"
        if store == "S3":
            yield ObjectJournal(disk, f"s3://{BUCKET}/{name}", self.s3)
        else:
            yield Journal(disk) if store == "SQLite" else ObjectJournal(disk)
        if not (disk / "keep").exists():
            shutil.rmtree(disk)

    @contextlib.contextmanager
    def _trial(self, job: Job, journal: Journal, rows: list[str], earlier: Sequence[str] = ()) -> Iterator[Trial]:
        trial = Trial(job, self.forks[job.kind], journal, self.folder / job.name, earlier)
        trial.patches["fault"] = self.fault
        try:
            with trial:
                yield trial
        except Exception:  # noqa: BLE001 - a long storm must go on, and this still fails it
            trial.oracle.require(False, f"the harness raised {traceback.format_exc()}")
        self._note(trial, rows, trial.oracle.counts + Counter(runs=1))
        if trial.oracle.violations:
            (journal.disk / "keep").touch()
        else:
            shutil.rmtree(trial.folder, ignore_errors=True)

    def _note(self, trial: Trial, rows: list[str], counts: Counter[str]) -> None:
        self.tally.add(rows, counts, trial.oracle.violations)
        if trial.oracle.violations:
            print(f"VIOLATION in {trial.job}", *trial.oracle.violations, sep="\n  ", flush=True)
