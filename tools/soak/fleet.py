"""Two workers that are restarted one at a time, with the provider and the operator that their jobs need."""

import asyncio
import contextlib
import json
import os
import random
import re
import signal
import socket
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from flyteplugins.agents.core import Runs, Wait
from flyteplugins.agents.core.testing import Conversation, Reply, ScriptedProvider, clean_environment

from . import hosts, model
from .briefing import Briefing
from .forks import PACKET, Forks, channel
from .job import DENIED, Job
from .journal import Journal
from .kills import wait_for_exit
from .witness import Witness

_PATIENCE = 120  # Seconds without any report or request.
_SUSPEND_AFTER = 0.5


class StalledError(Exception):
    pass


@dataclass
class _Worker:
    """It `has_ended` once its last report has been heard."""

    number: int
    pid: int
    ledger: socket.socket
    has_ended: bool = False


class Fleet:
    """Takes jobs through their workers' restarts, on a journal of its own in `folder`."""

    def __init__(self, jobs: Sequence[Job], forks: Forks, folder: Path, flags: Sequence[str], seed: int) -> None:
        self.witnesses = {job.name: Witness(job) for job in jobs}
        self._forks = forks
        self._folder = folder
        self._flags = [f"--suspend-after={_SUSPEND_AFTER}", *flags]
        self._rng = random.Random(seed)
        self._sdks = {kind: forks.sdk(kind) for kind in {job.kind for job in jobs}}
        self._provider = ScriptedProvider(self._answer)
        self._journal = Journal(folder / "journal", shared=True)
        self._workers: list[_Worker] = []
        self._problems: list[str] = []
        self._unfinished = set(self.witnesses)
        self._judging = threading.RLock()
        self._last_heard = time.monotonic()

    @property
    def violations(self) -> list[str]:
        found = (f"{name}: {text}" for name, one in self.witnesses.items() for text in one.oracle.violations)
        return [*self._problems, *found]

    def counts(self, kind: str | None = None) -> Counter[str]:
        return sum((one.counts for one in self.witnesses.values() if kind in (None, one.job.kind)), Counter[str]())

    async def warm_up(self) -> None:
        """Run the jobs in one worker, and have the fork server import what that worker imported."""
        await self.run(signal.SIGTERM, rounds=0, workers=1)
        self._forks.preload(self._folder)

    async def run(self, stop: signal.Signals, rounds: int, workers: int = 2) -> None:
        """Signal and replace a busy worker, `rounds` times for each worker. The restarts are spread over the work."""
        for name in ("home", "tmp"):
            (self._folder / name).mkdir(parents=True)
        os.environ["FLYTE_AGENTS_HOME"] = str(self._journal.home)
        runs = Runs()
        for name, witness in self.witnesses.items():
            await runs.start(hosts.settle, {"job": witness.job}, run_id=name)
        with self._provider:
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._operate(runs))
                    await self._restart(stop, rounds * workers, workers)
            except* StalledError:
                stuck = {name: (await runs.get(name)).status.value for name in sorted(self._unfinished)}
                self._problems.append(f"nothing happened for {_PATIENCE} s, with these jobs left: {stuck}")
            except* Exception as errors:  # noqa: BLE001 - Flyte's exception hook would hide what is in the group
                self._problems += ["".join(traceback.format_exception(error)) for error in errors.exceptions]
            finally:
                for worker in self._workers:
                    self._reap(worker)
        self._problems += [f"the provider refused a request: {refusal}" for refusal in self._provider.refused]
        if rounds and not self.counts()["interrupted"]:
            self._problems.append("no restart interrupted a job, so nothing was tested")
        ended = await runs.list(limit=None)
        for index, run in enumerate(ended):
            oracle = (witness := self.witnesses[run.id]).oracle
            oracle.inspect(self._journal.read(witness.job, check_file=not index))
            oracle.require(run.status == "finished", f"it is {run.status} ({run.error})")
            witness.counts["jobs"] += 1
            if run.status == "finished":
                witness.counts["finished"] += 1
                oracle.finished(run.output)

    async def _restart(self, stop: signal.Signals, restarts: int, workers: int) -> None:
        jobs = [witness.job for witness in self.witnesses.values()]
        share = sum(len(turns) + 1 for job in jobs for turns in job.turns.values()) / (restarts + 2)
        for number in range(1, workers + 1):
            self._start_worker(number)
        for number in range(1, restarts + 1):
            await self._stop(await self._next_to_stop(number * share), stop)
            self._start_worker(number + workers)
        await self._until(lambda: not self._unfinished)
        for worker in list(self._workers):
            await self._stop(worker, signal.SIGTERM)

    async def _next_to_stop(self, requests: float) -> _Worker:
        """Once the provider has had that many requests, return the oldest worker that is inside a tool.

        Waiting for one worker in particular could take until the end, since the other may win every job.
        """

        def busy() -> list[_Worker]:
            return [worker for worker in self._workers if any(one.running for one in self._held_by(worker))]

        await self._until(lambda: not self._unfinished or len(self._provider.exchanges) >= requests)
        await self._until(lambda: not self._unfinished or busy())
        return (busy() or self._workers)[0]

    def _held_by(self, worker: _Worker) -> list[Witness]:
        return [witness for witness in self.witnesses.values() if witness.worker == worker.number]

    def _start_worker(self, number: int) -> None:
        ours, theirs = channel()
        environment = clean_environment(self._folder / "home", self._provider.url)
        environment |= {"FLYTE_AGENTS_HOME": str(self._journal.home), "TMPDIR": str(self._folder / "tmp")}
        with theirs:
            told = Briefing(number=number, longest_pause=0.3)
            pid = self._forks.fork(self._flags, told, self._folder, environment, theirs)
        ours.setblocking(False)
        self._workers.append(_Worker(number, pid, ours))

    async def _stop(self, worker: _Worker, stop: signal.Signals) -> None:
        log = self._folder / f"attempt-{worker.number}.log"
        await self._until(lambda: log.exists() and "Working on" in log.read_text())  # It handles signals from then on.
        with self._judging:
            self._listen()
            for witness in self._held_by(worker):
                witness.counts["interrupted"] += 1
            os.kill(worker.pid, stop)
            if stop == signal.SIGKILL:  # Its last reports count before anything that its successor does.
                wait_for_exit(worker.pid)
                self._listen_to(worker)
                for witness in self._held_by(worker):
                    witness.killed()
        await self._until(lambda: worker.has_ended)
        self._workers.remove(worker)
        if (status := self._reap(worker)) != (0 if stop == signal.SIGTERM else -stop):
            self._problems.append(f"worker {worker.number} exited with {status} after {stop.name}")

    def _reap(self, worker: _Worker) -> int:
        worker.ledger.close()
        return self._forks.reap(worker.pid)

    async def _until(self, condition: Callable[[], object]) -> None:
        while True:
            with self._judging:
                self._listen()
                if condition():
                    return
            if time.monotonic() - self._last_heard > _PATIENCE:
                raise StalledError
            await asyncio.sleep(0.02)

    def _listen(self) -> None:
        for worker in self._workers:
            self._listen_to(worker)

    def _listen_to(self, worker: _Worker) -> None:
        with contextlib.suppress(BlockingIOError):
            while packet := worker.ledger.recv(PACKET):
                self._hear(json.loads(packet), worker.number)
            worker.has_ended = True

    def _hear(self, report: dict[str, str], worker: int) -> None:
        self._last_heard = time.monotonic()
        witness = self.witnesses[report.get("job") or report["order"].partition("/")[0]]
        match report["event"]:
            case "entered":
                witness.worker = worker
                witness.counts["attempts"] += 1
            case "left" if witness.worker == worker:
                witness.worker = None
            case "ran":
                witness.ran(report["order"], report["key"], worker)
            case "returned":
                witness.running.discard(report["order"])

    def _answer(self, conversation: Conversation) -> Reply:
        witness = self.witnesses[re.findall(r"\[([\w-]+)\]", " ".join(conversation.prompts))[-1]]
        with self._judging:
            self._listen()
            witness.requested(conversation)
        return model.reply(witness.job, self._sdks[witness.job.kind], conversation)

    async def _operate(self, runs: Runs) -> None:
        """Answer each wait, some at once and some after its job has been suspended, until all jobs have ended."""
        due: dict[str, float] = {}
        while self._unfinished:
            await asyncio.sleep(_SUSPEND_AFTER / 2)
            for wait in await runs.waits():
                if time.monotonic() >= due.setdefault(wait.id, time.monotonic() + self._rng.choice([0, 2])):
                    await self._settle(runs, wait)
            for name in [name for name in self._unfinished if self._may_have_ended(self.witnesses[name])]:
                if (await runs.get(name)).status in ("finished", "failed"):
                    self._unfinished.remove(name)

    def _may_have_ended(self, witness: Witness) -> bool:
        return witness.counts["attempts"] > 0 and witness.worker is None

    async def _settle(self, runs: Runs, wait: Wait) -> None:
        witness, order = self.witnesses[wait.run_id], wait.args["order"]
        if wait.kind == "approval":
            with self._judging:
                witness.oracle.asked(order, 1)  # As if in one attempt, so that a second request is a violation.
            await (runs.deny if (wait.tool or "").endswith(DENIED) else runs.approve)(wait.id)
            return
        with self._judging:
            self._listen()
            receipt = witness.unknown_outcome(order)
        await (runs.resolve(wait.id, result=receipt) if receipt else runs.resolve(wait.id, retry=True))
