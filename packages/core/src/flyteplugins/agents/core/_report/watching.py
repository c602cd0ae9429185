"""Sets up the listeners of an outermost run: the log, the terminal, the report and spans."""

import contextlib
import sys
from collections.abc import AsyncIterator

import flyte

from .._events import Listener
from . import live
from .log import log_event
from .progress import progress
from .tab import reporting


@contextlib.asynccontextmanager
async def watching(*, observability: bool) -> AsyncIterator[tuple[Listener, ...]]:
    async with contextlib.AsyncExitStack() as stack:
        listeners: list[Listener | None] = [log_event, *await stack.enter_async_context(progress())]
        if observability:
            listeners.append(live.listener())
            if flyte.ctx():
                listeners.append(await stack.enter_async_context(reporting()))
            if "opentelemetry.trace" in sys.modules:  # If it has not been imported, no tracer provider is set.
                from . import otel

                listeners.append(otel.listener())
        yield tuple(filter(None, listeners))
