"""Record a tool call as a step."""

import copy
import dataclasses
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import pydantic
import pydantic_ai
from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolFailed, ToolReturn
from pydantic_ai.toolsets import FunctionToolset

from flyteplugins.agents.core.adapter import (
    Call,
    Json,
    Outcome,
    pack,
    unpack,
)

from ._steps import Steps, snapshot
from ._tools import FILE_PARTS, for_model, has_parts

Body: TypeAlias = Callable[[RunContext[Any]], Awaitable[object]]
Dispatch: TypeAlias = Callable[[RunContext[Any], "ToolCall"], Awaitable[object]]

_RETURNED = "tool_return"


@dataclass
class ToolCall:
    """A call that passes through the SDK's engine, which encodes its signals, files, events and enqueued messages.

    Attributes:
        plain: The outcome for a result without content parts. That bypasses the engine, so that it is stored once.
        typed: For any other result, the outcome that holds the user's own objects in it. The engine keeps only JSON.
        returned: The `ToolReturn` that the tool gave, if it ran in this attempt.
        deferral: Likewise, the request to pause that it raised.
    """

    call: Call
    body: Body
    plain: Outcome | None = None
    typed: Outcome | None = None
    returned: ToolReturn | None = None
    deferral: ApprovalRequired | CallDeferred | None = None

    async def run(self, ctx: RunContext[Any]) -> object:
        """Run the tool, and return what the engine is to encode."""
        try:
            result = await self.body(ctx)
        except (ApprovalRequired, CallDeferred) as signal:
            self.deferral = signal
            packed = copy.copy(signal)
            with Outcome.reading(self.call.name, signal.metadata):
                packed.metadata = _packed_metadata(self.call.name, signal.metadata)
            raise packed from None
        with Outcome.reading(self.call.name, result):
            for_engine = has_parts(result)
            fields = _user_fields(result) if for_engine else {}
            typed = {name: value for name, value in fields.items() if not _is_json_and_parts(value)}
        if not for_engine:
            self.plain = Outcome.of_sdk_tool(self.call.name, result)
            _raise_if_failed(self.plain)
            return None
        if typed:
            self.typed = Outcome.of_sdk_tool(self.call.name, typed)
            _raise_if_failed(self.typed)
            read = cast("dict[str, object]", self.typed.for_sdk(lambda: typed))
            result = _with_fields(result, {k: v if has_parts(v) else self.typed.value[k] for k, v in read.items()})
        if isinstance(result, ToolReturn):
            if not _is_json_and_parts(result.content):
                Outcome.of(self.call.name, result.content)  # Names any content that cannot be stored.
            self.returned = result
            with Outcome.reading(self.call.name, result):
                return dataclasses.replace(result, metadata=_packed_metadata(self.call.name, result.metadata))
        return result

    async def record(self, steps: Steps, ctx: RunContext[Any], encoded: Callable[[], Awaitable[Json]]) -> Json:
        """Return the call's result in the SDK's JSON form: the recorded one, or else what `encoded` returns."""

        async def execute() -> Outcome:
            rest = {name: value for name, value in (await encoded()).items() if value is not None}
            failed = "result" not in rest and "message" in rest
            if self.plain and not failed:
                effects = rest.get("side_effects")
                return dataclasses.replace(self.plain, extra=effects and {"side_effects": effects})
            value = rest.pop("message" if failed else "result", self.deferral and type(self.deferral).__name__)
            outcome = self.typed or Outcome(value=None)
            outcome = dataclasses.replace(outcome, value=value, failed=failed or "errors" in rest, extra=rest)
            return dataclasses.replace(outcome, value=outcome.text) if failed else outcome

        outcome = await steps.call(self.call, execute, ctx.usage)
        if outcome.replayed:  # With on_replay="rerun" the tool has run, but its recorded result is the one that counts.
            self.returned = None
        rest = {name: value for name, value in (outcome.extra or {}).items() if name != "usage"}
        self.plain, self.typed = (None, outcome) if "kind" in rest else (outcome, None)
        if self.plain:
            return {"kind": _RETURNED, "result": None, **rest}
        return {"message" if outcome.failed else "result": outcome.value, **rest}

    def result(self, decoded: object) -> object:
        """Return what the tool returned, given what the engine made of the record."""
        if plain := self.plain:
            return plain.for_sdk(lambda: for_model(plain))
        if isinstance(decoded, ToolReturn):
            metadata = self.returned.metadata if self.returned else unpack(decoded.metadata)
            decoded = dataclasses.replace(decoded, metadata=metadata)
        typed = self.typed.for_sdk(dict) if self.typed else {}
        return _with_fields(decoded, cast("dict[str, object]", typed))


