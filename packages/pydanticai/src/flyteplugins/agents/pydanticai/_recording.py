"""The outermost capability, which keeps the run open and records its tool calls and output functions."""

import asyncio
import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic_ai import (
    AgentRunResult,
    AgentStreamEvent,
    ApprovalRequired,
    CallDeferred,
    ModelResponse,
    RunContext,
    ToolCallPart,
    ToolDefinition,
    UserPromptNode,
)
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    AgentNode,
    CapabilityOrdering,
    WrapModelRequestHandler,
    WrapOutputProcessHandler,
    WrapRunHandler,
)
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAPIError, UnexpectedModelBehavior
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from flyteplugins.agents.core.adapter import Answer, Call, Run, RunOptions, Sdk, as_shown, open_run

from . import _calls, _codec, _ending, _identity, _live, _refusals, _sdk
from ._deferred import Deferrals
from ._hooks import HookDecisions
from ._output import record_output
from ._requests import with_requests
from ._steps import Steps, current_step
from ._toolset import RecordedToolset, runs_in_each_attempt

C = TypeVar("C")

SDK = Sdk(name="pydantic_ai", bad_answer=(UnexpectedModelBehavior,), no_answer=(ModelAPIError, FallbackExceptionGroup))


def find(root: AbstractCapability[Any] | None, kind: type[C]) -> C | None:
    leaves: list[Any] = []
    if root:
        root.apply(leaves.append)
    for leaf in leaves:
        while not isinstance(leaf, kind) and hasattr(leaf, "wrapped"):
            leaf = leaf.wrapped
        if isinstance(leaf, kind):
            return leaf
    return None


def recording_of(ctx: RunContext[Any]) -> "Recording":
    recording = find(ctx.root_capability, Recording)
    assert recording is not None
    return recording


def steps_of(ctx: RunContext[Any]) -> Steps:
    return recording_of(ctx).steps


# `run_agent` puts the run that it has opened here, so that the capability does not open a second one.
opened_run: ContextVar[Run | None] = ContextVar("flyteplugins.agents.pydanticai.run", default=None)


class _LeftUnfinished(asyncio.CancelledError):
    """Ends an attempt as a cancellation does, although the caller gets a result."""


class Engine:
    """The interface that `Recording` uses from the run's `FlyteDurability`."""

    _durable: bool
    _handler: EventStreamHandler[Any] | None

    async def _dispatch(self, ctx: RunContext[Any], call: _calls.ToolCall) -> object:
        raise NotImplementedError


@dataclass
class RunsOwnOptions(AbstractCapability[Any]):
    """What remains of a run's `FlyteDurability` if its agent has one too, since the SDK allows only one engine."""

    options: RunOptions
    name: str | None
    handler: EventStreamHandler[Any] | None


