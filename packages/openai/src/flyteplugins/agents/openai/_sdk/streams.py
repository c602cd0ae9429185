"""Feed a `RunResultStreaming` of our own from one of the SDK's."""

from typing import Any

from flyteplugins.agents.core.adapter import private_names

with private_names("openai-agents", adapter="openai") as require:
    from agents import Agent, RunContextWrapper, RunResultStreaming, StreamEvent
    from agents.run_internal.run_steps import QueueCompleteSentinel

    # What a stream needs to deliver its events and to end. All its other attributes describe the run.
    _PLUMBING = (
        *("is_complete", "run_loop_task", "_cancel_mode", "_stored_exception"),
        *("_event_queue", "_waiting_on_event_queue", "_active_stream_consumers", "_stream_consumers_stopped"),
        *("_input_guardrail_queue", "_input_guardrails_task", "_output_guardrails_task"),
        *("_sandbox_cleanup", "_sandbox_wrapped_run_loop_task"),
        *("_model_provider_cleanup", "_model_provider_cleanup_task"),
    )
    require(RunResultStreaming, *_PLUMBING, "_current_agent_output_schema", "_wait_for_turn_event_consumption")
    require(RunResultStreaming, "_max_turns_handled", "_run_loop_failure_stage")


def new_stream(
    agent: Agent[Any], input: Any, context: RunContextWrapper[Any], max_turns: int | None
) -> RunResultStreaming:
    """Return the result of a run that has yet to start."""
    return RunResultStreaming(
        input=input,
        new_items=[],
        raw_responses=[],
        final_output=None,
        input_guardrail_results=[],
        output_guardrail_results=[],
        tool_input_guardrail_results=[],
        tool_output_guardrail_results=[],
        context_wrapper=context,
        current_agent=agent,
        current_turn=0,
        max_turns=max_turns,
        _current_agent_output_schema=None,
        trace=None,
    )


def mirror(stream: RunResultStreaming, source: RunResultStreaming) -> None:
    """Make `stream` describe the run as `source` does."""
    vars(stream).update({name: value for name, value in vars(source).items() if name not in _PLUMBING})
    stream._max_turns_handled = True  # `source` raises that error.
    stream._run_loop_failure_stage = source.failure_stage


def put_event(stream: RunResultStreaming, event: StreamEvent) -> None:
    stream._event_queue.put_nowait(event)


async def wait_for_consumer(stream: RunResultStreaming) -> None:
    """Wait until whoever is iterating over the stream, if anybody, has handled all its events."""
    await stream._wait_for_turn_event_consumption()


def stops_after_turn(stream: RunResultStreaming) -> bool:
    return stream._cancel_mode == "after_turn"


def end_stream(stream: RunResultStreaming) -> None:
    stream.is_complete = True
    stream._event_queue.put_nowait(QueueCompleteSentinel())
