"""Takes a call along to the Flyte tasks that it starts, so that the agents in those are nested runs of its own.

Flyte's custom context reaches a child, and the child's children, without becoming an input. So a task's cache key and
its action's name stay the same.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

import flyte

from .._codec import Json, dumps
from .._flyte.context import TaskAttempt

_CONTEXT_KEY = "flyteplugins.agents.scope"


@dataclass(frozen=True, kw_only=True)
class PackedScope:
    """The parts of a `CallScope` that can travel, as JSON. `namespace` is the key of the call's, if it has one."""

    address: dict[str, Json]
    namespace: list[str] | None
    options: dict[str, Json]
    budgets: list[dict[str, Json]]


@contextlib.contextmanager
def sending(packed: PackedScope, task: TaskAttempt, group: str | None) -> Iterator[None]:
    """Give the packed scope to the tasks that start within the block, and put those in a group, if one is given."""
    content = dumps({"from": [task.run_name, task.action_name], "parcel": vars(packed)})
    with flyte.group(group) if group else contextlib.nullcontext(), flyte.custom_context(**{_CONTEXT_KEY: content}):
        yield


def received(task: TaskAttempt) -> PackedScope | None:
    """What an action above this one has sent. A Flyte run that a call launches gets the context too, but is apart."""
    if not (content := task.context.custom_context.get(_CONTEXT_KEY)):
        return None
    sent = json.loads(content)
    run_name, action_name = sent["from"]
    return PackedScope(**sent["parcel"]) if run_name == task.run_name and action_name != task.action_name else None
