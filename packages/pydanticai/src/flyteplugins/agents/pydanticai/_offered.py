"""Show the SDK, in a replayed request, the tools that the request had when it was recorded.

The SDK adds a part to the history when a tool appears during a run. With today's tools, a replay would lose that part.
"""

from collections.abc import Collection
from dataclasses import replace

from pydantic_ai import ToolDefinition
from pydantic_ai.messages import ModelRequest, ToolAvailabilityDeltaPart
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters


class OfferedTools:
    """The difference between today's tools and the recorded ones, for the current request."""

    def __init__(self) -> None:
        self._gone: list[str] = []
        self._new: list[ToolDefinition] = []
        self._seen: set[str] = set()

    def as_recorded(self, parameters: ModelRequestParameters, names: Collection[str] | None) -> ModelRequestParameters:
        """Return a request's parameters with the tools of these `names`. With `None` the request is live."""
        today = {*parameters.tool_defs, *(tool.unique_id for tool in parameters.native_tools)}
        plain = [tool for tool in parameters.function_tools if not tool.defer_loading]
        self._gone = [name for name in names or () if name not in today]
        self._new = [tool for tool in plain if names is not None and tool.name not in names]
        self._seen.update(today if names is None else names)
        stand_ins = [ToolDefinition(name=name) for name in self._gone]
        return _swapped(parameters, [tool.name for tool in self._new], stand_ins)

    def announce(self, request: ModelRequestContext, names: Collection[str] | None) -> None:
        """Add the part for a replayed request that a hook now skips, and that the SDK therefore does not prepare."""
        seen = set(self._seen)
        tools = self.as_recorded(request.model_request_parameters, names).function_tools
        added = [tool.name for tool in tools if not tool.defer_loading and tool.name not in seen]
        # The SDK adds no part if none of the request's tools was there before.
        if added and seen.intersection(names or ()) and isinstance(last := request.messages[-1], ModelRequest):
            last.parts = [*last.parts, ToolAvailabilityDeltaPart(tools_added=added)]

    def as_today(self, parameters: ModelRequestParameters) -> ModelRequestParameters:
        """Undo `as_recorded`, to check for drift or to send the request."""
        return _swapped(parameters, self._gone, self._new)


def _swapped(
    parameters: ModelRequestParameters, remove: list[str], add: list[ToolDefinition]
) -> ModelRequestParameters:
    if not (remove or add):
        return parameters
    kept = [tool for tool in parameters.function_tools if tool.name not in remove]
    return replace(parameters, function_tools=[*kept, *add])
