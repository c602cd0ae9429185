"""The promise, as checks of what the provider and the tools saw against what the journal had recorded."""

from collections import Counter
from collections.abc import Sequence

from flyteplugins.agents.core.testing import Conversation

from .job import DENIED, GATED, RECEIPT, Job, receipts, slot_of
from .journal import Recorded


class Oracle:
    """Judges one job. `earlier` has the prompts of the runs on its memory key that had finished when it began.

    A journal that recorded nothing would excuse every repeat. So whatever the agent has acted on must be in it too.
    """

    def __init__(self, job: Job, earlier: Sequence[str] = ()) -> None:
        self.violations: list[str] = []
        self.counts = Counter[str]()
        self.recorded = Recorded()
        self._job = job
        self._earlier = list(earlier)
        self._tools = dict(job.calls())
        self._ever = Recorded()
        self._requested: set[str] = set()
        self._shown: set[str] = set()
        self._asked: dict[str, int] = {}
        self._ran: dict[str, tuple[str, str, int]] = {}

    def require(self, holds: object, otherwise: str) -> None:
        if not holds and otherwise not in self.violations:
            self.violations.append(otherwise)

    def requested(self, conversation: Conversation) -> None:
        turn = self._job.turn_of(conversation)
        self.require(turn not in self._ever.turns, f"the recorded turn {turn} was asked again")
        self.counts["requests"] += 1
        self.counts["requests repeated"] += turn in self._requested
        self._requested.add(turn)
        self._shown.update(RECEIPT.findall(" ".join(self._job.shown(conversation))))
        if "/support/" in turn:
            said = conversation.prompts
            each_once = len(set(said)) == len(said) and set(said).issuperset(self._earlier)
            self.require(each_once, f"the history of {turn} has the prompts {said}")

    def asked(self, order: str, attempt: int) -> None:
        self.require(order not in self._ever.decided, f"the decided call {order} was put to the approver again")
        self.require(self._asked.get(order) != attempt, f"{order} was put to the approver twice in one attempt")
        self.counts["approvals"] += 1
        self.counts["approvals repeated"] += order in self._asked
        self._asked[order] = attempt

    def ran(self, order: str, key: str, attempt: int) -> None:
        slot = slot_of(order)
        self.require(self._tools[slot] != DENIED, f"the denied call {order} ran")
        self.require(order not in self._ever.finished, f"the finished call {order} ran again")
        self.counts["tool runs"] += 1
        if slot in self._ran:
            self.counts["tool runs repeated"] += 1
            first_order, first_key, last_attempt = self._ran[slot]
            self.require(order == first_order, f"{first_order} ran again as {order}")
            self.require(key == first_key, f"{order} ran again with another idempotency key")
            self.require(attempt != last_attempt, f"{order} ran twice in one attempt")
        else:
            self.require(all(key != other for _, other, _ in self._ran.values()), f"{order} has another call's key")
        self._ran[slot] = order, key, attempt

    def inspect(self, now: Recorded) -> None:
        """Take in the journal as an attempt has left it."""
        for problem in now.damage:
            self.require(False, f"the journal is unsound: {problem}")
        for run_id, entries in self.recorded.runs.items():
            self.require(now.runs.get(run_id, [])[: len(entries)] == entries, f"run {run_id} has lost entries")
        for slot, (order, _, _) in self._ran.items():
            self.require(slot.rpartition("/")[0] in now.turns, f"{order} ran before its turn was recorded")
            self.require(order in now.started, f"{order} ran before its start was recorded")
            self.require(self._tools[slot] not in GATED or order in now.decided, f"{order} ran with no decision")
        for order in self._shown:
            self.require(order in now.finished, f"the model saw the outcome of {order}, which is not recorded")
        most = int(self._job.last_turn in now.turns)
        self.require(
            self.recorded.remembered <= now.remembered <= most, f"memory has {now.remembered} of its exchanges"
        )
        self.recorded = now
        self._ever.turns |= now.turns
        self._ever.finished |= now.finished
        self._ever.decided |= now.decided

    def finished(self, output: str) -> None:
        """The answer must carry the receipt of each call's last execution, in the order of the calls."""
        runs = (self._ran.get(slot, (slot, "", "never")) for slot, tool in self._tools.items() if tool != DENIED)
        expected = [f"<{order}#{attempt}>" for order, _, attempt in runs]
        right = output.startswith(f"(turn {self._job.last_turn}~") and receipts(output) == expected
        self.require(right, f"the answer is {output!r}, and should have {expected}")
        gated = sorted(slot for slot, tool in self._tools.items() if tool in GATED)
        self.require(sorted(map(slot_of, self._asked)) == gated, f"the approver was asked about {list(self._asked)}")
        self.require(self.recorded.remembered == 1, f"memory has {self.recorded.remembered} of its exchanges")
