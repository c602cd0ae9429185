"""Gives the current run its place among those beside it, and notes which runs this branch of the code has finished."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator
from contextvars import ContextVar

from .order import FinishOrder, Place
from .scope import current_namespace, holding
from .trail import Trail

_current_place: ContextVar[Place | None] = ContextVar("flyteplugins.agents.place", default=None)
_trail: ContextVar[tuple[weakref.ref[FinishOrder], Trail] | None] = ContextVar(
    "flyteplugins.agents.trail", default=None
)
_orders_by_loop = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, FinishOrder]()


@contextlib.asynccontextmanager
async def in_finish_order(*, for_run: bool = True) -> AsyncIterator[Place]:
    """End the block only when it is this run's turn among those beside it.

    An entry point wraps all that it does with `for_run=False`. The run that it opens then takes over that place.
    """
    reserved = _current_place.get()
    if for_run and reserved and not reserved.taken:
        reserved.taken = True
        yield reserved
        return
    namespace = current_namespace()
    order = (
        namespace.order
        if namespace
        else _orders_by_loop.setdefault(asyncio.get_running_loop(), FinishOrder(in_task=False))
    )
    with order.place() as place:
        with contextlib.nullcontext() if for_run else holding(_current_place, place):
            yield place
        await place.wait_for_turn()
    if namespace and place.run_id:
        _trail.set((weakref.ref(order), Trail(place.run_id, current_trail())))


def current_trail() -> Trail:
    """The runs that this branch of the code has finished. Each asyncio task is a branch of its own."""
    found, namespace = _trail.get(), current_namespace()
    return found[1] if found and namespace and found[0]() is namespace.order else Trail()
