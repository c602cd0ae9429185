"""Every use of the SDK's private API. Check this file first when the SDK is upgraded."""

import contextlib
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import pydantic

from flyteplugins.agents.core.adapter import private_names

with private_names("pydantic-ai-slim", adapter="pydanticai") as require:
    from pydantic_ai import (
        Agent,
        ModelResponsePart,
        ModelResponseStreamEvent,
        RunContext,
        ToolDefinition,
    )
    from pydantic_ai._agent_graph import GraphAgentDeps, _GraphOutputSubmitter
    from pydantic_ai._output import OutputSchema
    from pydantic_ai._parts_manager import ModelResponsePartsManager
    from pydantic_ai._run_context import _IN_DURABLE_UNIT
    from pydantic_ai.agent import AbstractAgent, _WrapRunHandoff
    from pydantic_ai.capabilities import AbstractCapability, Hooks
    from pydantic_ai.capabilities.abstract import leaf_capabilities
    from pydantic_ai.durable_exec import BaseDurabilityCapability
    from pydantic_ai.models import Model, ModelRequestContext, StreamedResponse
    from pydantic_ai.models.wrapper import WrapperModel
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
    from pydantic_ai.toolsets.combined import _CombinedToolsetTool
    from pydantic_ai.toolsets.function import FunctionToolsetTool
    from pydantic_ai.ui._adapter import _ServerSystemPromptReinjector
    from pydantic_ai.ui._utils import get_ui_message_id

    require(AbstractCapability, "_has_prepare_model_request", "_has_wrap_node_run")
    require(Agent, "_output_schema", "_output_validators")
    require(BaseDurabilityCapability, "_build_durable_model", "_check_realtime", "_extra_models", "_one_per_agent")
    require(BaseDurabilityCapability, "_bind_model_operations")
    require(BaseDurabilityCapability, "_model_id_for_request", "_resolve_model_for_request")
    require(FunctionToolsetTool, "call_func", "is_async")
    require(GraphAgentDeps, "output_schema")
    require(Hooks, "_get")
    require(Model, "_refresh_http_client", "_run_scope", "_with_serving_wrapper")
    require(ModelResponsePartsManager, "apply_event", "get_parts")
    require(OutputSchema, "allows_deferred_tools")
    require(RunContext, "_answered_by", "_output_submitter")
    require(StreamedResponse, "_event_iterator", "_get_event_iterator", "_parts_manager")
    require(_CombinedToolsetTool, "source_tool", "source_toolset")
    require(_GraphOutputSubmitter, "ctx")
    require(_WrapRunHandoff, "handler_errors", "run_capability", "run_done", "run_ready")

from . import _refusals

_REQUESTED = "flyte:requested"


class InProcessDurability(BaseDurabilityCapability[Any]):
    """An engine whose steps run in the run's own process, on the very model object that the run chose.

    The base class sends a model's id to a step and builds the model again there. That would refuse a model object
    given to one run, and open a new HTTP client for every turn of a model given by name. An instance serves one run.
    """

    _one_per_agent = None  # Until it is bound, which lets a run bring its own options to an agent that has an engine.

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        bound = super().for_agent(agent)
        for leaf in leaf_capabilities(bound):
            if isinstance(leaf, InProcessDurability):
                vars(leaf)["_one_per_agent"] = BaseDurabilityCapability._one_per_agent
        return bound

    @property
    def has_resolve_model_id(self) -> bool:
        return False

    @property
    def _has_prepare_model_request(self) -> bool:
        """The SDK reads this only to copy every tool's schema for a hook that might edit it. The engine's does not."""
        return False

    def _check_realtime(self) -> None:
        """The SDK's own refusal says to leave the run, but an agent with this capability is always in one."""
        if self.in_durable_context:
            raise _refusals.realtime()

    def _bind_model_operations(self, *args: Any, **keywords: Any) -> Any:
        """The SDK would bind them again for each request, to name them after its model. Our steps do not use names."""
        self._bound_model_operations = super()._bind_model_operations(*args, **keywords)
        return self._bound_model_operations

    def _model_id_for_request(self, ctx: RunContext[Any], request_context: ModelRequestContext) -> str:
        self.register_model(_REQUESTED, request_context.model)
        return _REQUESTED

    async def _resolve_model_for_request(self, model_id: str | None, run_context: RunContext[Any]) -> Model:
        if model_id in self._extra_models:
            return self._extra_models[model_id]
        return await super()._resolve_model_for_request(model_id, run_context)


