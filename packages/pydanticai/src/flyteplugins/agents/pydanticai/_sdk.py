"""Every use of the SDK's private API. Check this file first when the SDK is upgraded."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pydantic
from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai._run_context import _IN_DURABLE_UNIT
from pydantic_ai.agent import _WrapRunHandoff
from pydantic_ai.capabilities import AbstractCapability, Hooks
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_ai.toolsets.combined import _CombinedToolsetTool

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


class Caller:
    """The task in which the SDK runs the agent, as seen from `wrap_run`. Make this before `wrap_run` awaits."""

    def __init__(self) -> None:
        # The SDK gives the state that the two tasks share only to the root capability, as the owner of its handler.
        self._handoff: _WrapRunHandoff | None = None
        frame = inspect.currentframe()
        while frame and not self._handoff:
            owner = getattr(frame.f_locals.get("handler"), "__self__", None)
            frame, self._handoff = frame.f_back, owner if isinstance(owner, _WrapRunHandoff) else None

    async def stop(self, ctx: RunContext[Any]) -> None:
        """If the agent is still running, cancel it and wait until it has unwound."""
        if self._handoff and self._handoff.run_ready.is_set() and not self._handoff.run_done.is_set():
            ctx.cancel()
            await self._handoff.run_done.wait()

    def raise_instead(self, error: BaseException) -> None:
        """Have the caller get an error that `wrap_run` is about to raise, in place of its own."""
        if self._handoff:
            self._handoff.handler_errors.append(error)

    def skip_error_hooks(self, *, when: Callable[[], bool]) -> None:
        if self._handoff:
            hooks: Any = _RunHooks(self._handoff.run_capability, when)
            self._handoff.run_capability = hooks


class _RunHooks:
    def __init__(self, root: AbstractCapability[Any], skips_errors: Callable[[], bool]) -> None:
        self._root = root
        self._skips_errors = skips_errors

    async def on_run_error(self, ctx: RunContext[Any], *, error: BaseException) -> object:
        if self._skips_errors():
            raise error
        return await self._root.on_run_error(ctx, error=error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._root, name)


def is_sync(tool: ToolsetTool[Any]) -> bool:
    """Whether the SDK runs this tool's function in a thread."""
    while source := getattr(tool, "source_tool", None):
        tool = source
    return not getattr(tool, "is_async", True)


def model_scope(ctx: RunContext[Any]) -> contextlib.AbstractAsyncContextManager[None]:
    """Give the model an HTTP client for this event loop, and keep its connections open for the run.

    The SDK leaves this out of a durable run, since other engines send their requests from another process.
    """
    if not (ctx.in_durable_context and isinstance(ctx.model, Model)):
        return contextlib.nullcontext()
    ctx.model._refresh_http_client()
    return ctx.model._run_scope()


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


class NodeWrapper(AbstractCapability[Any]):
    """A capability whose `wrap_node_run` is used only while `wraps_nodes` is set."""

    wraps_nodes = False

    @property
    def _has_wrap_node_run(self) -> bool:
        return self.wraps_nodes


def has_hook(capability: AbstractCapability[Any], hook: str) -> bool:
    if isinstance(capability, Hooks):
        return bool(capability._get(hook)) or getattr(type(capability), hook) is not getattr(Hooks, hook)
    return getattr(type(capability), hook) is not getattr(AbstractCapability, hook)


def has_output_validators(agent: object) -> bool:
    while wrapped := getattr(agent, "wrapped", None):
        agent = wrapped
    return bool(getattr(agent, "_output_validators", True))


def stand_in_tool(name: str, source: AbstractToolset[Any]) -> ToolsetTool[Any]:
    """Return a tool that takes any arguments and calls `source`, even when the run has combined that with others."""
    fields: dict[str, Any] = {
        "toolset": source,
        "tool_def": ToolDefinition(name=name),
        "max_retries": sys.maxsize,  # Its recorded errors did not end the run, so they must not end the replay.
        "args_validator": pydantic.TypeAdapter(dict[str, Any]).validator,
    }
    return _CombinedToolsetTool(**fields, source_toolset=source, source_tool=ToolsetTool(**fields))
