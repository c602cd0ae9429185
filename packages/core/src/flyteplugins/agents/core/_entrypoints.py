"""The four ways to run an agent, made from an adapter's one."""

import inspect
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, overload

from ._errors import ConfigError
from ._events import AgentEvent
from ._flyte.sync import run_coro_sync
from ._keywords import SHARED_KEYWORDS
from ._relay import Relay
from ._run.finishing import in_finish_order
from ._run.options import RunOptions, split_options
from ._run.scope import current_stream, holding
from ._usage import RunResult

T = TypeVar("T")
InputT = TypeVar("InputT")
AgentT = TypeVar("AgentT")

_registered = weakref.WeakKeyDictionary[Callable[..., Any], "Entrypoints[Any, Any]"]()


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
    """Makes the four ways to run an agent from one function that runs a `Request`.

    Each method takes `agent`, `model`, `instructions`, `output_type` and the `AgentKeywords`, and puts any other
    keyword in `Request.extra`. An adapter can export the methods as they are. To have its keywords type-checked, it
    exports typed functions that call them, and passes those to `register`.
    """

    def __init__(self, run: Callable[[Request[InputT, AgentT]], Awaitable[RunResult[Any]]]) -> None:
        self._run_request = run

    async def _run(self, request: Request[InputT, AgentT]) -> RunResult[Any]:
        async with in_finish_order(for_run=False):
            return await self._run_request(request)

    def register(self, *functions: Callable[..., Any]) -> None:
        """Declare that these functions only call this object's methods, so that `step` treats them as agents."""
        _registered.update(dict.fromkeys(functions, self))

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
        request = _request(input, **options)

        async def run(emit: Callable[[AgentEvent], None]) -> None:
            with holding(current_stream, emit):
                await self._run(request)

        async with Relay(run) as events:
            run_id = None
            async for event in events:
                run_id = run_id or event.run_id
                if event.type == "agent_end" and event.run_id == run_id:
                    await events.result()  # So that a consumer who stops at this event cancels nothing.
                yield event
            await events.result()


def find_entrypoints(function: object) -> Entrypoints[Any, Any] | None:
    """The `Entrypoints` that `function` is a method of, or was registered with."""
    if inspect.isfunction(function):
        return _registered.get(function)
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, Entrypoints) else None


def _request(input: InputT, /, **keywords: Any) -> Request[InputT, Any]:
    tools = keywords.pop("tools", None)
    if tools is not None and (isinstance(tools, str | Mapping) or not isinstance(tools, Iterable)):
        raise ConfigError(f"tools= takes a list of tools, not a {type(tools).__name__}. Write tools=[...].")
    options, extra = split_options(keywords)
    shared = {name: extra.pop(name) for name in SHARED_KEYWORDS if name in extra}
    return Request(input=input, tools=tuple(tools or ()), options=options, extra=extra, **shared)
