"""Judges one job under restarting workers by what its provider, tools and operator saw, and not by its journal."""

from flyteplugins.agents.core.testing import Conversation

from .job import RECEIPT, UNSAFE, Job, slot_of
from .oracle import Oracle


class Witness:
    """Adds to the oracle's checks that only a step which a kill has cut short may repeat or have an unknown outcome.

    Attributes:
        worker: The worker that is running the job's function.
        running: The calls that have started there, and have not returned.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.oracle = Oracle(job)
        self.counts = self.oracle.counts
        self.worker: int | None = None
        self.running: set[str] = set()
        self._tools = dict(job.calls())
        self._kills = 0
        self._kills_at_start: dict[str, int] = {}
        self._acted_on: set[str] = set()
        self._receipts: dict[str, str] = {}
        self._cut_short: set[str] = set()

    def requested(self, conversation: Conversation) -> None:
        self.oracle.requested(conversation)
        self._start(self.job.turn_of(conversation))
        for order in RECEIPT.findall(" ".join(self.job.shown(conversation))):
            self._acted_on.add(slot_of(order))

    def ran(self, order: str, key: str, worker: int) -> None:
        slot = slot_of(order)
        self.oracle.ran(order, key, worker)
        if self._tools[slot] in UNSAFE:
            self.counts["unsafe runs"] += 1
        self._start(slot)
        self._acted_on.add(slot.rpartition("/")[0])
        self._receipts[order] = f"<{order}#{worker}>"
        self.running.add(order)

    def _start(self, step: str) -> None:
        self.oracle.require(step not in self._acted_on, f"{step} was repeated after its result had been used")
        self.oracle.require(self._kills_at_start.get(step) != self._kills, f"{step} was repeated with no kill")
        self._kills_at_start[step] = self._kills

    def killed(self) -> None:
        self._kills += 1
        self._cut_short |= self.running
        self.worker, self.running = None, set()

    def unknown_outcome(self, order: str) -> str | None:
        """Judge a wait for an operator, and return the call's receipt if it did run.

        A call's start is recorded just before its function runs, and its outcome just after. A kill can land there too.
        """
        slot, receipt = slot_of(order), self._receipts.get(order)
        was_killed = self._kills > self._kills_at_start.get(slot, 0)
        is_due = was_killed and self._tools[slot] in UNSAFE and slot not in self._acted_on
        self.oracle.require(is_due, f"a person had to resolve {order}, which no kill had cut short")
        self.counts["unknown outcomes"] += 1
        self.counts["in the function" if order in self._cut_short else "after it" if receipt else "before it"] += 1
        return receipt
