"""One job taken through its attempts, under the oracle's eye."""

import contextlib
import json
import os
import queue
import shutil
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from flyteplugins.agents.core.testing import Call, Conversation, Reply, ScriptedProvider, clean_environment

from .forks import PACKET, Forks, channel
from .job import Job
from .journal import Journal
from .kills import Kill, wait_for_exit
from .oracle import Oracle

PATIENCE = 300

_Step: TypeAlias = Literal["step", "last turn", "end"]


@dataclass
class Ending:
    """How an attempt ended. With neither `output` nor `error`, the process died."""

    output: str | None = None
    error: str | None = None
    killed: bool = False


class Trial:
    """Inside `with`, the job has a provider. What a kill has orphaned lives on, beside the retries, until the end.

    Attributes:
        on_fork: Told the id of each attempt's process.
        on_request: Called before the provider answers. It may block.
    """

    def __init__(self, job: Job, forks: Forks, journal: Journal, folder: Path, earlier: Sequence[str] = ()) -> None:
        self.job = job
        self.journal = journal
        self.folder = folder
        self.oracle = Oracle(job, earlier)
        self.pids: list[int] = []
        self.on_fork: Callable[[int], object] = lambda _: None
        self.on_request: Callable[[], object] = lambda: None
        self._forks = forks
        self._delegation = forks.delegation(job.kind)
        self._provider = ScriptedProvider(self._answer)
        self._steps = queue.SimpleQueue[_Step]()
        self._judging = threading.Lock()

    def __enter__(self) -> Self:
        for name in ("home", "tmp"):
            (self.folder / name).mkdir(parents=True)
        self._provider.__enter__()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        for pid in self.pids:
            self._forks.reap(pid)
        for kind in ("metadata", "raw_data"):  # Where Flyte keeps a local run's files.
            shutil.rmtree(f"/tmp/flyte/{kind}/{self.job.name}", ignore_errors=True)
        for refusal in self._provider.refused:
            self.oracle.require(False, f"the provider refused a request: {refusal}")
        self._provider.__exit__(*exc_info)

    def attempt(self, kill: Kill | None = None, *, may_fail: bool = False) -> Ending:
        """Start the job or resume it. A kill counts only if it is what kept the attempt from finishing."""
        number, ending, (ours, theirs) = len(self.pids) + 1, Ending(), channel()
        environment = clean_environment(self.folder / "home", self._provider.url)
        environment |= {"FLYTE_AGENTS_HOME": str(self.journal.home), "TMPDIR": str(self.folder / "tmp")}
        self._steps = queue.SimpleQueue()
        with theirs:
            self.pids.append(pid := self._forks.fork(self.job, number, self.folder, environment, theirs))
        self.on_fork(pid)
        listener = threading.Thread(target=self._listen, args=(ours, pid, number, ending), daemon=True)
        listener.start()
        struck = kill and self._wait_for(kill) and kill.strike(pid, self.journal)
        listener.join()
        wait_for_exit(pid)

        # The agent outlives its CLI, and has to report the loss.
        lost_cli = bool(struck and kill and kill.victim == "cli")
        ending.killed = bool(struck) and ending.output is None and (ending.error is not None) == lost_cli
        recorded = self.journal.read(self.job)
        with self._judging:
            self.oracle.inspect(recorded)
            if ending.output is not None:
                self.oracle.finished(ending.output)
            elif kill and ending.killed:
                self._count(kill)
            elif not (may_fail and ending.error):
                self.oracle.require(False, f"attempt {number} ended with {ending.error or 'no word'}")
        with (self.folder / "attempts.txt").open("a") as log:
            print(number, kill, ending, file=log)
        return ending

    def _count(self, kill: Kill) -> None:
        counts = self.oracle.counts
        counts["kills"] += 1
        counts["inside a write"] += kill.aimed
        counts["after the last turn"] += self.job.last_turn in self.oracle.recorded.turns
        counts["in the memory commit"] += self.oracle.recorded.committing
        counts["CLI alone"] += kill.victim == "cli"
        counts["in code mode"] += self.job.code_mode

    def _wait_for(self, kill: Kill) -> bool:
        """Whether the kill's moment has come before the attempt's end."""
        began = time.monotonic()
        for count in range(kill.after):
            if (step := self._steps.get()) == "end":
                return False
            if not count:
                self._forks.startup = time.monotonic() - began
            if step == "last turn":  # No step follows it, and the commit of memory would otherwise seldom be hit.
                break
        time.sleep(kill.delay if kill.after else kill.delay * self._forks.startup)
        return True

    def _listen(self, ledger: socket.socket, pid: int, number: int, ending: Ending) -> None:
        ledger.settimeout(PATIENCE)
        with contextlib.ExitStack() as stack, ledger:
            stack.callback(self._steps.put, "end")
            try:
                while packet := ledger.recv(PACKET):
                    with self._judging:
                        self._hear(json.loads(packet), number, ending)
                    self._steps.put("step" if ending == Ending() else "end")
            except TimeoutError:
                self.oracle.require(False, f"attempt {number} hung")
                os.killpg(pid, signal.SIGKILL)

    def _hear(self, report: dict[str, str], number: int, ending: Ending) -> None:
        match report["event"]:
            case "ran":
                self.oracle.ran(report["order"], report["key"], number)
            case "asked":
                self.oracle.asked(report["order"], number)
            case "finished":
                ending.output = report["text"]
            case "failed":
                ending.error = report["text"]

    def _answer(self, conversation: Conversation) -> Reply:
        with self._judging:
            self.oracle.requested(conversation)
        self.on_request()
        self._steps.put("last turn" if self.job.turn_of(conversation) == self.job.last_turn else "step")
        name, args = self._delegation
        return self.job.reply(conversation, lambda text: Call(name, {k: v.format(text) for k, v in args.items()}))
