"""Waits for a run's end, and gives its output or explains its failure."""

import contextlib
import math
import shlex
import time

from .._codec import Json
from .._errors import AgentError, BudgetExceededError, ConfigError, RunFailedError
from .._journal import signals
from .._journal.choice import Stores, store_flag
from .._journal.protocol import Store
from .._records.state import Ending, RunState
from .._run.interruption import cancelled_error
from .._run.scope import current_call
from .._text import printable
from .info import RunStatus
from .tree import get_run, load_tree


async def result(store: Store, run_id: str, seconds: float | None) -> Json:
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    call = current_call.get()
    if call and call.address.outermost == run_id and store.location == Stores().shared.location:
        raise ConfigError(f"Run {run_id!r} waits for its own result, which would never come.")
    waiting = call.activity.new_run().awaiting_another_run() if call else contextlib.nullcontext()
    with waiting, signals.listening((store.location, run_id)) as bell:
        while True:
            if (state := (await get_run(store, run_id)).state).finished:
                return _output(state)
            if state.cancelled:
                raise cancelled_error(run_id, state.cancelled)
            if state.ending is Ending.RAISED:
                tree = await load_tree(store, run_id, summary=True)
                if tree.status is RunStatus.FAILED:
                    raise failure(store, tree.state)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"Run {run_id!r} has not ended within {seconds} s. It goes on.")
            await bell.wait(min(left, signals.poll_seconds(store)))


def _output(state: RunState) -> Json:
    if state.output is None and state.last_attempt and state.last_attempt.format == 1:
        raise ConfigError(
            f"An earlier release recorded run {state.id!r} without its output. Call it again to get that."
        )
    return state.output


def failure(store: Store, state: RunState) -> AgentError:
    """An exceeded budget keeps its class, so that a caller can tell it from a bug."""
    way_on = retry_command(store, state) if state.job else "call it again"
    cls = BudgetExceededError if state.error == BudgetExceededError.__name__ else RunFailedError
    error = cls(printable(f"Run {state.id!r} failed with {what_failed(state)} To go on: {way_on}"))
    error._reason = what_failed(state)
    return error


def what_failed(state: RunState) -> str:
    """The last attempt's error, written as the end of a sentence."""
    text = f"{state.error}: {state.job.message}" if state.job and state.job.message else str(state.error)
    return text if text.endswith((".", "?", "!")) else f"{text}."


def retry_command(store: Store, state: RunState) -> str:
    """The command that queues a failed job again. Under the same budget, one that used it up would fail again."""
    budget = state.job.budget if state.job and state.error == BudgetExceededError.__name__ else None
    limits = [name for name in ("cost", "tokens", "turns") if budget and budget.get(name) is not None]
    flags = "".join(f" --{name} LIMIT" for name in limits)
    return f"flyte agents retry {shlex.quote(state.id)}{flags}{store_flag(store)}"
