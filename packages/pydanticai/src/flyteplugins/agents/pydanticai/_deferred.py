"""The SDK's own way to pause: a run ends with `DeferredToolRequests`, and another goes on from the results."""

import dataclasses
from typing import Any

from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    ToolCallPart,
    ToolFailed,
)

from flyteplugins.agents.core import DriftError, fingerprint, jsonable
from flyteplugins.agents.core.adapter import Call, Decision, Json, Outcome, Verdict, pack, unpack

from . import _approval, _codec, _refusals, _sdk
from ._identity import open_calls
from ._steps import Steps

_HOOK = "handle_deferred_tool_calls"
_PAUSE = Decision("leave approval to the SDK")
_SIGNALS: dict[str, type[ModelRetry | ToolFailed]] = {"retry": ModelRetry, "fail": ToolFailed}


class Deferrals:
    """Decides who answers a run's deferred calls, and records the answers.

    Attributes:
        pauses: The SDK defers a call that needs approval, as it does without us. Otherwise it waits at core's gate.
        caller_approves_our_tools: An approval from the SDK also counts for `tool(requires_approval=...)`.
        approved: The ids of the calls that the caller, or a handler in a run that pauses, has approved.
        paused: The ids of the calls whose outcome was a request to pause.
    """

    def __init__(self, steps: Steps, ctx: RunContext[Any], *, has_handler: bool) -> None:
        options = steps.run.options
        self._steps = steps
        self._branch = steps.run.branch()
        self._has_handler = has_handler
        self._handler: _approval.Handler = _sdk.wrap_deferred_handler(ctx, self._resolve)
        self._has_approver = options.approval_callback is not None or options._was_given("on_wait")
        self._may_end_run = _sdk.allows_deferred_output(ctx)
        self.pauses = False
        # A UI adapter allows that output as soon as the client offers a tool. That must not make it the approver.
        is_servers_choice = _sdk.declares_deferred_output(ctx.agent) or not _sdk.is_from_ui_adapter(ctx)
        self.caller_approves_our_tools = self._may_end_run and is_servers_choice and not self._has_approver
        self.approved: set[str] = set()
        self.paused: set[str] = set()

    async def choose_approver(self, *, is_sdks_entry: bool) -> None:
        """Call this before the first step. A run keeps the way that it began with, or its calls would not replay."""
        point = self._branch.decision("the approver")
        wanted = is_sdks_entry and (self._may_end_run or self._has_handler) and self._steps.run.leaves_pauses_to_sdk
        self.pauses = point.recorded is not None or (wanted and not self._branch.has_later_turn)
        if self.pauses:
            await point.settle(_PAUSE)

    async def decide(self, ctx: RunContext[Any], call: Call, metadata: Any) -> Verdict:
        return await _approval.decide(self._handler, ctx, call, metadata)

    async def accept(self, ctx: RunContext[Any], results: DeferredToolResults) -> DeferredToolResults:
        """Take the `deferred_tool_results=` of a run, and return those that the SDK is to act on."""
        run = self._steps.run
        if run.options.memory_key is not None:
            raise _refusals.pause_with_memory("deferred_tool_results=")
        calls = [_codec.to_call(part) for part in open_calls(ctx.messages)]
        given = Decision("go on from deferred_tool_results=", _digest(results))
        point = self._branch.decision("the caller")
        # The SDK refuses results that do not match the calls. They are not recorded, so the caller can correct them.
        fits = {call.id for call in calls} == {*results.approvals, *results.calls}
        if (fits or point.recorded) and await point.settle(given) != given:
            raise DriftError(
                f"Run {run.id!r} was recorded with other deferred_tool_results=, and may have acted on them. Pass the "
                'same results, use a new run_id=, or pass on_drift="rerun" to go on with the new ones.'
            )
        self._branch.adopt(calls)
        if not self._has_approver:
            self.approved.update(key for key, one in results.approvals.items() if _approval.is_approval(one))
            return results
        # Whoever supplies the results, such as a browser, must not bypass the run's approver.
        requests, decided = DeferredToolRequests(), DeferredToolResults()
        for call in calls:
            if _approval.is_approval(answer := results.approvals.get(call.id)):
                args = getattr(answer, "override_args", None)
                requests.approvals.append(ToolCallPart(call.name, call.args if args is None else args, call.id))
        await self._approve(ctx, requests, decided, None)
        denials = {key: one for key, one in decided.approvals.items() if not _approval.is_approval(one)}
        return dataclasses.replace(results, approvals=results.approvals | denials)

    async def _resolve(self, ctx: RunContext[Any], *, requests: DeferredToolRequests) -> DeferredToolResults | None:
        """Answer what can be answered within the run. The SDK ends the run with the rest."""
        results = DeferredToolResults()
        for part in requests.approvals:
            if part.tool_call_id in self.paused:
                self._branch.reopen(part.tool_call_id)
        if not self.pauses:
            await self._approve(ctx, requests, results, self._handler)
        if (rest := requests.remaining(results)) and (handled := await self._ask_handler(ctx, rest)):
            results.update(handled)
            self.approved.update(key for key, one in handled.approvals.items() if _approval.is_approval(one))
        if rest := requests.remaining(results):
            # If the run cannot end with them, the bare SDK would raise.
            await self._approve(ctx, rest, results, None, only_finished=self._may_end_run)
        return results if results.approvals or results.calls else None

    async def _approve(
        self,
        ctx: RunContext[Any],
        requests: DeferredToolRequests,
        results: DeferredToolResults,
        handler: _approval.Handler | None,
        *,
        only_finished: bool = False,
    ) -> None:
        """Add the gate's decisions to `results`. A call that has finished needs none, since it is only replayed."""
        finished = {call.id for call in self._branch.finished_calls()}
        for call in map(_codec.to_call, requests.approvals):
            if call.id in finished:
                results.approvals[call.id] = True
            elif not only_finished:
                metadata = requests.metadata.get(call.id)
                results.approvals[call.id] = await _approval.answer(handler, ctx, call, metadata, self._branch)

    async def _ask_handler(self, ctx: RunContext[Any], requests: DeferredToolRequests) -> DeferredToolResults | None:
        """The user's handler is a step, since it may ask a person or carry out an external call."""
        if self._steps.in_step or not self._steps.run.options.durable:
            return await self._handler(ctx, requests=requests)
        point = self._branch.decision(_HOOK)
        if not (self._has_handler or point.recorded):
            return await self._handler(ctx, requests=requests)
        await point.settle(Decision("handle the calls"))
        live: list[DeferredToolResults | None] = []

        async def execute() -> Outcome:
            live.append(results := await self._handler(ctx, requests=requests))
            with Outcome.reading(_HOOK, results):
                return Outcome(value=results and _dump(results))

        names = [part.tool_name for part in (*requests.approvals, *requests.calls)]
        outcome = await self._steps.call(Call("deferred", _HOOK, {"tools": names}), execute, ctx.usage)
        return live[0] if live else outcome.value and _load(outcome.value)