def _raise_if_failed(outcome: Outcome) -> None:
    if outcome.failed:
        raise ToolFailed(outcome.text)


def _packed_metadata(tool: str, metadata: object) -> Json:
    """No model reads metadata, so an iterator in it is left as it is."""
    return pack(metadata, f"the metadata of `{tool}`")


def _user_fields(result: object) -> dict[str, object]:
    """The part of a result that the model reads, and that may hold objects of the user's classes."""
    if isinstance(result, ToolReturn):
        return {"return_value": result.return_value}
    return {"result": result}


def _with_fields(result: object, fields: dict[str, Any]) -> object:
    if isinstance(result, ToolReturn):
        return dataclasses.replace(result, **fields)
    return fields.get("result", result)


def dispatch_toolset() -> FunctionToolset[Any]:
    """Return the only toolset that the SDK's engine sees. Its single tool dispatches a call to any other tool.

    Without it, the engine would wrap only the agent's own toolsets, of three kinds, and need an id on each.
    """
    return FunctionToolset[Any]([copy.copy(_dispatch_tool())], id="flyte")


@functools.cache
def _dispatch_tool() -> pydantic_ai.Tool[Any]:
    async def carry(ctx: RunContext[Any], call: Any) -> Any:
        return await call.run(ctx)

    return pydantic_ai.Tool(carry)


async def through_engine(dispatch: Dispatch, ctx: RunContext[Any], call: Call, body: Body) -> object:
    # Each call gets its own usage counter, so that concurrent calls are not charged for each other's tokens.
    pending = ToolCall(call, body)
    try:
        result = await dispatch(dataclasses.replace(ctx, usage=snapshot(ctx.usage)), pending)
    except (ApprovalRequired, CallDeferred) as signal:
        signal.metadata = pending.deferral.metadata if pending.deferral else unpack(signal.metadata)
        raise
    return pending.result(result)


async def run_unrecorded(
    steps: Steps, ctx: RunContext[Any], call: Call, work: Callable[[], Awaitable[object]]
) -> object:
    """Run a call for `durable=False`: emit its events, and return or raise exactly what the tool does."""
    results: list[object] = []
    errors: list[Exception] = []

    async def execute() -> Outcome:
        try:
            results.append(await work())
        except (ModelRetry, ToolFailed, ApprovalRequired, CallDeferred, pydantic.ValidationError) as error:
            errors.append(error)
            return Outcome(value=str(error) or type(error).__name__, failed=True)
        return Outcome.unrecorded(results[0])

    branch = steps.run.branch()
    await branch.step(call, execute) if ctx.tool_call_approved else await steps.call(call, execute, ctx.usage)
    if errors:
        raise errors[0]
    return results[0]


def _is_json_and_parts(value: Any) -> bool:
    """Whether the engine gives a value back as it was."""
    if type(value) is dict:
        return all(type(key) is str and _is_json_and_parts(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json_and_parts, value))
    if type(value) in (int, float):
        return bool(abs(value) < 2**63)
    return value is None or type(value) in (str, bool) or isinstance(value, FILE_PARTS)
