"""`STransform` and `step`: how users build and run a pipeline."""

from collections.abc import AsyncGenerator, Iterable
from typing import Any, Unpack

from .._agent.agent import Agent
from .._agent.agent import entrypoints as native_entrypoints
from .._entrypoints import find_entrypoints
from .._errors import ConfigError
from .._events import AgentEvent
from .._flyte.private import TaskTemplate
from .._flyte.sync import is_async
from .._keywords import RecordingKeywords
from .._tools.foreign import ForeignTask
from .._tools.tool import Tool
from . import runner
from .change import Change, State, StateDelta, StateReplacement, copied
from .nodes import Both, Chain, Keys, Leaf, Node
from .step import AgentStep, FunctionStep, Step


class PipelineKeywords(RecordingKeywords, total=False):
    """The keywords of a pipeline's `run` and `stream`.

    Attributes:
        state: The initial state.
        ui: An A2UI client's data model.
        name: The pipeline's name, under which `app:` keys are stored.
        memory_key: The key under which `user:` keys are stored.
    """

    state: State | None
    ui: object
    name: str | None
    memory_key: str | None


class STransform:
    """A reusable change to a state. The methods of `S`, and `step`, make them.

    `a >> b` runs one after the other. `a + b` runs both on the same state, and merges their changes.

    Attributes:
        reads: The keys that it reads, or `None` if they are unknown.
        writes: The keys that it writes, or `None` if they are unknown.
    """

    def __init__(self, name: str, reads: Iterable[str] | None, writes: Iterable[str] | None) -> None:
        self._node = Node(name, reads, writes)
        self.reads: Keys = self._node.reads
        self.writes: Keys = self._node.writes

    @staticmethod
    def _of(node: Node) -> "STransform":
        transform = STransform(node.__name__, node.reads, node.writes)
        transform._node = node
        return transform

    @property
    def __name__(self) -> str:
        return self._node.__name__

    @__name__.setter
    def __name__(self, name: str) -> None:
        self._node.__name__ = name

    def __repr__(self) -> str:
        return f"STransform({self.__name__})"

    def __call__(self, state: State) -> StateDelta | StateReplacement:
        """Return the change that this transform would make to `state`, without applying it.

        Raises:
            TypeError: The transform includes a `step`, which only `run` and `stream` can execute.
        """
        return self._node._change(state).to_public(state)

    def apply(self, state: State) -> dict[str, Any]:
        """Return the state that results from this transform. `state` itself is not modified.

        Raises:
            TypeError: The transform includes a `step`, which only `run` and `stream` can execute.
        """
        return self._node._change(state).apply(state)

    def __rshift__(self, other: Any) -> "STransform":
        return STransform._of(Chain(self._node, as_node(other)))

    __or__ = __rshift__

    def __add__(self, other: Any) -> "STransform":
        return STransform._of(Both(self._node, as_node(other)))

    async def run(self, message: str | State | None = None, **options: Unpack[PipelineKeywords]) -> dict[str, Any]:
        """Run this as a durable pipeline, and return the final state.

        Args:
            message: The user's message, which `S.capture` and agent steps without a prompt use. Or the initial state.
            **options: `state` is the initial state, `ui` an A2UI client's data model, and `name` the name under which
                `app:` keys are stored. The keywords of `run_agent` that do not build an agent work too, such as
                `run_id`, `on_drift` and `memory_key`.

        Raises:
            ConfigError: An argument is invalid, or the pipeline reads a key that nothing writes first.
            DriftError: A retry differs from the record in a way that `on_drift` does not allow.
        """
        state: dict[str, Any] = await runner.entrypoints.run_agent(message, agent=self._node, **options)
        return state

    def stream(
        self, message: str | State | None = None, **options: Unpack[PipelineKeywords]
    ) -> AsyncGenerator[AgentEvent, None]:
        """Run this as a durable pipeline, and yield its events and those of its agents.

        It takes the same arguments as `run`, and raises the same errors. The last event has the result in its `data`.
        """
        return runner.entrypoints.stream_agent(message, agent=self._node, **options)


async def apply_transform(transform: STransform, state: State, message: str | None) -> dict[str, Any]:
    """Apply a transform and return the new state, for an SDK that keeps the state itself.

    Inside a run, the results of the user's functions are recorded, so that a retry does not call them again.

    Args:
        transform: The transform to apply.
        state: The current state, which is not modified.
        message: The user's message, for `S.capture`.
    """
    return await runner.apply_node(transform._node, state, message)


def step(target: Any, prompt: str | None = None, /, *, writes: str | None = None, **keywords: Any) -> STransform:
    """Make a pipeline step, whose result is recorded so that a retry does not run it again.

    Args:
        target: An adapter's `run_agent`, a native `Agent`, a Flyte task, or a function. A task or a function gets the
            state keys that its parameters name. A parameter called `state` gets the whole state.
        prompt: A template for an agent's input, or for a function's first parameter. `{key}` is a state key's value,
            `{key?}` is empty if that key is absent, and `{{` is a brace. By default, an agent gets the user's message.
        writes: The state key for the result. By default, an agent's result goes to "output", and a function must
            return a dict of the keys to change.
        **keywords: Keywords for `run_agent`, or fixed arguments for the function.

    Raises:
        ConfigError: `prompt` or `writes` is not text, or `target` cannot be used as a step.
    """
    return STransform._of(make_step(target, prompt, writes, keywords))


def make_step(target: Any, prompt: str | None, writes: str | None, keywords: dict[str, Any]) -> Step:
    if not isinstance(prompt, str | None) or not isinstance(writes, str | None):
        raise ConfigError("A step's prompt must be text, and writes= must be the name of one state key.")
    if isinstance(target, Agent):
        return AgentStep(native_entrypoints.run_agent, prompt, writes or "output", {"agent": target, **keywords})
    if owner := find_entrypoints(target):
        return AgentStep(owner.run_agent, prompt, writes or "output", keywords)
    return FunctionStep(Tool(target), prompt, writes, keywords)


def _needs_a_step(given: Any) -> bool:
    """Return whether an operand of `>>` or `+` is an agent, a task or an async function, which must become a step."""
    return isinstance(given, Agent | TaskTemplate) or ForeignTask.is_one(given) or (callable(given) and is_async(given))


def as_node(given: Any) -> Node:
    """Convert an operand of `>>` or `+` into a node. Raises `TypeError` if it cannot be part of a pipeline."""
    if isinstance(given, STransform):
        return given._node
    if _needs_a_step(given):
        return make_step(given, None, None, {})
    if not callable(given):
        raise TypeError(f"A pipeline is made of transforms, steps and functions of the state, not {given!r}.")
    name = getattr(given, "__name__", type(given).__name__)
    return Leaf(
        [name],
        lambda state: Change.of(given(copied(dict(state))), state, name),
        reads=None,
        writes=None,
        calls_user=True,
    )
