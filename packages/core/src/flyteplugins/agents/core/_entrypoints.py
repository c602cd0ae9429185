"""The four ways to run an agent, made from an adapter's one."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Generic, TypeVar, overload

from ._errors import ConfigError
from ._events import AgentEvent
from ._flyte.sync import run_coro_sync
from ._run.limits import CodeLimits
from ._run.options import ApprovalCallback, OnDrift, RunOptions
from ._run.scope import current_stream, holding
from ._usage import RunResult

T = TypeVar("T")
InputT = TypeVar("InputT")
AgentT = TypeVar("AgentT")


@dataclass(frozen=True, kw_only=True)
class Request(Generic[InputT, AgentT]):
    """A call of `run_agent`. `extra` holds the keywords that are the SDK's: the adapter refuses unknown ones."""

    input: InputT
    agent: AgentT | None = None
    tools: tuple[Any, ...] = ()
    model: Any = None
    instructions: Any = None
    name: str | None = None
    output_type: Any = None
    max_turns: int | None = None
    options: RunOptions = field(default_factory=RunOptions)
    extra: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.max_turns is not None and (type(self.max_turns) is not int or self.max_turns < 1):
            raise ConfigError(f"max_turns= takes a whole number from 1, not {self.max_turns!r}.")
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise ConfigError(f"name= takes text, not {self.name!r}.")
        building = [key for key in ("model", "instructions", "output_type") if getattr(self, key) is not None]
        if self.agent is not None and building:
            raise ConfigError(f"{building[0]}= builds an agent, and agent= is one already. Set it on your agent.")

    @property
    def arguments(self) -> dict[str, object]:
        """What `open_run` takes as `arguments`."""
        own = ("agent", "tools", "model", "instructions", "output_type", "max_turns")
        return {key: getattr(self, key) for key in own} | dict(self.extra)

    def check_one_history(self, *keywords: str) -> None:
        """Refuse a memory beside any of the SDK's own ways to give a history."""
        given = [key for key in keywords if self.extra.get(key) is not None]
        if given and self.options.memory_key is not None:
            raise ConfigError(f"memory_key= and {given[0]}= each give the conversation so far. Pass one of them.")

    def check_extra(self, known: Iterable[str]) -> None:
        """Refuse a keyword that neither we nor the SDK know."""
        if unknown := sorted(self.extra.keys() - set(known)):
            raise TypeError(
                f"run_agent() got an unexpected keyword argument {unknown[0]!r}. "
                f"Besides its own, it takes the SDK's: {', '.join(sorted(known))}."
            )


class Entrypoints(Generic[InputT, AgentT]):
    """An adapter exports this object's four methods as its functions."""

    def __init__(self, run: Callable[[Request[InputT, AgentT]], Awaitable[RunResult[Any]]]) -> None:
        self._run = run

    @overload
    async def run_agent(self, input: InputT, *, output_type: type[T], **options: Any) -> T: ...
    @overload
    async def run_agent(self, input: InputT, *, agent: AgentT, **options: Any) -> Any: ...
    @overload
    async def run_agent(self, input: InputT, *, output_type: None = None, **options: Any) -> str: ...
    @overload
    async def run_agent(self, input: InputT, **options: Any) -> Any: ...
    async def run_agent(self, input: InputT, **options: Any) -> Any:
        """Run an agent durably, and return its final output."""
        return (await self._run(_request(input, **options))).output

    @overload
    def run_agent_sync(self, input: InputT, *, output_type: type[T], **options: Any) -> T: ...
    @overload
    def run_agent_sync(self, input: InputT, *, agent: AgentT, **options: Any) -> Any: ...
    @overload
    def run_agent_sync(self, input: InputT, *, output_type: None = None, **options: Any) -> str: ...
    @overload
    def run_agent_sync(self, input: InputT, **options: Any) -> Any: ...
    def run_agent_sync(self, input: InputT, **options: Any) -> Any:
        """Run an agent durably from sync code, and return its final output."""
        return run_coro_sync(self.run_agent(input, **options))

    @overload
    async def run_agent_result(self, input: InputT, *, output_type: type[T], **options: Any) -> RunResult[T]: ...
    @overload
    async def run_agent_result(self, input: InputT, *, agent: AgentT, **options: Any) -> RunResult[Any]: ...
    @overload
    async def run_agent_result(self, input: InputT, *, output_type: None = None, **options: Any) -> RunResult[str]: ...
    @overload
    async def run_agent_result(self, input: InputT, **options: Any) -> RunResult[Any]: ...
    async def run_agent_result(self, input: InputT, **options: Any) -> RunResult[Any]:
        """Run an agent durably, and return its output with its usage, its run id and the SDK's own result."""
        return await self._run(_request(input, **options))

    async def stream_agent(self, input: InputT, **options: Any) -> AsyncGenerator[AgentEvent, None]:
        """Run an agent durably, and yield its events. The last is `agent_end`, with the result in `data["result"]`.

        Closing the iterator cancels the run. If the run fails, the iterator raises its error.
        """
        request, loop = _request(input, **options), asyncio.get_running_loop()
        queue: asyncio.Queue[AgentEvent | None] = asyncio.Queue()

        def deliver(event: AgentEvent | None) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, event)

        with holding(current_stream, deliver):
            task = asyncio.ensure_future(self._run(request))
        task.add_done_callback(lambda _: deliver(None))
        try:
            run_id = None
            while event := await queue.get():
                run_id = run_id or event.run_id
                if event.type == "agent_end" and event.run_id == run_id:
                    await task  # So that a consumer who stops at this event cancels nothing.
                yield event
            await task
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)


