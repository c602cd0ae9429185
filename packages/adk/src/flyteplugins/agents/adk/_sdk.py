"""Everything private to ADK that this adapter relies on. Check these first when ADK is upgraded."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from google.adk import runners
from google.adk.agents import Context, InvocationContext
from google.adk.agents._callback_metadata import CallbackType
from google.adk.flows.llm_flows.functions import generate_client_function_call_id as new_call_id
from google.adk.flows.llm_flows.functions import handle_function_call_list_async as dispatch
from google.adk.plugins import BasePlugin, PluginManager
from google.adk.sessions import Session, State
from google.adk.tools._forwarding_artifact_service import ForwardingArtifactService
from google.adk.tools._node_tool import NodeTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool
from google.adk.utils._callback_pipeline import _run_callbacks, _stop_on_non_none, _stop_on_truthy
from google.adk.utils._schema_utils import _strip_json_code_fence as without_code_fence
from google.genai import types
from google.genai._common import encode_unserializable_types

__all__ = ["dispatch", "new_call_id", "without_code_fence"]


class Runner(runners.Runner):
    """A runner whose invocation has a given id. Passing one to `run_async` would ask ADK to resume it."""

    invocation_id: str | None = None

    def _new_invocation_context(self, session: Session, **keywords: Any) -> InvocationContext:
        keywords["invocation_id"] = keywords.get("invocation_id") or self.invocation_id
        return super()._new_invocation_context(session, **keywords)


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


def runs_as_node(tool: BaseTool) -> bool:
    """Whether a call adds events of its own to the session."""
    return isinstance(tool, NodeTool) or (isinstance(tool, FunctionTool) and tool._spec.is_generator)


def reports_error(tool: BaseTool, response: object) -> bool:
    detect = getattr(tool, "_detect_error_in_response", None)
    return bool(detect and detect(response))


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
