"""Everything private to ADK that this adapter relies on. Check these first when ADK is upgraded."""

import asyncio
import contextlib
import copy
import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from flyteplugins.agents.core.adapter import Json, private_names

with private_names("google-adk", adapter="adk") as require:
    from google.adk.agents import BaseAgent, Context, InvocationContext
    from google.adk.agents._callback_metadata import CallbackType
    from google.adk.agents.invocation_context import _AbortState
    from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
    from google.adk.auth import AuthConfig
    from google.adk.auth.credential_manager import CredentialManager
    from google.adk.errors._stale_session_error import StaleSessionError
    from google.adk.events import Event
    from google.adk.events._abort_events import is_abort_event
    from google.adk.events._interrupts import index_open_interrupts as open_interrupts
    from google.adk.events._rewind_events import get_active_events as without_rewound
    from google.adk.flows.llm_flows.functions import generate_client_function_call_id as new_call_id
    from google.adk.flows.llm_flows.functions import handle_function_call_list_async as dispatch
    from google.adk.labs.classifiers import ClassifierNode, GeminiDecisionsClassifier, LlmClassifier
    from google.adk.models import BaseLlm
    from google.adk.plugins import BasePlugin, PluginManager
    from google.adk.plugins._reflect_retry_utils import REFLECT_AND_RETRY_RESPONSE_TYPE
    from google.adk.plugins.reflect_retry_tool_plugin import ReflectAndRetryToolPlugin
    from google.adk.runners import Runner
    from google.adk.sessions import Session, State
    from google.adk.tools._forwarding_artifact_service import ForwardingArtifactService
    from google.adk.tools._node_tool import NodeTool
    from google.adk.tools.base_tool import BaseTool
    from google.adk.tools.function_tool import FunctionTool
    from google.adk.utils._callback_pipeline import _run_callbacks, _stop_on_non_none, _stop_on_truthy
    from google.adk.utils._runner_utils import _CALLER_CLOSED_EARLY_MSG
    from google.adk.utils._schema_utils import _strip_json_code_fence as without_code_fence
    from google.adk.workflow import BaseNode, FunctionNode, JoinNode, _node_runner
    from google.adk.workflow._errors import NodeInterruptedError
    from google.adk.workflow._parallel_worker import _ParallelWorker as ParallelWorker
    from google.adk.workflow._tool_node import _get_tool_auth_config as auth_config_of
    from google.adk.workflow._tool_node import _ToolNode as ToolNode
    from google.genai import types
    from google.genai._common import encode_unserializable_types

    require(Runner, "_new_invocation_context", "_get_or_create_session", "_consume_event_queue")
    require(BaseAgent, "_run_async_impl")
    require(BaseNode, "_run_impl", "_iter_static_children")
    require(FunctionNode, "_unwrapped_func")
    require(FunctionTool, "_get_declaration")
    require(Context, "_invocation_context", "_run_node_standalone", "_interrupt_ids", "_event_actions")
    require(InvocationContext, "_event_queue", "_enqueue_event", "_abort_state")
    require(_AbortState, "aborted")
    require(_node_runner.NodeRunner, "_create_child_context")
    require(LlmEventSummarizer, "_llm")
    require(LlmClassifier, "_get_llm")
    require(CredentialManager, "_is_client_credentials_flow")

__all__ = [
    "ClassifierNode",
    "GeminiDecisionsClassifier",
    "LlmClassifier",
    "NodeInterruptedError",
    "NodeTool",
    "ParallelWorker",
    "StaleSessionError",
    "ToolNode",
    "auth_config_of",
    "dispatch",
    "is_abort_event",
    "new_call_id",
    "open_interrupts",
    "without_code_fence",
    "without_rewound",
]

# `Runner.__init__` reaches a plug-in's name through `PluginManager.__init__` and `register_plugin`.
_FRAMES_TO_RUNNER = 8


@dataclass(frozen=True)
class Command:
    """Which of ADK's own commands has built a runner, if any has.

    Attributes:
        is_server: It is `adk web` or `adk api_server`.
        makes_session: It is `adk run`, and makes a session with a random id.
        session: The session object of an interactive `adk run`.
    """

    is_server: bool = False
    makes_session: bool = False
    session: Session | None = None


def _command(caller: FrameType | None) -> Command:
    module = caller and caller.f_globals.get("__name__")
    if caller is None or module != "google.adk.cli.cli":
        return Command(is_server=module == "google.adk.cli.api_server")
    if caller.f_code.co_name == "run_interactively":
        return Command(makes_session=True, session=caller.f_locals.get("session"))
    return Command(makes_session=not caller.f_locals.get("session_id"))


