"""The promise, as checks of what the provider and the tools saw against what the journal had recorded."""

from collections import Counter
from collections.abc import Sequence

from flyteplugins.agents.core.testing import Conversation

from .job import DENIED, GATED, RECEIPT, Job, receipts, slot_of
from .recorded import Recorded
from .workspace import WRITERS


class Oracle:
    """Judges one job. `earlier` has the prompts of the runs on its memory key that had finished when it began.

    A journal that recorded nothing would excuse every repeat. So whatever the agent has acted on must be in it too.

    Attributes:
        attempt: The number of the latest attempt.
        turns: The run's budget.
    """

    def __init__(self, job: Job, earlier: Sequence[str] = ()) -> None:
        self.violations: list[str] = []
        self.counts = Counter[str]()
        self.recorded = Recorded()
        self.attempt = 0
        self.turns = job.budget
        self._job = job
        self._earlier = list(earlier)
        self._tools = dict(job.calls())
        self._past_power_cut = Recorded()
        self._requested: dict[str, int] = {}
        self._shown: set[str] = set()
        self._asked: dict[str, int] = {}
        self._answered: set[str] = set()
        self._ran: dict[str, tuple[str, str, int]] = {}
        self._last_cut = 0
        self._suspended: set[int] = set()
        self._cancelled_in: int | None = None
        self._has_finished = False

    @property
    def receipts(self) -> dict[str, str]:
        """The receipt of each call's last execution, by its order."""
        return {order: f"<{order}#{attempt}>" for order, _, attempt in self._ran.values()}

    def require(self, holds: object, otherwise: str) -> None:
        if not holds and otherwise not in self.violations:
            self.violations.append(otherwise)

    # What happens during an attempt

    def requested(self, conversation: Conversation) -> None:
        turn = self._job.turn_of(conversation)
        self.require(turn not in self.recorded.turns, f"the recorded turn {turn} was asked again")
        self._check_live_step(turn, self._requested.get(turn))
        self.counts["requests"] += 1
        self.counts["requests repeated"] += turn in self._requested
        self._requested[turn] = self.attempt
        self.require(not self.turns or len(self._requested) <= self.turns, f"{turn} is over the budget")
        self._shown.update(RECEIPT.findall(" ".join(self._job.shown(conversation))))
        if "/support/" in turn:
            said = conversation.prompts
            each_once = len(set(said)) == len(said) and set(said).issuperset(self._earlier)
            self.require(each_once, f"the history of {turn} has the prompts {said}")

    def asked(self, order: str, attempt: int) -> None:
        self.require(order not in self.recorded.decided, f"the decided call {order} was put to the approver again")
        self.require(self._asked.get(order) != attempt, f"{order} was put to the approver twice in one attempt")
        self.counts["approvals"] += 1
        self._asked[order] = attempt

    def answered(self, order: str) -> None:
        """The approver has been told that their decision is stored."""
        self._answered.add(order)

    def ran(self, order: str, key: str, attempt: int) -> None:
        slot = slot_of(order)
        self.require(self._tools[slot] != DENIED, f"the denied call {order} ran")
        self.require(order not in self.recorded.finished, f"the finished call {order} ran again")
        self._check_live_step(order, self._ran[slot][2] if slot in self._ran else None)
        self.counts["tool runs"] += 1
        if slot in self._ran:
            self.counts["tool runs repeated"] += 1
            first_order, first_key, last_attempt = self._ran[slot]
            self.require(not self._job.is_unsafe(self._tools[slot]), f"the unsafe call {order} ran again")
            self.require(order == first_order, f"{first_order} ran again as {order}")
            self.require(key == first_key, f"{order} ran again with another idempotency key")
            self.require(attempt != last_attempt, f"{order} ran twice in one attempt")
        else:
            self.require(all(key != other for _, other, _ in self._ran.values()), f"{order} has another call's key")
        self._ran[slot] = order, key, attempt

    def _check_live_step(self, step: str, last_attempt: int | None) -> None:
        self.require(self._cancelled_in in (None, self.attempt), f"{step} ran after the run was cancelled")
        self.require(last_attempt not in self._suspended, f"{step} was cut short by a suspension, and repeated")

    def resolving(self, order: str) -> None:
        is_unknown = self._job.is_unsafe(self._tools[slot_of(order)]) and order not in self.recorded.finished
        self.require(is_unknown, f"a person had to resolve {order}, which is safe to retry or has finished")
        self.counts["unknown outcomes"] += 1

    def cancelled(self) -> None:
        self._cancelled_in = self._cancelled_in or self.attempt

    # How an attempt ends

    def stopped(self, error: str) -> bool:
        """Whether this job has a reason to stop with an error of this name."""
        job = self._job
        if error == "RunSuspended" and job.approver == "suspension":
            self._suspended.add(self.attempt)
            return True
        if error == "RunCancelledError" and job.cancelled:
            self.cancelled()
            return True
        if error == "BudgetExceededError" and self.turns == job.budget == len(self._requested):
            self.turns = job.total_turns
            return True
        return error == "OutcomeUnknownError" and job.unsafe and self.counts["kills"] > 0

    def finished(self, output: str) -> None:
        """The answer must carry the receipt of each call's last execution, in the order of the calls."""
        job, self._has_finished = self._job, True
        slots = [slot for slot, tool in self._tools.items() if tool != DENIED]
        runs = {slot: self._ran.get(slot, (slot, "", "never")) for slot in slots}
        expected = [f"<{order}#{attempt}>" for slot, (order, _, attempt) in runs.items() if job.is_in_answer(slot)]
        right = output.startswith(f"(turn {job.last_turn}~") and receipts(output) == expected
        self.require(right, f"the answer is {output!r}, and should have {expected}")
        self.require(self._ran.keys() == runs.keys(), f"the calls that ran are {list(self._ran)}")
        gated = sorted(slot for slot, tool in self._tools.items() if tool in GATED)
        self.require(sorted(map(slot_of, self._asked)) == gated, f"the approver was asked about {list(self._asked)}")
        remembered = self.recorded.remembered
        self.require(remembered == bool(job.memory_key), f"memory has {remembered} of its exchanges")

    def folder_has(self, notes: Sequence[str]) -> None:
        """A finished run's folder must have the work of each call once, and nothing of an interrupted execution."""
        orders = [order for slot, (order, _, _) in self._ran.items() if self._tools[slot] in WRITERS]
        expected = [f"{verb} {order}" for verb in ("began", "ended") for order in orders]
        self.require(sorted(notes) == sorted(expected), f"the folder has {notes}, and should have {expected}")

    # What an attempt leaves

    def inspect(self, now: Recorded, *, power_cut: bool = False) -> None:
        """Take in the journal as an attempt has left it. A power cut may take only what nothing has acted on."""
        for problem in now.damage:
            self.require(False, f"the journal is unsound: {problem}")
        before = self._past_power_cut if power_cut else self.recorded
        for run_id, entries in before.runs.items():
            self.require(now.runs.get(run_id, [])[: len(entries)] == entries, f"run {run_id} has lost entries")
        if power_cut:
            self._past_power_cut, self._last_cut = now, self.attempt
        self._check_acted_on(now, before)
        self.recorded = now

    def _check_acted_on(self, now: Recorded, before: Recorded) -> None:
        for slot, (order, _, attempt) in self._ran.items():
            if slot not in self._job.pipeline_slots:
                self.require(slot.rpartition("/")[0] in now.turns, f"{order} ran before its turn was recorded")
                # A start is not synced, since a retry does the same without it.
                self.require(
                    order in now.started or attempt <= self._last_cut, f"{order} ran before its start was recorded"
                )
            self.require(self._tools[slot] not in GATED or order in now.decided, f"{order} ran with no decision")
        for order in self._shown:
            self.require(order in now.finished, f"the model saw the outcome of {order}, which is not recorded")
        for order in self._answered:
            self.require(order in now.decided, f"the decision on {order} is lost")
        most = int(self._job.last_turn in now.turns)
        self.require(before.remembered <= now.remembered <= most, f"memory has {now.remembered} of its exchanges")
        self.require(most or not self._has_finished, "the answer that the caller got is lost")
