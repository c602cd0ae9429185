"""Counting what runs spend against a budget."""

import threading
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from .._errors import BudgetExceededError, ConfigError
from .._journal import ledger, task_records
from .._journal.choice import Stores
from .._records.entries import UnstoredTurn
from .._report.prices import cost_of
from .._text import printable
from .._usage import Spend, Spent, Tokens
from .budget import Budget
from .supervisor import Activity

_lock = threading.Lock()  # A sync tool's nested run has a thread of its own.


@dataclass(kw_only=True)
class Meter:
    """One run's budget, and what has been spent of it. The runs that it starts use this meter too.

    Attributes:
        activity: The run's. Its running steps finish before the budget stops it.
        is_stored: Whether the run is, so that its spending can be read from the logs.
        is_shared: Other processes spend it too, so the logs are read before each turn.
        is_copy: It stands for the run's own meter in a child task, and has yet to tell the run so.
        may_be_copied: The run is on a cluster, where a task that its code calls may start an agent.
        expects_usage: The run has been retried, perhaps with usage reports turned on, so it may try a turn.
        record: Writes to the run's log, for a turn that has no log of its own.
        stop: Makes the run's attempt fail, whatever its tools do with the error.
    """

    budget: Budget
    run_id: str
    stores: Stores
    activity: Activity
    is_stored: bool = True
    is_shared: bool = False
    is_copy: bool = False
    may_be_copied: bool = False
    expects_usage: bool = False
    record: Callable[[UnstoredTurn], Awaitable[object]] | None = None
    stop: Callable[[BaseException], None] | None = None
    spent: Spent = field(default_factory=Spent)
    in_flight: int = 0

    def share(self) -> None:
        """Note that a task in another process may spend this budget too."""
        if not self.is_stored and self.budget.key is None:
            raise ConfigError("A budget can count a task's turns only in a recorded run. Drop durable=False.")
        self.is_shared = True

    async def find_sharers(self) -> None:
        """Have a run and the child tasks that spend its budget learn of each other."""
        if self.is_copy:
            self.share()
            await task_records.share_budget(self.stores.of_flyte_run.records, self.run_id)
            self.is_copy = False
        elif self.may_be_copied and not self.is_shared:
            self.is_shared = await task_records.is_budget_shared(self.stores.of_flyte_run.records, self.run_id)

    async def load(self) -> None:
        """Read what the run and all its descendants have spent so far."""
        if self.budget.key is not None:
            self.spent = await ledger.total(self.stores.shared, self.budget.key)
            return
        stores = {store.location: store for store in (self.stores.shared, self.stores.of_flyte_run)}.values()
        spent, family = Spent(), {self.run_id}
        pending = [self.run_id]
        for run_id in pending:
            for store in stores:
                async with store.connected():
                    found = await store.get(run_id, summary=True)
                    children = found.children if found else await store.children(run_id)
                if found:
                    spent += self.amount(found.state.spend, found.state.turns, found.state.started)
                pending += [child for child in children if child not in family]
                family.update(children)
        self.spent = spent

    def amount(self, spend: Spend, turns: int, moment: float) -> Spent:
        is_priced = self.budget.cost is not None or self.budget.key is not None  # The price list is slow to import.
        cost = cost_of(spend, moment) if is_priced else 0.0
        return Spent(
            cost=cost or 0.0,
            tokens=sum(tokens.total_tokens for _, tokens in spend),
            turns=turns,
            unpriced=int(cost is None),
            unreported=turns - sum(tokens.requests for _, tokens in spend),
        )

    def check_can_count(self, model: str) -> None:
        """Refuse a limit that the turns would never reach, because their price or their size is unknown."""
        budget, own = self.budget, self.spent if self.budget.key is None else Spent()
        if budget.cost is not None and (
            own.unpriced or cost_of(_spend(model, Tokens(input_tokens=1)), time.time()) is None
        ):
            which = "a model that it has used" if own.unpriced else f"the model {model!r}"
            raise ConfigError(
                printable(f"Run {self.run_id!r} has a cost limit, but {which} has no known price. ")
                + "Limit tokens= or turns= instead, or upgrade genai-prices."
            )
        # Most turns, since a provider may leave out the usage of an odd one.
        is_unreported = self.spent.unreported * 2 > self.spent.turns and not self.expects_usage
        if (budget.cost, budget.tokens) != (None, None) and is_unreported:
            raise ConfigError(
                printable(f"Run {self.run_id!r} has a limit on cost or tokens, but its model reports no usage. ")
                + "Turn on the provider's usage reports and retry the run, or limit turns= instead."
            )

    def used_up(self) -> str | None:
        return self.budget._used_up(self.spent + Spent(turns=self.in_flight))


def _spend(model: str, tokens: Tokens) -> Spend:
    spend = Spend()
    spend.add(model, tokens)
    return spend


class LiveTurn:
    """One model request, as the budgets of its run and of the runs around it count it."""

    def __init__(self, meters: Sequence[Meter], model: str, *, is_stored: bool) -> None:
        self._meters = meters
        self._model = model
        self._is_stored = is_stored
        self._is_reserved = False

    async def reserve(self, activity: Activity) -> None:
        """Count the turn as in flight, until `release`.

        Raises:
            BudgetExceededError: A budget is used up. The steps that were running beside this one have been recorded.
        """
        if self._meters and (exhausted := await self._try_to_reserve()):
            await activity.wait_for_others(within=exhausted.activity)
            if exhausted := await self._try_to_reserve():  # A turn that was in flight may have failed.
                raise _exceeded(exhausted)

    async def _try_to_reserve(self) -> Meter | None:
        """Reserve a turn on all the meters, or return one that has none left."""
        for meter in self._meters:
            if meter.budget.key is None:
                await meter.find_sharers()
            if meter.is_shared or meter.budget.key is not None:
                await meter.load()
            meter.check_can_count(self._model)
        with _lock:
            if exhausted := next((meter for meter in self._meters if meter.used_up()), None):
                return exhausted
            for meter in self._meters:
                meter.in_flight += 1
        self._is_reserved = True
        return None

    def release(self) -> None:
        if self._is_reserved:
            self._is_reserved = False
            with _lock:
                for meter in self._meters:
                    meter.in_flight -= 1

    async def charge(self, tokens: Tokens) -> None:
        """Count the answer. Call this before recording it, so that a crash in between cannot make it free."""
        charged = set[str]()
        for meter in self._meters:
            amount, key = meter.amount(_spend(self._model, tokens), 1, time.time()), meter.budget.key
            with _lock:
                meter.spent += amount
                meter.expects_usage &= not amount.unreported
            if key is not None and key not in charged:
                charged.add(key)
                await ledger.add(meter.stores.shared, key, amount, uuid.uuid4().hex)
        # The innermost run with a budget is a descendant of all the others, so they find the turn in its log too.
        if not self._is_stored and (record := next((one.record for one in reversed(self._meters) if one.record), None)):
            await record(UnstoredTurn(model=self._model, tokens=tokens))


def _exceeded(meter: Meter) -> BudgetExceededError:
    whose = "its budget" if meter.budget.key is None else f"the shared budget {meter.budget.key!r}"
    error = BudgetExceededError(
        printable(
            f"Run {meter.run_id!r} has used up {whose}: {meter.budget._used_up(meter.spent) or meter.used_up()}. "
        )
        + "Its steps are kept. To go on, start or retry it with a larger budget."
    )
    if meter.stop:
        meter.stop(error)
    return error
