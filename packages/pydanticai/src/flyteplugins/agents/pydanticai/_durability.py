"""The capability that makes a run durable."""

from collections.abc import AsyncIterable, Sequence
from typing import Any, Unpack, final

from pydantic_ai import AgentStreamEvent, RunContext
from pydantic_ai.agent import AbstractAgent, EventStreamHandler, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability, CombinedCapability
from pydantic_ai.durable_exec import JSON_CODEC, DurabilityEngineSpec
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import RecordingKeywords, RunOptions

from . import _stream
from ._calls import ToolCall, dispatch_toolset
from ._live import emit_text_deltas, with_live_text
from ._model import Backend
from ._recording import Engine, Recording, RunsOwnOptions, find, recording_of, steps_of
from ._sdk import InProcessDurability


@final
class FlyteDurability(InProcessDurability, Engine):
    """Makes Pydantic AI's own entry points durable: `run`, `run_stream`, `iter`, the UI adapters and the rest.

    Put it in `capabilities=[...]`, on the agent or on one run. If both have one, the run's options win.

    Args:
        name: By default, the agent's. It is part of the run's identity.
        event_stream_handler: Gets all of a run's events. Unlike other handlers, it gets a model's tool calls before
            they are recorded, and no events for a turn that is replayed.
        **options: `run_id`, `on_drift`, `durable`, `observability`, `approval_callback`, `approval_timeout`,
            `tool_context`, `labels`, `budget`, `on_wait` and `folder`, as in `run_agent`. An option that is passed
            to `run_agent` wins over the one given here.

    Example:
        ```python
        result = await agent.run("Refund order 42.", capabilities=[FlyteDurability(run_id="order-42")])
        ```
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="Flyte",
        durable_unit_noun="step",
        durable_container_noun="run",
        codec=JSON_CODEC,
        wrapped_toolset_kinds=frozenset({"function"}),
        accepts_cancellation_token=True,  # A cancelled run is an unfinished one, which the next attempt resumes.
    )

    def __init__(
        self,
        *,
        name: str | None = None,
        event_stream_handler: EventStreamHandler[Any] | None = None,
        **options: Unpack[RecordingKeywords],
    ) -> None:
        if unknown := sorted(options.keys() - RecordingKeywords.__annotations__.keys()):
            raise TypeError(f"FlyteDurability() got an unexpected keyword argument {unknown[0]!r}")
        if name is not None and not (isinstance(name, str) and name):
            raise ConfigError(f"name= takes text, not {name!r}.")
        super().__init__(name=name, event_stream_handler=self._on_events)
        self._options = RunOptions(**options)
        self._given_name = name
        self._handler = event_stream_handler
        self._durable = self._options.durable
        self._for_one_run = False
        self._backend = Backend(name or "agent")
        self._dispatch_toolset = dispatch_toolset()
        self._dispatch_target: tuple[AbstractToolset[Any], ToolsetTool[Any]] | None = None

    @property
    def in_durable_context(self) -> bool:
        return self._durable

    def get_durable_operation_backend(self) -> Backend:
        return self._backend

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        if (other := find(agent.root_capability, FlyteDurability)) and other is not self and other.agent is not None:
            return RunsOwnOptions(self._options, self._given_name, self._handler)
        return self._bind(agent)

    def _bind(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        bound = super().for_agent(_AgentForEngine(agent, self._dispatch_toolset))
        return CombinedCapability([Recording(self._options, self._given_name), bound])

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        """Return a separate engine for each run, because an engine holds its run's models."""
        assert ctx.agent is not None
        engine = self if self._for_one_run else self._copy_for(ctx.agent)
        if isinstance(ctx.model, Model):
            engine.register_model(ctx.model_id or "flyte:run", ctx.model)
        return engine

    def _copy_for(self, agent: AbstractAgent[Any, Any]) -> "FlyteDurability":
        fresh = FlyteDurability(
            durable=self._options.durable, name=self._given_name, event_stream_handler=self._handler
        )
        fresh._options = self._options
        engine = find(fresh._bind(agent), FlyteDurability)
        assert engine is not None
        return engine

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> None:
        """Do not wrap the toolset: `Recording` wraps the tools, and sends each call through `_dispatch`."""

    async def _resolve_model_for_request(self, model_id: str | None, run_context: RunContext[Any]) -> Model:
        model = await super()._resolve_model_for_request(model_id, run_context)
        if not _stream.is_read_live(steps_of(run_context)):
            return with_live_text(model, steps_of(run_context).run)
        source = _stream.SourceModel(model)
        self.register_model("flyte:source", source)  # The engine would close a model that is not registered.
        return source

    async def _build_durable_model(self, ctx: RunContext[Any], request_context: ModelRequestContext) -> Any:
        durable = await super()._build_durable_model(ctx, request_context)
        return _stream.LiveModel(durable, steps_of(ctx))

    async def _dispatch(self, ctx: RunContext[Any], call: ToolCall) -> object:
        if self._dispatch_target is None:
            durable = super().get_wrapper_toolset(self._dispatch_toolset)
            assert durable is not None
            (tool,) = (await self._dispatch_toolset.get_tools(ctx)).values()
            self._dispatch_target = durable, tool
        durable, tool = self._dispatch_target
        return await durable.call_tool(tool.tool_def.name, {"call": call}, ctx, tool)

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """This capability is the innermost, so a request gets here only if none of the user's hooks has skipped it."""
        if self._durable:
            await recording_of(ctx).decisions.reach_model()
            if not (steps := recording_of(ctx).steps).in_step:
                today, recorded = request_context.model_request_parameters, steps.run.branch().next_tools
                request_context.model_request_parameters = steps.tools.as_recorded(today, recorded)
        return await super().before_model_request(ctx, request_context)

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        """For the same reason, this sees a node's result before any of the user's hooks does."""
        if self._durable:
            recording_of(ctx).decisions.node_result = result
        return await super().after_node_run(ctx, node=node, result=result)

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return self._handler is not None

    def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        return super().wrap_run_event_stream(ctx, stream=stream) if self._handler else stream

    async def _on_events(self, ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
        if (run := steps_of(ctx).run).options.durable:
            events = emit_text_deltas(run, _stream.pass_to_reader(steps_of(ctx), events))
        if self._handler:
            await self._handler(ctx, events)
        async for _ in events:
            pass


def for_one_run() -> FlyteDurability:
    """Return a capability for a single run. It needs no per-run copy, which would cost milliseconds to bind."""
    made = FlyteDurability()
    made._for_one_run = True
    return made


class _AgentForEngine(WrapperAgent[Any, Any]):
    """An agent with a name, a model and toolsets with ids, all of which the SDK's engine requires."""

    def __init__(self, agent: AbstractAgent[Any, Any], toolset: AbstractToolset[Any]) -> None:
        super().__init__(agent)
        self._toolset = toolset

    @property  # type: ignore[misc]
    def name(self) -> str:
        return self.wrapped.name or "agent"

    @property
    def model(self) -> str:
        return "flyte:run"

    @property
    def toolsets(self) -> Sequence[AbstractToolset[Any]]:
        return [self._toolset]
