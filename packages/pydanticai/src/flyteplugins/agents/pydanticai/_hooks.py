"""Make what hooks and validators decide stand in a replay: to skip, to replace, to reject, to stop or to go on."""

from collections.abc import Awaitable, Callable
from typing import Any

import pydantic
from pydantic_ai import ModelResponse, ModelRetry, RunContext, SkipModelRequest, SkipToolExecution, ToolFailed
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls, Hooks, WrapModelRequestHandler
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.exceptions import ToolRetryError
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.result import FinalResult
from pydantic_graph import End

from flyteplugins.agents.core import DriftError
from flyteplugins.agents.core.adapter import Answer, Call, Decision, DecisionPoint

from . import _codec, _sdk, _signals
from ._signals import ending_of, give
from ._steps import Steps

_REJECTIONS = (ModelRetry, ToolRetryError, ToolFailed, pydantic.ValidationError)
_CALL_SIGNALS = (SkipToolExecution, ModelRetry, ToolFailed, pydantic.ValidationError)
_ASK_AGAIN = Decision("ask the model again")
_SKIP_CALL, _STOP, _STOP_BEFORE = "skip the call", "stop the run", "stop the run before a node"


class HookDecisions:
    """Wraps the whole chain of a run's hooks around each kind of step. The chain runs in every attempt."""

    def __init__(self, steps: Steps, root: AbstractCapability[Any] | None) -> None:
        self._steps = steps
        self._branch = steps.run.branch()
        self._capabilities = _users_capabilities(root)
        self._before_request: DecisionPoint | None = None
        # Where the hooks decide about the answer that the current request has got, if it has got one.
        self._after_request: DecisionPoint | None = None
        # By call id, for the calls in progress: what the tool returned, and the record of that from before any hook.
        self._returned: dict[str, tuple[object, Decision | None]] = {}
        self._validated: dict[str, Call] = {}
        self.node_result: object = None

    def has(self, *hooks: str) -> bool:
        """Whether the user has one of these hooks. Only then is it worth recording that they changed nothing."""
        return any(_sdk.has_hook(capability, hook) for capability in self._capabilities for hook in hooks)

    # Model requests

    async def model_request(self, request: ModelRequestContext, handler: WrapModelRequestHandler) -> ModelResponse:
        self._before_request = before = self._branch.decision("before_model_request", before_turn=True)
        self._after_request = None
        ending = await ending_of(handler(request), (SkipModelRequest, ModelRetry))
        result = ending.response if isinstance(ending, SkipModelRequest) else ending
        if isinstance(ending, ModelResponse) and self._is_cut_short(ending):
            self._steps.has_cancelled_stream = True
            return ending
        if self._after_request is None:
            now = _signals.of_response(result, "skip the request")
            if not (decision := await before.settle(now)).goes_on:
                return give(ending) if decision == now else _signals.to_response(decision)
            self._steps.tools.announce(request, self._branch.next_tools)
            ending = result = await self._replay_turn(request)
        while self._after_request and self._after_request.recorded == _ASK_AGAIN and self._branch.has_later_turn:
            ending = result = await self._replay_turn(request)
        assert self._after_request is not None
        if not (self._edits_responses or self._after_request.recorded):
            return give(ending)
        answer = self._answer()
        unchanged = isinstance(result, ModelResponse) and _codec.normalized(result) == _codec.normalized(answer)
        now = Decision() if unchanged else _signals.of_response(result, "replace the response")
        if (decision := await self._after_request.settle(now)) in (now, _ASK_AGAIN):
            return give(ending)
        return answer if decision.goes_on else _signals.to_response(decision)

    def _is_cut_short(self, response: ModelResponse) -> bool:
        """Whether a stream's reader has stopped before the end of the answer, which no hook has decided."""
        if response.state not in ("incomplete", "interrupted"):
            return False
        return self._after_request is None or _codec.normalized(response) != _codec.normalized(self._answer())

    async def reach_model(self) -> None:
        """Call this once the user's hooks have let a request through."""
        if self._before_request and not self._steps.in_step:
            hooked = self.has("before_model_request", "wrap_model_request")
            if not (decision := await self._before_request.settle(Decision(), record=hooked)).goes_on:
                raise SkipModelRequest(_signals.to_response(decision))

    async def turn(self, take: Callable[[], Awaitable[Answer]]) -> Answer:
        """Take a turn of the current request. It has more than one if a hook rejects an answer."""
        if self._steps.in_step:
            return await take()
        if self._after_request and self._edits_responses and await self._after_request.settle(_ASK_AGAIN) != _ASK_AGAIN:
            raise SkipModelRequest(self._answer())
        answer = await take()
        self._after_request = self._branch.decision("after_model_request")
        return answer

    async def _replay_turn(self, request: ModelRequestContext) -> ModelResponse:
        """Replay a turn that the hooks once let happen, and would now do without."""

        async def not_recorded() -> Answer:
            raise self._cannot_go_on("A hook now skips a model request")

        parameters = request.model_request_parameters
        prompt = _codec.to_prompt(request.model, request.messages, request.model_settings, parameters)
        await self.turn(lambda: self._steps.turn(prompt, not_recorded))
        return self._answer()

    @property
    def _edits_responses(self) -> bool:
        return self.has("after_model_request", "wrap_model_request")

    def _answer(self) -> ModelResponse:
        assert self._steps.latest is not None
        response: ModelResponse = JSON_CODEC.load(ModelResponse, _codec.from_answer(self._steps.latest, streamed=False))
        return response

    # Tool calls

    async def tool_validation(self, call: Call, validation: Awaitable[Any]) -> Any:
        """A rejection stands, and so does a call that has finished. Any other call is judged afresh."""
        ending, point = await ending_of(validation, _REJECTIONS), self._branch.before_call(call, "args_validator")
        if isinstance(ending, Exception):
            now = _signals.of_error(ending)
            if (decision := await point.settle(now)) == now:
                raise ending
            ending = call.args
        else:
            decision = point.recorded or Decision()
        if decision.action != _SKIP_CALL and self._steps.run.options.on_drift != "rerun":
            if not decision.goes_on:  # A hook may have made this error of the tool's exception.
                await self._branch.answered_by_hook(call)
            _signals.raise_if_error(decision)
        return ending

    async def tool_execution(
        self, call: Call, execution: Awaitable[Any], replay: Callable[[], Awaitable[object]]
    ) -> Any:
        """`execution` runs the hooks and the tool. `replay` does that without the hooks that come before the tool."""
        before = self._branch.before_call(call, "before_tool_execute")
        self._validated[call.id] = call
        try:
            ending = await ending_of(execution, _CALL_SIGNALS)
            result = ending.result if isinstance(ending, SkipToolExecution) else ending
            if call.id not in self._returned:  # A hook skipped the tool, or gave a result in place of its exception.
                await self._branch.answered_by_hook(call)
                now = _signals.of_result(result, _SKIP_CALL)
                if not (decision := await before.settle(now)).goes_on:
                    return give(ending if decision == now else SkipToolExecution(_signals.to_result(decision)))
                ending = await ending_of(replay(), _CALL_SIGNALS)
                result = ending.result if isinstance(ending, SkipToolExecution) else ending
            returned, original = self._returned[call.id]
        finally:
            self._returned.pop(call.id, None)
            self._validated.pop(call.id, None)
        now = _signals.of_result(result, "replace the result") if original else Decision()
        now = Decision() if now == original else now
        after = self._branch.after_call(call, "after_tool_execute")
        if (decision := await after.settle(now, record=original is not None)) == now:
            return give(ending)
        if decision.goes_on:
            unedited = original is None or _signals.of_result(returned, original.action) == original
            result = give(returned) if unedited or not original else _signals.to_result(original)
        else:
            result = _signals.to_result(decision)
        return give(SkipToolExecution(result) if isinstance(ending, SkipToolExecution) else result)

    async def reach_tool(self, call_id: str, run: Callable[[], Awaitable[object]]) -> object:
        """Run a tool that the user's hooks have let through, unless they answered this call in an earlier attempt."""
        if (call := self._validated.get(call_id)) is None:
            return await run()
        point = self._branch.before_call(call, "before_tool_execute")
        if not (decision := await point.settle(Decision(), record=False)).goes_on:
            await self._branch.skipping(call)
            raise SkipToolExecution(_signals.to_result(decision))
        result = await ending_of(run(), (ModelRetry, ToolFailed, pydantic.ValidationError))
        hooked = self.has("after_tool_execute", "wrap_tool_execute", "on_tool_execute_error")
        self._returned[call_id] = result, _signals.of_result(result, "replace the result") if hooked else None
        return give(result)

    # Output

    async def output_validation(self, ctx: RunContext[Any], validation: Awaitable[Any]) -> Any:
        point = self._branch.decision("output_validate", ctx.tool_call_id)
        ending = await ending_of(validation, _REJECTIONS)
        now = _signals.of_error(ending) if isinstance(ending, Exception) else Decision()
        if self.has(
            "before_output_validate", "after_output_validate", "wrap_output_validate", "on_output_validate_error"
        ):
            now = _signals.of_result(ending, "accept the output")
        elif not point.recorded:
            # Only the output's type was asked. Its rejection stands once the model has answered again, and until then a
            # retry should see a corrected type.
            point = self._branch.decision("the output's type", ctx.tool_call_id)
            if not (point.recorded or self._branch.has_later_turn):
                await point.settle(now, record=False)
            if not (point.recorded and self._branch.has_later_turn):
                return give(ending)
        decision = await point.settle(now)
        return give(ending) if decision == now else _signals.to_result(decision)

    async def output_processing(self, ctx: RunContext[Any], processing: Awaitable[Any]) -> Any:
        point = self._branch.decision("output_validator", ctx.tool_call_id)
        hooks = ("before_output_process", "after_output_process", "wrap_output_process", "on_output_process_error")
        if not (_sdk.has_output_validators(ctx.agent) or self.has(*hooks) or point.recorded):
            return await processing
        ending = await ending_of(processing, _REJECTIONS)
        now = _signals.of_result(ending, "accept the output")
        decision = await point.settle(now)
        return give(ending) if decision == now else _signals.to_result(decision)

    async def run_output(self, output: object) -> object:
        point = self._branch.decision("after_run")
        if not (self.has("after_run", "wrap_run") or point.recorded):
            return output
        now = Decision.giving("give the output", output)
        return output if (decision := await point.settle(now)) == now else decision.result()

    # Nodes

    async def node(self, run: Callable[[], Awaitable[Any]]) -> Any:
        """A hook stops a run by giving an `End` of its own. `node_result` is what the node itself gave."""
        point, self.node_result = self._branch.decision("after_node_run"), None
        if (
            (recorded := point.recorded)
            and recorded.action == _STOP_BEFORE
            and self._steps.run.options.on_drift != "rerun"
        ):
            return End(FinalResult(recorded.result()))
        result, now = await run(), Decision()
        if isinstance(result, End) and result is not self.node_result:
            now = Decision.giving(_STOP if self.node_result else _STOP_BEFORE, result.data.output)
        if (decision := await point.settle(now)) == now:
            return result
        if not decision.goes_on:
            return End(FinalResult(decision.result()))
        if self.node_result is None:
            raise self._cannot_go_on("`wrap_node_run` now skips a node")
        return self.node_result

    def _cannot_go_on(self, what: str) -> DriftError:
        return DriftError(
            f"{what} that it let through earlier in run {self._steps.run.id!r}. Make it decide as it did, or pass "
            'on_drift="rerun" to go on with its new decision.'
        )


def _users_capabilities(root: AbstractCapability[Any] | None) -> list[AbstractCapability[Any]]:
    found: list[Any] = []
    if root:
        root.apply(found.append)
    for capability in found:
        if isinstance(wrapped := getattr(capability, "wrapped", None), AbstractCapability):
            wrapped.apply(found.append)
    built_in = ("pydantic_ai.", "flyteplugins.agents.pydanticai.")
    carriers = Hooks | HandleDeferredToolCalls  # These are built in, but hold the user's functions.
    return [one for one in found if isinstance(one, carriers) or not type(one).__module__.startswith(built_in)]
