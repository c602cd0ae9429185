"""Limits on what a run may spend."""

import math
from dataclasses import dataclass

from .._errors import ConfigError
from .._usage import Spent


@dataclass(frozen=True)
class Budget:
    """The most that a run may spend, over all its attempts and all the runs that it starts.

    It is checked before each live model turn, and a run that has reached a limit raises `BudgetExceededError`. The
    run keeps its work, and goes on if you start it again with a larger budget.

    Args:
        cost: US dollars, at list prices.
        tokens: Input and output tokens.
        turns: Model turns.
        key: Runs that name the same key, such as a tenant and a month, count towards one total.

    Raises:
        ConfigError: A limit is negative, or is not a number.
    """

    cost: float | None = None
    tokens: int | None = None
    turns: int | None = None
    key: str | None = None

    def __post_init__(self) -> None:
        for name, types in (("cost", (int, float)), ("tokens", (int,)), ("turns", (int,))):
            limit = getattr(self, name)
            if limit is not None and not (
                isinstance(limit, types) and type(limit) is not bool and 0 <= limit < math.inf
            ):
                wanted = "US dollars" if name == "cost" else "a whole number"
                raise ConfigError(f"A budget's {name}= takes {wanted}, from 0, not {limit!r}.")
        if self.key is not None and not (isinstance(self.key, str) and self.key):
            raise ConfigError(f'A budget\'s key= takes text such as "acme-2030-01", not {self.key!r}.')

    def _used_up(self, spent: Spent) -> str | None:
        """The limit that has been reached, in words."""
        if self.turns is not None and spent.turns >= self.turns:
            return f"{spent.turns:,} of {self.turns:,} turns"
        if self.tokens is not None and spent.tokens >= self.tokens:
            return f"{spent.tokens:,} of {self.tokens:,} tokens"
        if self.cost is not None and spent.cost >= self.cost:
            return f"${spent.cost:,.4f} of ${self.cost:,.4f}"
        return None


def check_budget(budget: object) -> None:
    if not isinstance(budget, Budget | None):
        raise ConfigError(f"budget= takes a Budget, such as Budget(cost=2), not {budget!r}.")