def runner_being_built() -> tuple[Runner, Command] | None:
    """Return the runner whose constructor is registering a plug-in, if that is what has called this, and its maker.

    No plug-in hook is given the runner or a workflow, or can keep a message that is sent again out of the session.
    """
    constructor, frame = inspect.unwrap(Runner.__init__).__code__, inspect.currentframe()
    for _ in range(_FRAMES_TO_RUNNER):
        if frame is None or frame.f_code is constructor:
            return frame and (frame.f_locals["self"], _command(frame.f_back))
        frame = frame.f_back
    return None


def on_invocation(runner: Runner, default_id: str, created: Callable[[InvocationContext], None]) -> None:
    """Give a runner's invocation an id, unless it continues another. Passing one to `run_async` would resume it."""
    create = runner._new_invocation_context

    def new_invocation_context(session: Session, **keywords: Any) -> InvocationContext:
        keywords["invocation_id"] = keywords.get("invocation_id") or default_id
        created(made := create(session, **keywords))
        return made

    vars(runner)["_new_invocation_context"] = new_invocation_context


def use_session(runner: Runner, session: Session) -> None:
    """Have a runner work on this very object, where it would read a session from its service."""

    async def get_or_create_session(**_: object) -> Session:
        return session

    vars(runner)["_get_or_create_session"] = get_or_create_session
    runner.auto_create_session = False  # With it, a call without a message reads the service directly.


def cancel_unheard_senders(runner: Runner) -> None:
    """Once a runner has stopped reading its nodes' events, cancel any node that would wait for one to be read.

    ADK cancels its nodes once and waits for them. A tool may swallow that cancellation, and so does `asyncio.gather` if
    a call has just failed. The node then sends its error or result, and it and the runner would wait for ever.
    """

    async def refuse(item: tuple[object, asyncio.Event | None]) -> None:
        if item[1] is not None:  # What the sender would wait for.
            raise asyncio.CancelledError

    async def consume_event_queue(invocation: InvocationContext, done: object) -> AsyncGenerator[Event, None]:
        queue = event_queue(invocation)
        try:
            async with contextlib.aclosing(type(runner)._consume_event_queue(runner, invocation, done)) as events:
                async for event in events:
                    yield event
        finally:
            queue.put = refuse

    vars(runner)["_consume_event_queue"] = consume_event_queue


def is_break_in_sync_run(error: asyncio.CancelledError) -> bool:
    """Whether `Runner.run` has cancelled its thread's task because the caller has stopped reading."""
    return error.args == (_CALLER_CLOSED_EARLY_MSG,)


def has_aborted_itself(invocation: InvocationContext) -> bool:
    """Whether code within the invocation has aborted it, as opposed to the caller's `abort_signal`."""
    return invocation._abort_state.aborted


def static_children(node: BaseNode) -> Iterator[BaseNode]:
    return node._iter_static_children()


def yields_only_at_end(node: BaseNode) -> bool:
    if isinstance(node, FunctionNode):
        function = node._unwrapped_func
        return not (inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function))
    return isinstance(node, ToolNode | JoinNode)


def code_of(node: BaseNode) -> object:
    """The function or method that holds what a node does."""
    return node._unwrapped_func if isinstance(node, FunctionNode) else getattr(node, "run_node_impl", node._run_impl)


def model_of(classifier: LlmClassifier) -> BaseLlm:
    return classifier._get_llm()


def signs_in_as_client(config: AuthConfig) -> bool:
    """Whether ADK gets this credential with the OAuth flow that needs no person."""
    return CredentialManager(config)._is_client_credentials_flow()


class NodeRunner(_node_runner.NodeRunner):
    """Runs one node with its retries, and tells `on_context` of the context of each try."""

    on_context: Callable[[Context], None]

    def _create_child_context(self, resume_inputs: dict[str, Any] | None, attempt_count: int = 1) -> Context:
        self.on_context(context := super()._create_child_context(resume_inputs, attempt_count))
        return context

    def context_without_running(self, resume_inputs: dict[str, Any] | None) -> Context:
        return self._create_child_context(resume_inputs)


def run_children_with(parent: Context, run: Callable[..., Awaitable[Context]]) -> None:
    """Have `run(parent, node, node_input, ...)` stand in for ADK's `NodeRunner`, for each node that `parent` starts."""
    vars(parent)["_run_node_standalone"] = functools.partial(run, parent)


def with_context_hook(node: BaseNode, on_context: Callable[[Context], None]) -> BaseNode:
    """Copy a runner's root node, so that `on_context` gets its context. ADK's own copies of it keep the hook."""

    def run_impl(*, ctx: Context, node_input: object) -> object:
        on_context(ctx)
        assert ctx.node is not None
        return type(ctx.node)._run_impl(ctx.node, ctx=ctx, node_input=node_input)

    copied = node.model_copy()
    vars(copied)["_run_impl"] = run_impl
    return copied


