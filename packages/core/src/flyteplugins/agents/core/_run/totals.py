"""What builds up while a tool call runs."""

from collections import Counter
from dataclasses import dataclass, field, replace

from .._flyte.references import References
from .._usage import NO_TOKENS, Tokens, Usage


@dataclass
class CallTotals:
    """The running totals of one call, in this process and this attempt.

    Attributes:
        spent: The usage of the runs that the call has started, by their ids.
        faults: The faults that ended such runs, unless a later try succeeded or the tool's own code handled them.
        uses: How often each tool has been invoked within the call.
        exempt: The uses that a `requires_approval` predicate has let through, by path.
        references: The Flyte files that those tools returned.
    """

    spent: dict[str, Usage] = field(default_factory=dict)
    faults: dict[str, BaseException] = field(default_factory=dict)
    uses: Counter[str] = field(default_factory=Counter)
    exempt: set[str] = field(default_factory=set)
    references: References = field(default_factory=dict)

    def add_usage(self, run_id: str, usage: Usage) -> None:
        # A later attempt's totals already hold the earlier one's, but what each paid adds up.
        earlier = self.spent.get(run_id, Usage())
        self.spent[run_id] = replace(usage, paid=earlier.paid + usage.paid)

    @property
    def tokens(self) -> Tokens:
        """What the runs under this call have used, in all their attempts."""
        return sum(list(self.spent.values()), NO_TOKENS)

    @property
    def paid(self) -> Tokens:
        """The part of `tokens` that this attempt paid for."""
        return sum((usage.paid for usage in list(self.spent.values())), NO_TOKENS)
