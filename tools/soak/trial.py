"""One job taken through its attempts, under the oracle's eye."""

import contextlib
import functools
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from stored import scenario

from flyteplugins.agents.core.testing import Conversation, Reply, ScriptedProvider, clean_environment

from . import model, syncs, warehouse, workspace
from .attempt import Attempt, Ending
from .briefing import Briefing
from .forks import Forks, channel
from .job import Job
from .journal import Journal
from .kills import Kill
from .migration import MigrationOracle
from .oracle import Oracle
from .power import Disk

_MOST_STOPS = 30


class Trial:
    """Inside `with`, the job has its servers. What a kill has orphaned lives on, beside the retries, until the end.

    Attributes:
        on_fork: Told the id of each attempt's process.
        on_request: Told the turn before the provider answers. It may block.
        patches: The `fault` and `takes_over` of each attempt's briefing.
    """

    def __init__(self, job: Job, forks: Forks, journal: Journal, folder: Path, earlier: Sequence[str] = ()) -> None:
        self.job = job
        self.journal = journal
        self.folder = folder
        self.oracle = MigrationOracle(job, journal) if job.shape == "migration" else Oracle(job, earlier)
        self.attempts: list[Attempt] = []
        self.on_fork: Callable[[int], object] = lambda _: None
        self.on_request: Callable[[str], object] = lambda _: None
        self.patches: dict[str, Any] = {}
        self._forks = forks
        self._sdk = forks.sdk(job.kind)
        self._provider = ScriptedProvider(self._answer)
        self._disk = Disk(journal.disk) if job.power_cuts else None
        self._stops: list[str] = []
        self._judged = 0
        self._mcp_port = 0
        self._judging = threading.RLock()
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for name in ("home", "tmp"):
            (self.folder / name).mkdir(parents=True)
        if self.job.folder:
            workspace.check_out(self.folder)
        if self._disk:
            self._stack.callback(self._disk.close)
        enter = self._stack.enter_context
        self._environment = clean_environment(self.folder / "home", enter(self._provider).url)
        self._environment |= self.journal.environment | enter(syncs.hearing(self._syncing))
        self._environment["TMPDIR"] = str(self.folder / "tmp")
        if self.job.shape == "MCP server":
            self._mcp_port = enter(warehouse.serving(self._called, stdio=self.job.stdio))
        return self

    def __exit__(self, *exc_info: Any) -> None:
        for attempt in self.attempts:
            self._forks.reap(attempt.pid)
        for kind in ("metadata", "raw_data"):  # Where Flyte keeps a local run's files.
            shutil.rmtree(f"/tmp/flyte/{kind}/{self.job.name}", ignore_errors=True)
        for refusal in self._provider.refused:
            self.oracle.require(False, f"the provider refused a request: {refusal}")
        self._stack.close()

    def batter(self, kills: Iterator[Kill]) -> Ending:
        """Take the job to its end, or to its first violation. A cancelled run must refuse to start once more."""
        while True:
            ending = self.attempt(next(kills, None))
            self.oracle.require(len(self._stops) < _MOST_STOPS, f"it keeps stopping, with {ending.error}")
            if ending.output is not None or self.oracle.violations or self._stops.count("RunCancelledError") > 1:
                return ending

    def attempt(self, kill: Kill | None = None, *, may_fail: bool = False) -> Ending:
        """Start the job or resume it, and judge what came of that."""
        number, (ours, theirs) = len(self.attempts) + 1, channel()
        with theirs, self._judging:  # The process's first request or sync waits until it is on the list.
            self.oracle.attempt = number
            pid = self._forks.fork(self.job, self._briefing(number), self.folder, self._environment, theirs)
            self.attempts.append(attempt := Attempt(pid, ours, kill, functools.partial(self._hear, number)))
        self.on_fork(pid)
        ending = attempt.run(self._forks.startup)
        self._forks.startup = attempt.startup or self._forks.startup
        with (self.folder / "attempts.txt").open("a") as log:
            print(number, kill, ending, file=log)
        with self._judging:
            self._judged = number
            if kill and ending.killed:
                self._after_kill(kill)
            else:
                self._after_exit(ending, number, may_fail=may_fail)
        return ending

    def require_a_kill(self) -> None:
        self.oracle.require(self.oracle.counts["kills"] or self.oracle.violations, "its certain kill never came")

    def _briefing(self, number: int) -> Briefing:
        return Briefing(
            number=number,
            turns=self.oracle.turns,
            settles=bool(self._stops),
            receipts=self.oracle.receipts,
            mcp_port=self._mcp_port,
            **self.patches,
        )

    def _inspect(self, *, power_cut: bool = False) -> None:
        if self._disk and power_cut:
            self._disk.cut_power()
        self.oracle.inspect(self.journal.read(self.job), power_cut=power_cut)

    def _after_kill(self, kill: Kill) -> None:
        self._inspect(power_cut=kill.power_cut)
        if self.job.folder and kill.fresh_checkout:
            workspace.check_out(self.folder)
        counts = self.oracle.counts
        counts["kills"] += 1
        counts["inside a sync"] += bool(kill.sync)
        counts["power cuts"] += kill.power_cut
        counts["in the memory commit"] += self.oracle.recorded.committing
        counts["CLI alone"] += kill.victim == "cli"

    def _after_exit(self, ending: Ending, number: int, *, may_fail: bool) -> None:
        self._inspect()
        if ending.output is not None:
            self.oracle.finished(ending.output)
            if self.job.folder:
                self.oracle.folder_has(workspace.notes(self.folder))
            if self._disk:  # What the caller has been told must outlast a power cut too.
                self._inspect(power_cut=True)
                self.oracle.finished(ending.output)
        elif self.oracle.stopped(ending.error_name):
            self._stops.append(ending.error_name)
        else:
            self.oracle.require(may_fail and ending.error, f"attempt {number} ended with {ending.error or 'no word'}")

    def _hear(self, number: int, report: dict[str, str]) -> None:
        with self._judging:
            match report["event"]:
                case "ran":
                    self.oracle.ran(report["order"], report["key"], number)
                case "asked":
                    self.oracle.asked(report["order"], number)
                case "answered":
                    self.oracle.answered(report["order"])
                case "resolving":
                    self.oracle.resolving(report["order"])
                case "cancelled":
                    self.oracle.cancelled()
            if report["event"] in ("ran", "asked", "resolving"):
                self.attempts[number - 1].steps.put("step")

    def _called(self, order: str, number: int) -> None:
        with self._judging:
            if number > self._judged:  # Otherwise its sender has died, and the call counts as lost on its way.
                self._hear(number, {"event": "ran", "order": order, "key": order})

    def _syncing(self, pid: int, descriptor: int) -> None:
        def reach_disk() -> None:
            if self._disk:
                self._disk.synced(Path(f"/proc/{pid}/fd/{descriptor}"))

        with self._judging:
            attempt = self.attempts[-1]
        attempt.syncing(reach_disk) if attempt.pid == pid else reach_disk()

    def _answer(self, conversation: Conversation) -> Reply:
        with self._judging:
            self.oracle.requested(conversation)
            attempt = self.attempts[-1]
        if self.job.shape == "migration":
            return scenario.script(conversation)
        self.on_request(turn := self.job.turn_of(conversation))
        for each in self.attempts:  # After a second writer has been refused, the live one is not the latest.
            each.requesting(turn)
        attempt.steps.put("last turn" if turn == self.job.last_turn else "step")
        return model.reply(self.job, self._sdk, conversation)