def _fields(results: DeferredToolResults) -> dict[str, Any]:
    """The results, with each exception among them as a text under the name of its kind."""
    signals = {
        name: {call_id: one.message for call_id, one in results.calls.items() if isinstance(one, kind)}
        for name, kind in _SIGNALS.items()
    }
    calls = {call_id: one for call_id, one in results.calls.items() if not isinstance(one, ModelRetry | ToolFailed)}
    return {**vars(results), "calls": calls, **signals}


def _dump(results: DeferredToolResults) -> Json:
    return {name: pack(part, f"the {name} of `{_HOOK}`") for name, part in _fields(results).items() if part}


def _load(stored: dict[str, Json]) -> DeferredToolResults:
    fields = {name: unpack(part) for name, part in stored.items()}
    signals = {key: kind(text) for name, kind in _SIGNALS.items() for key, text in fields.pop(name, {}).items()}
    return DeferredToolResults(**fields | {"calls": fields.get("calls", {}) | signals})


def _digest(results: DeferredToolResults) -> str:
    """Tell one set of results from another. `True` and `ToolApproved()` are the same answer, whoever gave it."""
    answers = {
        call_id: [type(one).__name__, one.message] if isinstance(one, ModelRetry | ToolFailed) else _untimed(one)
        for call_id, one in results.to_tool_call_results().items()
    }
    return fingerprint({"answers": answers, "metadata": jsonable(results.metadata)})


def _untimed(answer: object) -> Json:
    return {name: jsonable(part) for name, part in vars(answer).items() if name not in ("timestamp", "tool_call_id")}