@dataclass
class Recording(_sdk.NodeWrapper):
    """Records a run. With `durable=False` it only reports events and usage, and the SDK behaves as usual."""

    options: RunOptions
    name: str | None = None
    steps: Steps = field(init=False, repr=False, compare=False)
    decisions: HookDecisions = field(init=False, repr=False, compare=False)
    deferrals: Deferrals = field(init=False, repr=False, compare=False)
    _engine: Engine | None = field(init=False, default=None)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])

    async def for_run(self, ctx: RunContext[Any]) -> "Recording":
        return Recording(self.options, self.name)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        caller = _sdk.Caller()
        with _ending.raising_in(caller, ctx):
            return await self._run(ctx, caller, handler)

    async def _run(self, ctx: RunContext[Any], caller: _sdk.Caller, handler: WrapRunHandler) -> AgentRunResult[Any]:
        given = opened_run.get()
        opened_run.set(None)  # An agent that a tool starts must open its own run.
        opening = contextlib.nullcontext(given) if given else await self._open(ctx)
        with contextlib.suppress(_LeftUnfinished):
            async with _sdk.model_scope(ctx), opening as run:
                await self._start(ctx, run, is_sdks_entry=not given)
                with _sdk.outside_any_step() if self._engine else contextlib.nullcontext():
                    result = await _ending.run_to_end(run, ctx, caller, handler)
                if self.steps.has_cancelled_stream:
                    raise _LeftUnfinished
                if self._engine:
                    result.output = await self.decisions.run_output(result.output)
                if not given:
                    run.finish(result.output, result)
        return result

    async def _open(self, ctx: RunContext[Any]) -> AbstractAsyncContextManager[Run]:
        options, name = self.options, self.name
        if own := find(ctx.root_capability, RunsOwnOptions):
            options, name = own.options.with_defaults(options), own.name or name
        name = name or (ctx.agent and ctx.agent.name) or "agent"
        if step := current_step.get():
            options = options.with_defaults(step.steps.run.options.for_sub_agent())
        return open_run(
            sdk=SDK.name,
            bad_answer=SDK.bad_answer,
            no_answer=SDK.no_answer,
            name=name,
            input=_codec.to_input(ctx.prompt, ctx.messages),
            options=await _identity.for_continuation(options, ctx.messages),
            arguments={"agent": ctx.agent, "deps": ctx.deps},
            context={"deps": ctx.deps, "user_id": ctx.user_id},
            history_keyword="message_history" if ctx.messages else None,
            default_id=functools.partial(_identity.default_id, ctx, name),
        )

    async def _start(self, ctx: RunContext[Any], run: Run, *, is_sdks_entry: bool) -> None:
        self.steps = Steps(run, ctx.usage)
        run.track("metadata", ctx.metadata)
        if engine := find(ctx.root_capability, Engine):
            own = find(ctx.root_capability, RunsOwnOptions)
            engine._durable, engine._handler = run.options.durable, (own and own.handler) or engine._handler
        self._engine = engine if run.options.durable else None
        self.decisions = HookDecisions(self.steps, ctx.root_capability)
        self.wraps_nodes = bool(self._engine) and self.decisions.has("after_node_run", "wrap_node_run")
        self.deferrals = Deferrals(self.steps, ctx, has_handler=self.decisions.has("handle_deferred_tool_calls"))
        await self.deferrals.choose_approver(is_sdks_entry=is_sdks_entry)

    async def before_node_run(self, ctx: RunContext[Any], *, node: "AgentNode[Any]") -> "AgentNode[Any]":
        if isinstance(node, UserPromptNode) and node.deferred_tool_results is not None:
            node.deferred_tool_results = await self.deferrals.accept(ctx, node.deferred_tool_results)
        return node

    async def wrap_node_run(self, ctx: RunContext[Any], *, node: Any, handler: Any) -> Any:
        return await self.decisions.node(lambda: handler(node))

    # Tools

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return RecordedToolset(toolset, self._call, lambda: self.steps.run, lambda: self.deferrals)

    async def wrap_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        if not self._records_decisions:
            return await handler(args)
        return await self.decisions.tool_validation(_codec.to_call(call), handler(args))

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        if not self._records_decisions or runs_in_each_attempt(tool_def):
            return await handler(args)

        async def finished(_: RunContext[Any]) -> object:
            raise AssertionError("Only a call that has finished is replayed without its hooks.")

        async def replay() -> object:
            result = await self._call(ctx, _codec.to_call(call), finished)
            hooks = ctx.root_capability or self
            return await hooks.after_tool_execute(ctx, call=call, tool_def=tool_def, args=args, result=result)

        return await self.decisions.tool_execution(_codec.to_call(call), handler(args), replay)

    @property
    def _records_decisions(self) -> bool:
        """A decision within a step is part of that step's record."""
        return self._engine is not None and not self.steps.in_step

    def _restore_tools(self, ctx: RunContext[Any]) -> None:
        """Give the SDK the tools that the latest turn had when it was recorded, to look its calls up in."""
        gone, unknown = self.steps.run.branch().tool_changes(self.steps.offered)
        if (gone or unknown) and ctx.tool_manager and (tools := ctx.tool_manager.tools) is not None:
            source = self.get_wrapper_toolset(FunctionToolset())
            tools.update({name: _sdk.stand_in_tool(name, source) for name in gone})
            for name in unknown:
                tools.pop(name, None)

    async def _call(self, ctx: RunContext[Any], call: Call, body: _calls.Body) -> object:
        if self.steps.in_step:  # One tool calls another.
            return await body(ctx)
        try:
            if self._engine:
                return await self.decisions.reach_tool(call.id, lambda: self._recorded_call(ctx, call, body))
            return await _calls.run_unrecorded(self.steps, ctx, call, lambda: body(ctx))
        except (ApprovalRequired, CallDeferred):
            self.deferrals.paused.add(call.id)
            raise

    async def _recorded_call(self, ctx: RunContext[Any], call: Call, body: _calls.Body) -> object:
        assert self._engine is not None
        record = functools.partial(_calls.through_engine, self._engine._dispatch, ctx, call)
        if call.name == "run_code":  # A resumed snippet skips its finished calls, so their requests would be lost.
            return await record(body)
        return await with_requests(ctx, self.steps.run.branch().decision("a tool", call.id), body, record)

    async def prepare_output_tools(self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]) -> list[ToolDefinition]:
        # An output function adds to the run's own usage counter, so nothing else may run at the same time.
        return [dataclasses.replace(tool, sequential=True) for tool in tool_defs] if self._engine else tool_defs

    async def wrap_output_validate(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        if ctx.partial_output or not self._records_decisions:
            return await handler(output)
        return await self.decisions.output_validation(ctx, handler(output))

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: WrapOutputProcessHandler
    ) -> Any:
        if ctx.partial_output or self.steps.in_step:
            return await handler(output)
        if not output_context.has_function:
            return await (self.decisions.output_processing(ctx, handler(output)) if self._engine else handler(output))
        name = output_context.function_name or ctx.tool_name or "output"
        call = as_shown(Call(f"output:{ctx.tool_call_id}", name, {}), output)
        if self._engine:
            return await record_output(self.steps, ctx, call, lambda: handler(output))
        return await _calls.run_unrecorded(self.steps, ctx, call, lambda: handler(output))

    # Turns

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        request, responses = request_context, []
        _refusals.check_tools(request.model_request_parameters.function_tools, self.steps.run.options)
        if self._engine:
            if self.steps.in_step:
                return await handler(request)
            response = await self.decisions.model_request(request, handler)
            self._restore_tools(ctx)
            return response

        async def ask() -> Answer:
            responses.append(await handler(request))
            return _codec.summarise(responses[0])

        await self.steps.turn(_codec.to_prompt(request.model, (), None, request.model_request_parameters), ask)
        return responses[0]

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """Whether this capability needs streaming. The SDK streams its requests if any capability does.

        In a job it must not, since hooks and models behave differently then. The engine streams them unseen.
        """
        return hasattr(self, "steps") and self.steps.run.streaming and not _live.in_job(self.steps.run)

    def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        # An engine sees the live stream, and passes on the text itself.
        return stream if self._engine else _live.emit_text_deltas(self.steps.run, stream)
