"""The SDK's `Runner`, made durable."""

import asyncio
import contextlib
import functools
from typing import Any, TypeVar, Unpack

import agents
from agents import (
    Agent,
    RunConfig,
    RunContextWrapper,
    RunErrorHandlers,
    RunHooks,
    RunResult,
    RunResultStreaming,
    RunState,
    Session,
    TResponseInputItem,
)
from agents.run import DEFAULT_MAX_TURNS

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import Entrypoints

from . import _sdk
from ._keywords import DurableKeywords, RunnerKeywords
from ._run import Start, run_request, run_whole
from ._stream import StoppedAfterTurn, StreamRelay
from ._sync import run_on_this_thread

TContext = TypeVar("TContext")


class Runner(agents.Runner):
    """Use it in place of `agents.Runner`, and a run that is killed goes on where it stopped.

    Each method takes the SDK's arguments and returns the SDK's result. Each also takes `run_id`, `on_drift`, `labels`,
    `budget`, `folder`, `approval_callback`, `on_wait` and the other keywords that control a run of `run_agent`.

    A call that needs approval gives `result.interruptions`, as in the SDK. With `approval_callback` or `on_wait`, or
    in a job, the run waits for the decision instead.

    Example:
        ```python
        result = await Runner.run(agent, "Refund order 42.", run_id="order-42")
        ```
    """

    @classmethod
    async def run(
        cls,
        starting_agent: Agent[TContext],
        input: str | list[TResponseInputItem] | RunState[TContext],
        *,
        context: TContext | None = None,
        **keywords: Unpack[RunnerKeywords],
    ) -> RunResult:
        """Run an agent durably, and return the SDK's `RunResult`.

        It raises the SDK's errors, and those of `run_agent`.
        """
        result: RunResult = await _run(run_whole, starting_agent, input, context=context, **keywords)
        return result

    @classmethod
    def run_sync(
        cls,
        starting_agent: Agent[TContext],
        input: str | list[TResponseInputItem] | RunState[TContext],
        *,
        context: TContext | None = None,
        **keywords: Unpack[RunnerKeywords],
    ) -> RunResult:
        """Run an agent durably from sync code. It takes the same arguments as `run`."""
        return run_on_this_thread(cls.run(starting_agent, input, context=context, **keywords))

    @classmethod
    def run_streamed(
        cls,
        starting_agent: Agent[TContext],
        input: str | list[TResponseInputItem] | RunState[TContext],
        context: TContext | None = None,
        max_turns: int | None = DEFAULT_MAX_TURNS,
        hooks: RunHooks[TContext] | None = None,
        run_config: RunConfig | dict[str, Any] | None = None,
        previous_response_id: str | None = None,
        auto_previous_response_id: bool = False,
        conversation_id: str | None = None,
        session: Session | None = None,
        *,
        error_handlers: RunErrorHandlers[TContext] | None = None,
        **keywords: Unpack[DurableKeywords],
    ) -> RunResultStreaming:
        """Start a durable run, and return the SDK's `RunResultStreaming`. Its `stream_events` raises any error.

        A replayed turn is streamed too, with each text as one delta. After `cancel`, the run can be resumed.
        """
        wrapper = context if isinstance(context, RunContextWrapper) else RunContextWrapper(context)
        front = _sdk.new_stream(starting_agent, "" if isinstance(input, RunState) else input, wrapper, max_turns)
        start = functools.partial(
            _run,
            StreamRelay(front).run,
            starting_agent,
            list(input) if isinstance(input, list) else input,  # The caller may change it before the task starts.
            context=context,
            max_turns=max_turns,
            hooks=hooks,
            run_config=run_config,
            previous_response_id=previous_response_id,
            auto_previous_response_id=auto_previous_response_id,
            conversation_id=conversation_id,
            session=session,
            error_handlers=error_handlers,
            **keywords,
        )

        async def run() -> None:
            with contextlib.suppress(StoppedAfterTurn):
                await start()

        front.run_loop_task = asyncio.get_running_loop().create_task(run())
        front.run_loop_task.add_done_callback(lambda _: _sdk.end_stream(front))
        return front


async def _run(start: Start, agent: Agent[Any], input: object, **keywords: Any) -> Any:
    if agent is None:
        raise ConfigError("Runner takes an `agents.Agent` as its first argument, not None.")
    # To the SDK, `max_turns=None` means that there is no limit.
    limit = {"max_turns": keywords.pop("max_turns")} if "max_turns" in keywords else {}
    entrypoints = Entrypoints[Any, Any](functools.partial(run_request, start=start, runner_keywords=limit))
    return (await entrypoints.run_agent_result(input, agent=agent, **keywords)).native