def own_implementation(agent: BaseAgent) -> Callable[..., Any]:
    """The method that holds what an agent's class does."""
    return type(agent)._run_async_impl


def replace_implementation(copied: BaseAgent, run: Callable[[InvocationContext], object]) -> None:
    vars(copied)["_run_async_impl"] = run


def add_interrupts(context: Context, ids: Iterable[str]) -> None:
    context._interrupt_ids.update(ids)


def pending_state(context: Context) -> dict[str, Json]:
    """What has been set through a context's state. Reading `Context.actions` instead would change it."""
    return context._event_actions.state_delta


def event_queue(invocation: InvocationContext) -> Any:
    """The queue through which nodes send their events to the runner. A sequential or custom root agent has none."""
    return invocation._event_queue


def set_event_queue(invocation: InvocationContext, queue: Any) -> None:
    invocation._event_queue = queue


async def send_event(invocation: InvocationContext, event: Event) -> None:
    """Send an event to the runner, and wait until its caller has had it."""
    await invocation._enqueue_event(event)


def with_model(summarizer: LlmEventSummarizer, wrap: Callable[[BaseLlm], BaseLlm]) -> LlmEventSummarizer:
    copied = copy.copy(summarizer)
    copied._llm = wrap(summarizer._llm)
    return copied


class DeclaredTool(FunctionTool):
    """A function tool with an explicit schema, instead of one read from its function."""

    parameters: dict[str, Any]

    def _get_declaration(self) -> types.FunctionDeclaration:
        # A copy, since some models rewrite the schemas of a request in place.
        schema = copy.deepcopy(self.parameters)
        return types.FunctionDeclaration(name=self.name, description=self.description, parameters_json_schema=schema)


class SkipAgentCallbacks:
    """A plug-in manager's answer that lets the agent go on, but keeps ADK from running the agent's callbacks again.

    ADK tests the answer twice: to skip the callbacks if it is true, and then to use it as content if it is true.
    """

    _tested = False

    def __bool__(self) -> bool:
        first, self._tested = not self._tested, True
        return first


async def run_callbacks(hook: str, callbacks: list[Any], keywords: dict[str, Any]) -> Any:
    """Run an agent's callbacks for a hook, such as "before_tool", until one of them answers."""
    stop = _stop_on_non_none if hook.endswith("_tool") else _stop_on_truthy
    return await _run_callbacks(callbacks, stop, callback_type=CallbackType[hook.upper()], **keywords)


def invocation(context: Context) -> InvocationContext:
    """Return the invocation itself. `get_invocation_context` returns a copy."""
    return context._invocation_context


@contextlib.contextmanager
def only_plugin(context: Context, plugin: BasePlugin) -> Iterator[None]:
    """Make an `AgentTool` that is called with `context` pass only this plug-in to its agent."""
    original = context._invocation_context
    context._invocation_context = original.model_copy(update={"plugin_manager": PluginManager([plugin])})
    try:
        yield
    finally:
        context._invocation_context = original


def artifact_route(context: Context) -> Iterator[Context]:
    """Yield `context` and the contexts of the enclosing `AgentTool` calls, through which its artifacts are saved."""
    yield context
    if isinstance(service := context._invocation_context.artifact_service, ForwardingArtifactService):
        yield from artifact_route(service.tool_context)


def reports_error(tool: BaseTool, response: object) -> bool:
    detect = getattr(tool, "_detect_error_in_response", None)
    return bool(detect and detect(response))


async def count_replayed_failure(tool: BaseTool, args: dict[str, Any], context: Context, result: object) -> None:
    """Tell ADK's retry plug-in of a failure that it has answered before, since it keeps its count only in memory."""
    if not (isinstance(result, dict) and result.get("response_type") == REFLECT_AND_RETRY_RESPONSE_TYPE):
        return
    for plugin in context._invocation_context.plugin_manager.plugins:
        if isinstance(plugin, ReflectAndRetryToolPlugin):
            error = RuntimeError(result.get("error_details"))
            await ReflectAndRetryToolPlugin.on_tool_error_callback(
                plugin, tool=tool, tool_args=args, tool_context=context, error=error
            )
            return


def as_gemini_sends(result: types.FunctionResponse) -> object:
    """What `google.genai` passes to `json.dumps` for a tool's result."""
    return encode_unserializable_types(result.model_dump(include={"response"}, exclude_none=True))


class _WatchedState(State):
    on_read: Callable[[str, object], None]

    def __getitem__(self, key: str) -> Any:
        self.on_read(key, value := super().__getitem__(key))
        return value

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        for key, value in values.items():
            self.on_read(key, value)
        return values


def watch_reads(state: State, on_read: Callable[[str, object], None]) -> None:
    """Have one context's state report each key that is read, with its value."""
    state.__class__, vars(state)["on_read"] = _WatchedState, on_read