def _request(
    input: InputT,
    *,
    agent: Any = None,
    tools: Iterable[Any] | None = None,
    model: Any = None,
    instructions: Any = None,
    name: str | None = None,
    output_type: Any = None,
    max_turns: int | None = None,
    durable: bool = True,
    observability: bool = True,
    run_id: str | None = None,
    on_drift: OnDrift = "continue",
    memory_key: str | None = None,
    memory_window: int | None = None,
    approval_callback: ApprovalCallback | None = None,
    approval_timeout: float | timedelta | None = None,
    tool_context: Mapping[str, Any] | None = None,
    code_mode: bool | CodeLimits = False,
    **extra: Any,
) -> Request[InputT, Any]:
    """
    Args:
        input: The user's message, or whatever else the SDK takes as input.
        agent: An agent that you built with the SDK. It is never changed.
        tools: Functions, Flyte tasks or the SDK's own tools. With `agent`, they are added to its own.
        model: Whatever the SDK takes as a model.
        instructions: The system prompt.
        name: The agent's name, which is part of the run's identity.
        output_type: The type of a structured output.
        max_turns: By default, the SDK's own limit.
        durable: Record each step, and replay recorded ones.
        observability: Write the "Agent" tab of the task's report.
        run_id: The run's identity, in place of the one that a Flyte task gives it.
        on_drift: What to do when a retry differs from the record: "continue", "raise" or "rerun".
        memory_key: The conversation to continue.
        memory_window: How many of its latest exchanges the model sees. By default, all.
        approval_callback: Decides on calls that need approval, in place of a person: `(tool, args) -> bool | Decision`.
        approval_timeout: Seconds after which a call that nobody has approved is denied. By default, wait.
        tool_context: Values for the tools' `Context[T]` parameters.
        code_mode: Offer the tools through one sandboxed `run_code` tool.
        extra: Passed on to the SDK.
    """
    if tools is not None and (isinstance(tools, str | Mapping) or not isinstance(tools, Iterable)):
        raise ConfigError(f"tools= takes a list of tools, not a {type(tools).__name__}. Write tools=[...].")
    return Request(
        input=input,
        agent=agent,
        tools=tuple(tools or ()),
        model=model,
        instructions=instructions,
        name=name,
        output_type=output_type,
        max_turns=max_turns,
        options=RunOptions(
            durable=durable,
            observability=observability,
            run_id=run_id,
            on_drift=on_drift,
            memory_key=memory_key,
            memory_window=memory_window,
            approval_callback=approval_callback,
            approval_timeout=approval_timeout,
            tool_context=tool_context,
            code_mode=code_mode,
        ),
        extra=extra,
    )


def keywords() -> list[inspect.Parameter]:
    return list(inspect.signature(_request).parameters.values())


def _document_keywords() -> None:
    """Show the shared keywords in each entry point's `help()` and `inspect.signature`."""
    for name in ("run_agent", "run_agent_sync", "run_agent_result", "stream_agent"):
        method = getattr(Entrypoints, name)
        own = inspect.signature(method)
        method.__signature__ = own.replace(parameters=[own.parameters["self"], *keywords()])
        method.__doc__ = f"{inspect.getdoc(method)}\n\n{inspect.getdoc(_request)}"


_document_keywords()
