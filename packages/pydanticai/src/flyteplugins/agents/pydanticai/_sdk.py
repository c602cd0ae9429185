"""Every use of the SDK's private API. Check this file first when the SDK is upgraded."""

import contextlib
from collections.abc import Iterator
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai._run_context import _IN_DURABLE_UNIT
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import ToolsetTool

_REQUESTED = "flyte:requested"


class InProcessDurability(BaseDurabilityCapability[Any]):
    """An engine whose steps run in the run's own process, on the very model object that the run chose.

    The base class sends a model's id to a step and builds the model again there. That would refuse a model object
    given to one run, and open a new HTTP client for every turn of a model given by name. An instance serves one run.
    """

    @property
    def has_resolve_model_id(self) -> bool:
        return False

    def _model_id_for_request(self, ctx: RunContext[Any], request_context: ModelRequestContext) -> str:
        self.register_model(_REQUESTED, request_context.model)
        return _REQUESTED

    async def _resolve_model_for_request(self, model_id: str | None, run_context: RunContext[Any]) -> Model:
        if model_id in self._extra_models:
            return self._extra_models[model_id]
        return await super()._resolve_model_for_request(model_id, run_context)


def is_sync(tool: ToolsetTool[Any]) -> bool:
    """Whether the SDK runs this tool's function in a thread."""
    while source := getattr(tool, "source_tool", None):
        tool = source
    return not getattr(tool, "is_async", True)


def function_of(tool: ToolsetTool[Any]) -> object:
    """Return a function tool's function, looking through any toolsets that wrap the tool."""
    while source := getattr(tool, "source_tool", None):
        tool = source
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    return getattr(schema, "function", None)


@contextlib.contextmanager
def outside_any_step() -> Iterator[None]:
    """Hide an outer run's step. Inside one, the SDK runs durable operations without telling the engine."""
    token = _IN_DURABLE_UNIT.set(False)
    try:
        yield
    finally:
        _IN_DURABLE_UNIT.reset(token)
