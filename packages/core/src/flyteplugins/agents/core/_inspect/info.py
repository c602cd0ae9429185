"""The values that the methods of `Runs` return."""

import enum
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from .._records.waits import Wait
from .._run.budget import Budget
from .._usage import Usage


class RunStatus(enum.StrEnum):
    """A run's status. It is the same on every store, and for every reader.

    An attempt takes a run from any other status but `cancelled` to `running`, and leaves it `waiting`, `unfinished`,
    `failed` or `finished`. A job that a worker will take up again is `queued`, and never `unfinished`. `Runs.cancel`
    takes any run but a finished one to `cancelled`. A finished run stays finished through replays, until
    `on_drift="rerun"` redoes a step.
    """

    QUEUED = "queued"
    """A job that is ready for a worker: new, woken, or due for a retry."""
    RUNNING = "running"
    """An attempt is live, and has work to do."""
    WAITING = "waiting"
    """It cannot go on until a person answers or a time comes, whether or not its process is alive."""
    UNFINISHED = "unfinished"
    """Its process died, or its attempt was interrupted. It can be resumed."""
    FAILED = "failed"
    """Its last attempt raised. It can be resumed."""
    FINISHED = "finished"
    """It has an output."""
    CANCELLED = "cancelled"
    """It was cancelled, and never runs again."""


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """A recorded run. Its totals and its waits include the runs that it started.

    Attributes:
        usage: The requests and tokens of all its attempts.
        cost: In US dollars at list prices, or `None` if a model's price is unknown.
        output: A finished run's output, as JSON. It is `None` for a run recorded in format 1, until that is replayed.
        error: The type of the exception that ended the last attempt, unless the run is finished.
        parent: The id of the run that started it.
        flyte_run: The name of the Flyte run in which it started.
        budget: A job's budget.
    """

    id: str
    status: RunStatus
    agent: str
    sdk: str
    labels: dict[str, str]
    started: datetime
    updated: datetime
    usage: Usage
    cost: float | None
    output: Any
    error: str | None
    waits: list[Wait]
    parent: str | None
    flyte_run: str | None
    budget: Budget | None = None


@dataclass(frozen=True, kw_only=True)
class ForkedRun(RunInfo):
    """A new fork.

    Attributes:
        may_run_again: The calls that finished in the source after the fork's step, and its `retry_safe=False` calls
            that started and have no outcome. Each is a dict of `tool` and `step`.
    """

    may_run_again: list[dict[str, str]]


@dataclass(frozen=True, kw_only=True)
class ImportedRun(RunInfo):
    """A run from an export. `new` is `False` if the store had it already."""

    new: bool


@dataclass(frozen=True, kw_only=True)
class Pruned:
    """What `Runs.prune` deleted, or would delete in a dry run.

    Attributes:
        runs: The ids of the deleted runs, without their descendants.
        memory: The keys of the deleted conversations.
        spared: How many runs were considered and kept.
    """

    runs: list[str]
    memory: list[str]
    spared: int


@dataclass(frozen=True, kw_only=True)
class Erased:
    """What `Runs.erase` removed, or would remove in a dry run.

    Attributes:
        runs: The ids of the erased runs, without their descendants.
        exchanges: How many exchanges were removed from memory.
        edited_runs: The other runs whose logs had a copy of such an exchange, which was taken out.
        outer_runs: The runs that started an erased run and lack the labels. They are kept, although their own inputs,
            tool calls and answers may quote it. To remove one, `delete` it and erase again.
    """

    runs: list[str]
    exchanges: int
    edited_runs: list[str]
    outer_runs: list[str]
