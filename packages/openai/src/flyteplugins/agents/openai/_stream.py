"""`Runner.run_streamed`, which must return its result before the run can be opened.

The caller gets a `RunResultStreaming` whose task opens the run, starts the SDK's own stream and passes on its events.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator
from typing import Any, cast

import agents
from agents import Agent, RunResultStreaming, StreamEvent

from . import _sdk
from ._graph import SDK, AgentCopies
from ._originals import LiveView


class StoppedAfterTurn(asyncio.CancelledError):
    """Leaves the run unfinished, as any cancellation does, although the stream ends without an error."""


class StreamRelay:
    """Runs the SDK's stream, and shows it through `front` with the user's own agents."""

    def __init__(self, front: RunResultStreaming) -> None:
        self._front = front

    async def run(self, copies: AgentCopies, agent: Agent[Any], input: Any, **keywords: Any) -> RunResultStreaming:
        view = LiveView(copies.original)
        source = await SDK.wrap_call(functools.partial(self._pass_on, view))(agent, input, **keywords)
        is_cut_short = _sdk.stops_after_turn(source) and source.final_output is None and not source.interruptions
        await copies.restore_originals(source, agent, is_paused=is_cut_short or bool(source.interruptions))
        _sdk.mirror(self._front, source)
        if is_cut_short:
            raise StoppedAfterTurn
        return self._front

    async def _pass_on(self, view: LiveView, agent: Agent[Any], input: Any, **keywords: Any) -> RunResultStreaming:
        source = agents.Runner.run_streamed(agent, input, **keywords)
        async with contextlib.aclosing(cast(AsyncGenerator[StreamEvent, None], source.stream_events())) as events:
            try:
                async for event in events:
                    if event.type == "raw_response_event":
                        _sdk.put_event(self._front, event)
                    else:
                        self._show(source, view)
                        _sdk.put_event(self._front, view.event(event))
                        # The SDK gives its consumer the time to cancel before the next turn, so ours gets that too.
                        await _sdk.wait_for_consumer(self._front)
                    if _sdk.stops_after_turn(self._front):
                        source.cancel("after_turn")
            except asyncio.CancelledError:
                source.cancel()
                await asyncio.gather(*filter(None, [source.run_loop_task]), return_exceptions=True)
                raise
            finally:
                self._show(source, view)
        return source

    def _show(self, source: RunResultStreaming, view: LiveView) -> None:
        _sdk.mirror(self._front, source)
        self._front.current_agent = view.original(source.current_agent)
        self._front.new_items = list(map(view.item, source.new_items))
