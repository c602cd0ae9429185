"""The "Agent" tab of the Flyte task report."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator

import flyte
import flyte.report

from .._events import AgentEvent, Listener
from .._flyte.private import is_forked
from .._text import logger
from .timeline import Timeline

_TAB = "Agent"
_REFRESH_SECONDS = 2


async def flush_report() -> None:
    """Publish the task's report, if there is one. A failure is logged, never raised."""
    if not flyte.ctx() or is_forked():  # A forked worker has a stale copy of the report, and its upload would hang.
        return
    try:
        await flyte.report.flush.aio()
    except Exception:  # noqa: BLE001 - watching a run must not break it
        logger.exception("The task report could not be written.")


@contextlib.asynccontextmanager
async def reporting() -> AsyncIterator[Listener]:
    """Give a listener that keeps this run's part of the tab up to date, even if the run fails."""
    events, timeline, ended = deque[AgentEvent](), Timeline(), asyncio.Event()
    tab, shown = flyte.report.get_tab(_TAB), ""

    def render() -> tuple[str, str]:
        from . import page

        while events:
            timeline.add(events.popleft())
        if ended.is_set() or timeline.root.status != "unfinished":
            return page.style(), page.fragment(timeline)
        return page.style(), page.fragment(timeline, "waiting" if timeline.root.is_waiting else "running")

    async def publish() -> None:
        nonlocal shown
        style, html = await asyncio.to_thread(render)
        if style not in tab.content:
            tab.log(style)
        if shown in tab.content:
            tab.content[tab.content.index(shown)] = html
        else:
            tab.log(html)
        shown = html
        await flush_report()

    async def refresh() -> None:
        pause: float = _REFRESH_SECONDS
        while not ended.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), pause)
            began = time.monotonic()
            while events:
                await publish()
                if not ended.is_set():
                    break
            pause = max(_REFRESH_SECONDS, 20 * (time.monotonic() - began))  # A long report is redrawn less often.

    refreshing = asyncio.ensure_future(refresh())
    try:
        yield lambda event: None if event.type == "text_delta" else events.append(event)
    finally:
        ended.set()
        try:
            await refreshing
        except Exception:  # noqa: BLE001 - watching a run must not break it
            logger.exception("The task report could not be drawn.")
