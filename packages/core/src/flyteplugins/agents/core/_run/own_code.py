"""Tells whether a branch of a job is busy with the job's own code, which a suspension would cut off.

Before Python 3.14, asyncio has no public way to ask what a task is waiting for, so this reads the attributes that
debuggers read. A branch that waits for a lock, an event or a queue is taken to be waiting for another branch.
"""

import asyncio
import gc
import inspect
from collections.abc import Collection, Iterable
from types import FrameType, GeneratorType
from typing import Any, TypeAlias

Awaited: TypeAlias = "asyncio.Future[Any]"

# These have no attribute for the generator or coroutine that they drive, but the garbage collector lists it first.
_WRAPPERS = {"async_generator_asend", "async_generator_athrow", "anext_awaitable", "coroutine_wrapper"}


def runs_own_code(body: Awaited, tools: Iterable[Awaited], in_runs: Collection[object]) -> bool:
    """Whether `body`, a tool or a task that they await waits for I/O, a timer or a thread, outside our own code."""
    pending, seen = [body, *tools], set[object]()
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
        return _shielded_by(future) if children is None else children
    if (waiter := getattr(future, "_fut_waiter", None)) is None:  # It is about to run.
        return None
    if not (paused := _paused_in(future)):
        return ()
    frames = list(paused.values())
    frame = frames[-1]
    match _name(frame):
        case "asyncio.tasks", "_wait":
            return list(frame.f_locals.get("fs", ()))
        case "asyncio.tasks", "wait_for" if asyncio.isfuture(inner := frame.f_locals.get("fut")):
            return [inner]
        case ("asyncio.taskgroups", _) | ("anyio._backends._asyncio", "TaskGroup.__aexit__"):
            return list(getattr(frame.f_locals.get("self"), "_tasks", ()))
        case "asyncio.queues", _ if len(frames) > 1 and _name(frames[-2])[1].endswith("._wait_for_one"):
            return _left_in_as_completed(paused)
        case "asyncio.locks" | "asyncio.queues", _:
            # Only another task can end such a wait, unless anyio or httpx is using it to wait for the network.
            return None if any(map(_is_networking, frames)) else ()
    return [waiter]


def _shielded_by(future: Awaited) -> list[Awaited] | None:
    """If `asyncio.shield` made this future, the one that it protects. Only a callback of the first refers to that."""
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if inspect.isfunction(callback) and callback.__qualname__ == "shield.<locals>._outer_done_callback":
            return [inspect.getclosurevars(callback).nonlocals["inner"]]
    return None


def _name(frame: FrameType) -> tuple[str, str]:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_qualname


def _is_networking(frame: FrameType) -> bool:
    module, function = _name(frame)
    return module.startswith(("httpcore", "anyio._core._sockets")) or function.startswith("SocketStream.")


def _left_in_as_completed(paused: dict[object, FrameType]) -> Iterable[Awaited] | None:
    """The futures that `asyncio.as_completed` has yet to yield, or `None` if they cannot be found."""
    if iterator := list(paused.values())[-2].f_locals.get("self"):  # Python 3.13.
        return list(iterator._todo)
    for held in gc.get_referents(*reversed(paused)):  # Before that it is a generator, which the caller's loop holds.
        if isinstance(held, GeneratorType) and held.gi_frame and _name(held.gi_frame)[1] == "as_completed":
            return list(held.gi_frame.f_locals.get("todo", ()))
    return None


def _paused_in(task: "asyncio.Task[Any]") -> dict[object, FrameType]:
    """The coroutines and async generators in which a task is paused, outermost first, with their frames."""
    paused: dict[object, FrameType] = {}
    awaitable: object = task.get_coro()
    while True:
        if type(awaitable).__name__ in _WRAPPERS:
            awaitable = next(iter(gc.get_referents(awaitable)), None)
        elif frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None):
            paused[awaitable] = frame
            awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)
        else:
            return paused
