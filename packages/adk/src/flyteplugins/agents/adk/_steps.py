"""Run work that no model has asked for, such as a node, as a step on a branch of its own."""

import contextlib
import logging
from collections.abc import Awaitable, Callable

from flyteplugins.agents.core import DriftError, fingerprint
from flyteplugins.agents.core.adapter import Call, Outcome

from ._scope import Scope

logger = logging.getLogger("flyteplugins.agents")


class NotRecordedError(Exception):
    """Leaves a step without an outcome although its work has ended, so that a later attempt does the work again."""


async def run_step(
    scope: Scope, name: str, execute: Callable[[], Awaitable[Outcome]], *, given: object = None
) -> Outcome | None:
    """Return the outcome of the step that `scope` belongs to, or `None` if `execute` raised `NotRecordedError`.

    `execute` must put `input_digest(given)` in its outcome's `extra` under "input" if there is anything `given`.
    """
    branch, call = scope.run.branch(*scope.prefix), Call(name, name, {})
    branch.adopt([call])
    with contextlib.suppress(NotRecordedError):
        while (outcome := await branch.call(call, execute)).replayed:
            has_changed = (outcome.extra or {}).get("input") != input_digest(given)
            branch.reopen(call.id)
            if branch.finished_calls() or _is_to_be_redone(scope, has_changed):
                continue
            if has_changed:
                _report_change(scope, name)
            break
        return outcome
    return None


def input_digest(given: object) -> str | None:
    return None if given is None else fingerprint({"input": Outcome.unrecorded(given).value})[:12]


def _is_to_be_redone(scope: Scope, has_changed: bool) -> bool:
    """With `on_drift="rerun"`, all that follows a redone turn runs again, since it may read that turn's state."""
    run = scope.run
    return run.options.on_drift == "rerun" and (has_changed or run.revision > scope.shared.first_revision)


def _report_change(scope: Scope, name: str) -> None:
    summary = f"Run {scope.run.id!r} differs from its record at the node {name!r}: its input."
    if scope.run.options.on_drift == "raise":
        raise DriftError(
            f'{summary} Undo the change, or pass on_drift="continue" to keep the recorded output, or "rerun" to run '
            "the node again."
        )
    logger.warning("%s The recorded output is kept.", summary)
