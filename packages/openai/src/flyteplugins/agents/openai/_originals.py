"""Show the user's own agents, in place of our copies, in the SDK's items and events."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from agents import AgentUpdatedStreamEvent, RunItem, RunItemStreamEvent, StreamEvent

T = TypeVar("T")


def restore(item: T, original: Callable[[Any], Any]) -> T:
    """Change an item of a result, so that it refers to the user's objects."""
    for name in ("agent", "source_agent", "target_agent", "guardrail"):
        if hasattr(item, name):
            setattr(item, name, original(getattr(item, name)))
    return item


class LiveView:
    """The events and items of a stream, for the user. They are copies, since the SDK is still working with its own."""

    def __init__(self, original: Callable[[Any], Any]) -> None:
        self.original = original
        self._shown: dict[int, tuple[RunItem, RunItem]] = {}

    def event(self, event: StreamEvent) -> StreamEvent:
        if isinstance(event, AgentUpdatedStreamEvent):
            return dataclasses.replace(event, new_agent=self.original(event.new_agent))
        if isinstance(event, RunItemStreamEvent):
            return dataclasses.replace(event, item=self.item(event.item))
        return event

    def item(self, item: RunItem) -> RunItem:
        if id(item) not in self._shown:
            self._shown[id(item)] = item, restore(copy.copy(item), self.original)
        return self._shown[id(item)][1]
