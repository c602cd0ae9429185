"""The storm, the crowd and the full disk."""

import contextlib
import itertools
import random
import shutil
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from .disk import empty_wal, small_disk
from .forks import Forks
from .job import Job
from .journal import Journal
from .kills import Kill
from .trial import PATIENCE, Trial

_RUNS_PER_CONVERSATION = 3
_KILLS_PER_MEMBER = 2


class Soak:
    """Every choice comes from the seed and the job's label, so it is the same whichever other jobs run.

    Attributes:
        counts: What has happened, by the row of the summary.
    """

    def __init__(self, seed: int, forks: Mapping[str, Forks], folder: Path) -> None:
        self.counts = defaultdict[str, Counter[str]](Counter)
        self.violations: list[str] = []
        self._seed = seed
        self._forks = forks
        self._folder = folder
        # Flyte's folder for a local run is named after the run, and two soaks may share a seed.
        self._suffix = uuid.uuid4().hex[:6]
        self._lock = threading.Lock()

    def warm_up(self, kind: str) -> None:
        """A run that nobody kills, which shows the fork server what else to import."""
        job, _ = self._draw(f"{kind}-calm", kind)
        with self._trial(
            "not killed", replace(job, in_task=True), Journal(self._folder / job.name / "journal")
        ) as trial:
            if trial.attempt().output:
                self._forks[kind].preload(trial.folder)

    def storm(self, kind: str, kills: int) -> None:
        """Conversations of a few runs, each run killed again and again until an attempt gets to its end."""
        for number in itertools.count():
            journal, said = Journal(self._folder / f"journal-{kind}-{number}"), list[str]()
            for run in range(_RUNS_PER_CONVERSATION):
                if not kills or self.violations:
                    return
                job, rng = self._draw(f"{kind}-{number}-{run}", kind)
                with self._trial(kind, job, journal, said) as trial:
                    kills -= _batter(trial, (Kill.drawn(rng, kind) for _ in range(kills)))
                said.append(job.prompt)

    def crowd(self, size: int) -> None:
        """Processes that create one journal together, and all have it open at once. Every other one is killed."""
        journal, everyone = Journal(self._folder / "journal-crowd", shared=True), threading.Barrier(size)
        row, members = f"{size} on one journal", list[Trial]()

        def member(number: int, kind: str) -> None:
            job, rng = self._draw(f"crowd-{number}", kind)
            kills = [Kill.drawn(rng, kind) for _ in range(number % 2 * _KILLS_PER_MEMBER)]
            with self._trial(row, job, journal) as trial:

                def meet() -> None:
                    trial.on_request = lambda: None
                    everyone.wait(PATIENCE / 2)

                trial.on_request = meet
                _batter(trial, (replace(kill, after=kill.after or 1) for kill in kills))
            members.append(trial)

        with ThreadPoolExecutor(size) as pool:
            list(pool.map(member, range(size), itertools.cycle(self._forks)))
        for trial in members:  # A later writer must not have undone an earlier one's work.
            trial.oracle.violations.clear()
            trial.oracle.inspect(journal.read(trial.job))
            self._note(row, trial)

    def full_disk(self, kind: str, number: int) -> None:
        """The disk fills during a run, is still full for its retry, and then has room."""
        job, rng = self._draw(f"{kind}-disk-{number}", kind)
        # The error must be the run's own: not the operator's, nor Flyte's about its own files under a size limit.
        job, requests = replace(job, in_task=False, callback=True), itertools.count(1)
        moment, room = rng.randint(1, 2), rng.randrange(0, 65_536, 4096)
        with (
            small_disk(self._folder / f"disk-{job.name}") as disk,
            self._trial(f"full disk ({disk.name})", job, Journal(disk.folder / "journal")) as trial,
        ):

            def fill_at_its_moment() -> None:
                if next(requests) == moment:
                    empty_wal(trial.journal.home)
                    disk.fill(trial.pids[-1], room)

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

    def _draw(self, label: str, kind: str) -> tuple[Job, random.Random]:
        rng = random.Random(f"{self._seed}/{label}")
        return Job.drawn(rng, f"{label}-{self._suffix}", kind, memory_key=kind), rng

    @contextlib.contextmanager
    def _trial(self, row: str, job: Job, journal: Journal, earlier: Sequence[str] = ()) -> Iterator[Trial]:
        trial = Trial(job, self._forks[job.kind], journal, self._folder / job.name, earlier)
        try:
            with trial:
                yield trial
        finally:
            self._note(row, trial)
        with self._lock:
            self.counts[row].update(trial.oracle.counts, runs=1)
        if not trial.oracle.violations:
            shutil.rmtree(trial.folder, ignore_errors=True)

    def _note(self, row: str, trial: Trial) -> None:
        for violation in trial.oracle.violations:
            with self._lock:
                self.violations.append(violation)
                self.counts[row]["violations"] += 1
            print(f"VIOLATION in {trial.job}: {violation}", flush=True)


def _batter(trial: Trial, kills: Iterator[Kill]) -> int:
    """Take a job to its end, and give the number of kills that it took."""
    while trial.attempt(next(kills, None)).killed and not trial.oracle.violations:
        pass
    return trial.oracle.counts["kills"]
