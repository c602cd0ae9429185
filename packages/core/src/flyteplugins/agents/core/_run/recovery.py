"""Taking back the recorded turn that would make every retry fail."""

from collections.abc import Sequence
from typing import TypeAlias

from .._errors import AgentError
from .._journal.choice import store_flag
from .._records.entries import Redo
from .._text import printable
from .attempt import Attempt
from .branch import Branch
from .calls import TurnCalls
from .failure import causes, is_providers

Errors: TypeAlias = tuple[type[BaseException], ...]

_MOST_TIMES = 2
_REFUSED_REQUEST = (400, 422)
# How a tool or a validator fails on a value that it cannot use, as opposed to an outage.
_BAD_VALUE = (ArithmeticError, AssertionError, LookupError, TypeError, ValueError)
_DEALT_WITH = "__flyte_agents_taken_back__"


async def take_back_turn_at_fault(
    attempt: Attempt, branches: Sequence[Branch], error: Exception, bad_answer: Errors
) -> None:
    """Have the next attempt do again whatever led to `error`, if a model's answer did.

    Args:
        attempt: The attempt that is failing.
        branches: Its conversations. The latest turn of those that were blamed is at fault, or else the newest turn.
        error: What ends it.
        bad_answer: The exceptions with which the SDK rejects an answer.
    """
    chain = list(causes(error))
    if attempt.state.finished or any(_DEALT_WITH in vars(cause) for cause in chain):  # A nested run's own trouble.
        return
    blamed = [branch for branch in branches if any(branch._blamed_for is cause for cause in chain)]
    for branch in blamed or sorted(branches, key=lambda branch: branch._answered_at)[-1:]:
        calls = branch._calls
        # What a retry met again without getting any further is no passing trouble.
        stuck = attempt.previous_error == type(error).__name__ and calls.replayed
        if branch._turns and _is_at_fault(calls, error, bad_answer, stuck=stuck):
            vars(error)[_DEALT_WITH] = True
            await _take_back(attempt, branch, error)
        elif stuck and (_is_refusal(error) or not is_providers(error)):
            _explain(attempt, calls, error, "nothing shows that its answer is at fault")


def _is_at_fault(calls: TurnCalls, error: Exception, bad_answer: Errors, *, stuck: bool) -> bool:
    if _is_refusal(error):  # That may also be for a reason of the account's, such as a lack of credit.
        return calls.malformed or (stuck and (calls.empty or calls.has_invalid_call()))
    if is_providers(error):
        return False
    if any(isinstance(cause, bad_answer) for cause in causes(error)):
        return stuck or calls.malformed or not calls.interrupted()
    return calls.names_unknown_tool() or (stuck and _is_bad_value(error))


def _is_refusal(error: Exception) -> bool:
    return is_providers(error) and any(_status(cause) in _REFUSED_REQUEST for cause in causes(error))


def _is_bad_value(error: Exception) -> bool:
    chain = list(causes(error))
    return any(isinstance(e, _BAD_VALUE) for e in chain) and not any(isinstance(e, OSError | AgentError) for e in chain)


def _status(error: BaseException) -> object:
    """The HTTP status of a provider's error, under the names that their clients give it."""
    return getattr(error, "status_code", None) or getattr(error, "code", None)


async def _take_back(attempt: Attempt, branch: Branch, error: Exception) -> None:
    state, calls = attempt.state, branch._calls
    generation, failed = state.newest_generation + 1, [path for path in calls.failed() if path not in state.binding]
    if state.times_taken_back[calls.turn] >= _MOST_TIMES:
        reason = f"it has been asked for again {_MOST_TIMES} times"
    elif branch.has_later_turn:
        reason = "later turns build on it"
    elif not any(map(calls.prefix.contains, state.binding)):
        await attempt.write(Redo(path=calls.turn, generation=generation, turn=calls.turn, keys=calls.keys() or None))
        return
    elif failed and not (calls.malformed or is_providers(error)):
        for index, path in enumerate(failed):
            await attempt.write(
                Redo(path=path, generation=generation, started=True, turn=None if index else calls.turn)
            )
        return
    else:
        reason = "one of its calls has succeeded, was decided on or is not retry-safe"
    _explain(attempt, calls, error, reason)


def _explain(attempt: Attempt, calls: TurnCalls, error: Exception, reason: str) -> None:
    if attempt.journal:
        error.add_note(
            printable(f"A retry will replay {calls.turn} of run {attempt.run_id!r} and may fail in the same way, but ")
            + f"that turn is not taken back, because {reason}. To ask the model again from there, run `flyte agents "
            + printable(f"fork {attempt.run_id} --at {calls.turn}{store_flag(attempt.journal)}`")
            + " and pass the new id as run_id=."
        )
