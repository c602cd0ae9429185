"""Tells whether a branch of a job is busy with the job's own code, which a suspension would cut off.

Before Python 3.14, asyncio has no public way to ask what a task is waiting for, so this reads the attributes that
debuggers read. Where it cannot tell, it takes the branch to be waiting for another.
"""

import asyncio
from collections.abc import Collection, Iterable
from types import FrameType
from typing import Any, TypeAlias

Awaited: TypeAlias = "asyncio.Future[Any]"


def runs_own_code(body: Awaited, in_runs: Collection[object]) -> bool:
    """Whether `body`, or a task that it awaits, waits for I/O, a timer or a thread and is not in one of our runs."""
    pending, seen = [body], set[object]()
    while pending:
        if (future := pending.pop()) in seen or future in in_runs or future.done():
            continue
        seen.add(future)
        if (awaited := _awaited_by(future)) is None:
            return True
        pending += awaited
    return False


def _awaited_by(future: Awaited) -> Iterable[Awaited] | None:
    """The futures that this one waits for, or `None` if it waits for something outside the event loop."""
    if not isinstance(future, asyncio.Task):
        children: list[Awaited] | None = getattr(future, "_children", None)  # Of `asyncio.gather`.
        return children
    if (waiter := getattr(future, "_fut_waiter", None)) is None:  # It is about to run.
        return None
    if not (frames := _frames(future)):
        return ()
    frame = frames[-1]
    match frame.f_globals.get("__name__"), frame.f_code.co_qualname:
        case "asyncio.tasks", "_wait":
            return list(frame.f_locals.get("fs", ()))
        case "asyncio.tasks", "wait_for" if asyncio.isfuture(inner := frame.f_locals.get("fut")):
            return [inner]
        case "asyncio.taskgroups", _:
            return list(getattr(frame.f_locals.get("self"), "_tasks", ()))
        case "asyncio.locks" | "asyncio.queues", _:
            # Only another task can end such a wait, unless anyio, and so httpx, is reading a socket with it.
            return None if any(one.f_code.co_qualname.startswith("SocketStream.") for one in frames) else ()
    return [waiter]


def _frames(task: "asyncio.Task[Any]") -> list[FrameType]:
    """The frames in which a task is paused, outermost first. There are none if an async generator hides the rest."""
    frames: list[FrameType] = []
    awaitable: object = task.get_coro()
    while frame := getattr(awaitable, "cr_frame", None):
        frames.append(frame)
        awaitable = getattr(awaitable, "cr_await", None)
    return [] if type(awaitable).__name__.startswith("async_generator") else frames
