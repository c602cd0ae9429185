"""Record model calls as steps. The SDK's engine hands each durable operation to this backend."""

import dataclasses
import functools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from pydantic_ai import ModelResponse, RunContext
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BoundDurableOperation,
    CapabilityOperationId,
    CapabilityOperationParams,
    DurableOperation,
    DurableOperationId,
    JournalCallableOperationBackend,
    ModelCompactMessagesId,
    ModelRequestContextProjection,
    ModelRequestId,
    ModelRequestParams,
    RoleBasedOperationConfig,
    ToolsetCallToolId,
)

from flyteplugins.agents.core import fingerprint
from flyteplugins.agents.core.adapter import Answer, Call, Json, Outcome, Prompt

from . import _codec, _refusals
from ._recording import recording_of, steps_of
from ._stale import StaleMessages
from ._steps import Steps

Encoded = Callable[[], Awaitable[Json]]

# The `provider_details` of the response that the current task got last, as they were before the SDK encoded them.
_details: ContextVar[dict[str, Any]] = ContextVar("flyteplugins.agents.pydanticai.details")


class _Parameters:
    """Makes `execute` receive an operation's typed parameters as its `cache_key`."""

    def project(self, params: object) -> tuple[object, ...]:
        return (params,)


class Backend(JournalCallableOperationBackend[dict[str, object]]):
    def __init__(self, agent_name: str) -> None:
        config = RoleBasedOperationConfig[dict[str, object]](model={}, event={}, capability={}, tool={})
        super().__init__(agent_name=agent_name, config=config)
        self._pending_prompt: Prompt | None = None
        self._stale = StaleMessages()

    def bind(self, operation: DurableOperation[Any, Any, Any]) -> BoundDurableOperation[Any, Any, Any]:
        if isinstance(operation.operation_id, ModelRequestId):
            operation = dataclasses.replace(operation, handler=functools.partial(self._send, operation.handler))
        return super().bind(dataclasses.replace(operation, cache_identity=_Parameters()))

    async def _send(self, handler: Any, params: ModelRequestParams) -> object:
        result = await self._stale.send(handler, _with_todays_tools(params))
        _details.set(getattr(result, "response", result).provider_details or {})
        return result

    async def execute(
        self, *, operation_id: DurableOperationId, name: str, body: Encoded, cache_key: tuple[Any, ...], config: object
    ) -> object:
        (params,) = cache_key
        match operation_id:
            case ModelRequestId():
                return await self._turn(_with_todays_tools(params), body, streamed=operation_id.streaming)
            case ToolsetCallToolId():
                return await params.tool_args["call"].record(steps_of(params.ctx), params.ctx, body)
            case ModelCompactMessagesId():
                return await _compact(steps_of(params.run_context), body)
            case CapabilityOperationId():
                call = Call(_key(params), f"{operation_id.capability_id}.{operation_id.operation}", {})
                return await _record_operation(steps_of(params.run_context), call, body)
            case _:  # Counting tokens, cancelling a job and handling an event cost nothing, and are safe to repeat.
                return await body()

    async def _turn(self, params: ModelRequestParams, body: Encoded, *, streamed: bool) -> Json:
        async def ask() -> Answer:
            return _codec.to_answer(await body(), _details.get())

        # Drift is checked against a turn's first request. A replay makes only that one, whichever model answered.
        if self._pending_prompt is None or params.attempt == 1:
            model: Any = params.run_context.model
            _refusals.check_settings(model, params.model_settings)
            self._pending_prompt = _codec.to_prompt(
                model, params.messages, params.model_settings, params.model_request_parameters
            )
        recording, prompt = recording_of(params.run_context), self._pending_prompt
        answer = await recording.decisions.turn(lambda: recording.steps.turn(prompt, ask))
        self._pending_prompt = None
        return _codec.from_answer(answer, streamed=streamed)


def _with_todays_tools(params: ModelRequestParams) -> ModelRequestParams:
    parameters = steps_of(params.run_context).tools.as_today(params.model_request_parameters)
    is_same = parameters is params.model_request_parameters
    return params if is_same else dataclasses.replace(params, model_request_parameters=parameters)


async def _compact(steps: Steps, body: Encoded) -> Json:
    async def execute() -> Outcome:
        encoded = await body()
        return Outcome(value=encoded, tokens=_codec.summarise(JSON_CODEC.load(ModelResponse, encoded)).tokens)

    return (await steps.run.branch().step(Call("", "compact_messages", {}), execute)).value


async def _record_operation(steps: Steps, call: Call, body: Encoded) -> Json:
    """Record a capability's `@durable_operation`. The SDK's own record of it restores its usage and its events."""

    async def execute() -> Outcome:
        return Outcome(value=await body())

    return (await steps.run.branch().step(call, execute)).value


def _key(params: Any) -> str:
    """Return a key that distinguishes a turn's operations of the same name, in whatever order they start."""
    ctx: RunContext[Any] = params.run_context
    arguments = params.arguments if isinstance(params, CapabilityOperationParams) else {"workspace": params.call}
    normalized = {
        name: _codec.normalized(value)
        for name, value in arguments.items()
        if not isinstance(value, ModelRequestContextProjection)
    }
    return fingerprint({"call": ctx.tool_call_id, "arguments": normalized})