class AroundDurableModel(WrapperModel):
    """A wrapper of the engine's model, which leaves it to that model to apply the capabilities' model wrappers."""

    def _with_serving_wrapper(self, wrap: Callable[[Model], Model]) -> Model:
        if (wrapped := self.wrapped._with_serving_wrapper(wrap)) is self.wrapped:
            return self
        changed = object.__new__(type(self))  # `copy.copy` would be answered by the wrapped model.
        vars(changed).update(vars(self), wrapped=wrapped)
        return changed


class ForwardedStream(StreamedResponse):
    """A stream of another stream's events, to which the SDK has already added those that mark ends and results."""

    def events(self) -> AsyncIterator[ModelResponseStreamEvent]:
        raise NotImplementedError

    def parts_so_far(self) -> list[ModelResponsePart]:
        return self._parts_manager.get_parts()

    def __aiter__(self) -> AsyncIterator[ModelResponseStreamEvent]:
        if self._event_iterator is None:
            self._event_iterator = self._get_event_iterator()
        return self._event_iterator

    async def _get_event_iterator(self) -> AsyncIterator[ModelResponseStreamEvent]:
        async for event in self.events():
            self._parts_manager.apply_event(event)
            yield event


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
    return bool(getattr(_unwrapped(agent), "_output_validators", True))


def declares_deferred_output(agent: object) -> bool:
    """Whether `DeferredToolRequests` is among an agent's own output types."""
    schema = getattr(_unwrapped(agent), "_output_schema", None)
    return schema is not None and schema.allows_deferred_tools


def _unwrapped(agent: object) -> object:
    while wrapped := getattr(agent, "wrapped", None):
        agent = wrapped
    return agent


def allows_deferred_output(ctx: RunContext[Any]) -> bool:
    """Whether `DeferredToolRequests` is among a run's output types."""
    submitter = ctx._output_submitter
    return isinstance(submitter, _GraphOutputSubmitter) and submitter.ctx.deps.output_schema.allows_deferred_tools


def wrap_deferred_handler(ctx: RunContext[Any], wrapper: Callable[..., Any]) -> Any:
    """Put `wrapper` in place of a run's `handle_deferred_tool_calls` hooks, and return a function that calls those.

    The SDK has no hook that wraps them. The root capability is this run's own, since `Recording` is new in each run.
    """
    assert ctx.root_capability is not None
    hooks = ctx.root_capability.handle_deferred_tool_calls
    vars(ctx.root_capability)["handle_deferred_tool_calls"] = wrapper
    return hooks


def approver_of(ctx: RunContext[Any]) -> str | None:
    """The `answered_by` of the call that is running."""
    return ctx._answered_by


def is_from_ui_adapter(ctx: RunContext[Any]) -> bool:
    return any(isinstance(one, _ServerSystemPromptReinjector) for one in ctx.capabilities.values()) or any(
        get_ui_message_id(message) is not None for message in ctx.messages
    )


def stand_in_tool(name: str, source: AbstractToolset[Any]) -> ToolsetTool[Any]:
    """Return a tool that takes any arguments and calls `source`, even when the run has combined that with others."""
    fields: dict[str, Any] = {
        "toolset": source,
        "tool_def": ToolDefinition(name=name),
        "max_retries": sys.maxsize,  # Its recorded errors did not end the run, so they must not end the replay.
        "args_validator": pydantic.TypeAdapter(dict[str, Any]).validator,
    }
    return _CombinedToolsetTool(**fields, source_toolset=source, source_tool=ToolsetTool(**fields))
