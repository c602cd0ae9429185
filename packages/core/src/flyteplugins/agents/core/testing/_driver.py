"""What the conformance suite needs to know about one SDK."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from ._mcp import McpServer
from ._provider import Call

if TYPE_CHECKING:
    from ._generated.agent import GeneratedAgent
    from ._generated.plan import Feature

Keywords: TypeAlias = dict[str, Any]


class Driver(ABC):
    """Builds things in one SDK's own way. Its methods run with the SDK's usual variables set to the scripted provider.

    A subclass takes no arguments and stands at the top level of its file, so that another process can load it.
    """

    adapter: ClassVar[ModuleType]
    instrumentation_name: ClassVar[str]
    model_names: ClassVar[tuple[str, str]]
    """Two models of the SDK's provider."""
    unsupported: ClassVar[Mapping[str, str]] = {}
    """Scenarios that this adapter fails, by test name, each with the reason. One that starts to pass is a failure."""

    approval_routes: ClassVar[Sequence[str]] = ()
    """The SDK's own ways to have a call approved. `flagged` builds each."""

    routes_with_an_approver: ClassVar[Collection[str]] = ()
    """Those of `approval_routes` on which the SDK always asks a function of the user's, so that no run waits."""

    def flagged(
        self, route: str, func: Callable[..., Any], server: McpServer, approver: Callable[..., bool] | None
    ) -> AbstractAsyncContextManager[Keywords]:
        """An agent whose tool `ship`, which is `func` or that of `server`, needs approval by one of the SDK's routes.

        Where the SDK has an approver of its own, that one asks `approver(tool, args)`. It is `None` only for a route
        that is not in `routes_with_an_approver`.
        """
        raise NotImplementedError

    def with_error_hooks(self, func: Callable[..., Any], on_error: Callable[[object], None]) -> Keywords:
        """An agent with `func` as a tool. Each of the SDK's hooks for errors passes what it is told to `on_error`."""
        return self.prebuilt(name="support", instructions="Help.", tools=[self.native_tool(func)])

    def plain_models(self, answer: str) -> Mapping[str, Any]:
        """Models of the user's own that cannot stream, by name. Each gives `answer` without asking the provider."""
        return {}

    def time_limit(self, seconds: float) -> tuple[Keywords, Keywords]:
        """The options of `tool`, and the keywords of a run, with which the SDK limits the time of a call."""
        return {}, {}

    def side_by_side(self) -> Keywords:
        """The options of `tool` that let calls in one turn overlap."""
        return {}

    def user_context(self) -> Keywords:
        """The keywords that give a run a live object of the user's."""
        return {}

    state_keyword: ClassVar[str | None] = None
    """The keyword, such as `deps`, for an object in which tools keep state. `None` if the SDK has none."""

    def with_state(self, func: Callable[[Any, str], Any]) -> Callable[..., Any]:
        """Turn `func(state, order)` into a function of the SDK's run context and `order`, as sync or async as it is."""
        raise NotImplementedError

    def built(self, model: str) -> Keywords:
        """The keywords that have the adapter build an agent on a model, with the SDK's own retries off."""
        return {"model": model}

    @abstractmethod
    def prebuilt(self, *, name: str, instructions: str, tools: Sequence[Any]) -> Keywords:
        """The keywords that run an agent built with the SDK, on a model object. `tools` are the SDK's own type."""

    @abstractmethod
    def native_tool(self, func: Callable[..., Any]) -> Any:
        """A tool made with the SDK alone."""

    @abstractmethod
    def model_error(self, text: str) -> Exception:
        """The exception with which a tool tells this SDK's model what went wrong."""

    @abstractmethod
    def routes(self, func: Callable[..., Any]) -> Mapping[str, Keywords]:
        """Agents that have `func` as a tool, by the name of each other way in which the SDK registers one."""

    @abstractmethod
    def with_sub_agent(self, *, tools: Sequence[Any], instructions: str, its_tools: Sequence[Any]) -> Keywords:
        """A prebuilt agent that can call a "specialist", which has these `instructions`. Tools are the SDK's type."""

    @abstractmethod
    def ask_specialist(self, request: str) -> Call:
        """The call with which a model has the specialist of `with_sub_agent` answer a request."""

    def with_handoff(self, *, tools: Sequence[Any], instructions: str, its_tools: Sequence[Any]) -> Keywords:
        """As `with_sub_agent`, but the specialist takes over, and its answer is the run's."""
        raise NotImplementedError

    def hand_off(self) -> Call:
        """The call with which a model hands over to the specialist of `with_handoff`."""
        raise NotImplementedError

    @abstractmethod
    def with_mcp(self, server: McpServer) -> AbstractAsyncContextManager[Keywords]:
        """A prebuilt agent with the tools of an MCP server, for one attempt."""

    @abstractmethod
    def media_input(self, text: str, *, png: bytes, pdf: bytes) -> Any:
        """An input with an image and a file."""

    def comparable(self, body: dict[str, Any]) -> object:
        """A request's body, less whatever differs between two equal uncrashed runs."""
        return body

    # The SDK's own entry points

    entries: ClassVar[Sequence[str]] = ()
    """The SDK's own entry points that the adapter makes durable, as a user would name them."""

    async def run_through(self, entry: str, prompt: str, keywords: Keywords) -> tuple[object, Any]:
        """As `run_bare`, through one of the `entries`.

        `keywords` holds what `generated` or `prebuilt` gave, and any of the `RecordingKeywords`.
        """
        raise NotImplementedError

    async def run_bare_through(self, entry: str, prompt: str, keywords: Keywords) -> tuple[object, Any]:
        """What `run_through` is compared with. Override it if the bare SDK's entries differ, as by streaming."""
        return await self.run_bare(prompt, keywords)

    # Generated agents

    features: ClassVar[Collection["Feature"]] = ()
    """What `generated` can build. With none, the generated scenarios are skipped."""

    def generated(self, agent: "GeneratedAgent") -> Keywords:
        """The keywords that run a generated agent. Build it with the SDK alone, because `run_bare` gets them too."""
        raise NotImplementedError

    async def run_bare(self, prompt: str, keywords: Keywords) -> tuple[object, Any]:
        """Run an agent without the adapter. Returns what the adapter gives as a result's `output` and `native`."""
        raise NotImplementedError

    def final_state(self, native: Any) -> object:
        """The history, session or other state in the SDK's own result, without ids and times."""
        return None

    def comparable_to_bare(self, body: dict[str, Any]) -> object:
        """As `comparable`, and also without what the adapter's manual says that it changes."""
        return self.comparable(body)

    def run_command(self, command: str) -> Call:
        """The call with which a model runs a command in the SDK's own shell. Only the feature "shell" needs it."""
        raise NotImplementedError
