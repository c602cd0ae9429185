"""Record each execution of the model's code, by an agent's `code_executor`, as a step."""

import asyncio
import concurrent.futures
from concurrent.futures import Future
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.code_executors import BaseCodeExecutor
from google.adk.code_executors.code_execution_utils import CodeExecutionInput, CodeExecutionResult

from flyteplugins.agents.core import fingerprint
from flyteplugins.agents.core.adapter import Call, Outcome, in_thread

from . import _codec
from ._scope import AgentTurns


def recorded(executor: BaseCodeExecutor, agent_turns: AgentTurns) -> BaseCodeExecutor:
    """Copy an executor. ADK calls it on a thread, which runs the code while the event loop records it."""
    loop, scope = asyncio.get_running_loop(), agent_turns.scope

    async def step(code: str, may_start: Future[None], ended: Future[CodeExecutionResult]) -> CodeExecutionResult:
        async def execute() -> Outcome:
            may_start.set_result(None)
            with in_thread():
                return Outcome(value=_codec.tagged(await asyncio.wrap_future(ended), "the result of the model's code"))

        task = asyncio.current_task()
        assert task is not None
        scope.shared.background.add(task)
        task.add_done_callback(scope.shared.background.discard)
        branch = scope.run.branch(*agent_turns.new_branch_names(f"code.{fingerprint({'code': code})[:12]}"))
        branch.adopt([call := Call("code", "execute_code", {"code": code})])
        result: CodeExecutionResult = _codec.untagged((await branch.call(call, execute)).value)
        return result

    def execute_code(invocation: InvocationContext, code: CodeExecutionInput) -> CodeExecutionResult:
        may_start, ended = Future[None](), Future[CodeExecutionResult]()
        ended.set_running_or_notify_cancel()
        outcome = asyncio.run_coroutine_threadsafe(step(code.code, may_start, ended), loop)
        either: list[Future[Any]] = [may_start, outcome]
        concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)
        if may_start.done():
            try:
                ended.set_result(executor.execute_code(invocation, code))
            except Exception as error:  # noqa: BLE001 - the step raises it
                ended.set_exception(error)
        return outcome.result()

    copied = executor.model_copy()
    vars(copied)["execute_code"] = execute_code
    return copied
