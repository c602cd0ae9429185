"""Three tools to copy from. Between them they use every kind of declaration that a tool can have."""

import time
from typing import Any, NotRequired, TypedDict

from flyteplugins.agents.core import Context, ExecutionContext, Input, Param, Task

__all__ = ["AssembleResult", "assemble", "passthrough", "wait"]


class AssembleResult(TypedDict):
    message: str
    detail: NotRequired[str]


def assemble(
    title: str,
    subtitle: Input[str],
    tag: Param[str],
    element_id: Context[str] = "unassigned",
    repeat: Param[int] = 1,
    note: str | None = None,
) -> AssembleResult:
    """Make a message of a title and a subtitle.

    Args:
        title: The first part of the message.
        subtitle: The second part of the message.
        tag: From the developer, with `tool(assemble, params={"tag": ...})`.
        element_id: From the run's `tool_context=`, or from a fan-out's element.
        repeat: From the developer too, but optional.
        note: A remark to return beside the message.
    """
    result: AssembleResult = {"message": " ".join([f"{title} — {subtitle} [{tag}/{element_id}]"] * repeat)}
    if note is not None:
        result["detail"] = note
    return result


def passthrough(task: Task) -> dict[str, Any]:
    """Return whatever arguments were given."""
    return dict(task.inputs)


def wait(seconds: Param[float], context: ExecutionContext | None = None) -> dict[str, Any]:
    """Wait for a while, or until the run is cancelled."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        if context and context.is_cancelled:
            return {"cancelled": True}
        time.sleep(min(left, 0.01))
    return {"cancelled": False}
