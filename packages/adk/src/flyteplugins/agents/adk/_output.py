"""Find a run's output in its events."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import pydantic
from google.adk.agents import BaseAgent, LlmAgent, SequentialAgent
from google.adk.events import Event
from google.adk.workflow import BaseNode, Workflow
from google.genai import types

from flyteplugins.agents.core import jsonable

from . import _codec, _sdk, _waits
from ._custom import is_custom
from ._refusals import reachable_agents
from ._scope import NoAnswerError, Scope


def output(root: BaseNode, events: list[Event], scope: Scope) -> object:
    """Return `last_result`, as the answering agent's `output_schema` if it has one. Raises if there is no answer."""
    last = next((e for e in _newest_first(events) if e.content or e.error_code or e.output is not None), None)
    if last and last.error_code and not _codec.text(last.content):
        reason = ": ".join(filter(None, [last.error_code, last.error_message]))
        with _blaming(scope, last):
            raise NoAnswerError(f"The model of {last.author!r} gave no answer ({reason}). A retry asks it again.")
    answer = _answer(root, events)
    author = next((node for node in reachable_agents(root) if answer and node.name == answer.author), None)
    if not (answer and answer.output is None and isinstance(author, BaseAgent) and (schema := author.output_schema)):
        return last_result(root, events)
    kind: Any = Any if isinstance(schema, dict | types.Schema) else schema
    with _blaming(scope, answer):
        return pydantic.TypeAdapter(kind).validate_json(_sdk.without_code_fence(_codec.text(answer.content)))


def last_result(root: BaseNode, events: list[Event]) -> object:
    """Return a workflow's or a task's output, or else the last answer, or else the last result of a tool."""
    if answer := _answer(root, events):
        return _codec.text(answer.content) if answer.output is None else answer.output
    results = [results[-1].response for event in _newest_first(events) if (results := event.get_function_responses())]
    return json.dumps(jsonable(results[0]), ensure_ascii=False) if results else ""


def is_last_answer(root: BaseNode, event: Event) -> bool:
    """Whether the agents' structure shows that no agent or node runs after this answer, or request to a person.

    A custom agent's structure shows nothing, so any of its answers may be the last.
    """
    is_pause = isinstance(root, BaseAgent) and _waits.requests_in(event)
    if (
        event.partial
        or not event.is_final_response()
        or (event.long_running_tool_ids and not is_pause)
        or event.error_code
    ):
        return False
    if isinstance(root, Workflow):
        _, *below = event.node_info.path.split("/")
        sources = {edge.from_node.name for edge in root.graph.edges} if root.graph else set()
        is_at_end = len(below) == 1 and event.node_info.name not in sources
        return _is_roots_output(event) or (is_at_end and event.content is not None)
    if not (isinstance(root, BaseAgent) and event.content):
        return False
    if (agent := root.find_agent(event.author)) is None:
        return is_custom(root)
    if not (is_custom(agent) or (isinstance(agent, LlmAgent) and (agent is root or agent.mode in (None, "chat")))):
        return False
    inner: BaseAgent = agent
    while inner is not root and (outer := inner.parent_agent):
        ends_sequence = type(outer) is SequentialAgent and outer.sub_agents[-1] is inner
        if not (isinstance(outer, LlmAgent) or is_custom(outer) or ends_sequence):
            return False
        inner = outer
    return True


def _newest_first(events: list[Event]) -> Iterator[Event]:
    return (event for event in reversed(events) if event.author != "user" and not event.partial)


def _is_roots_output(event: Event) -> bool:
    return any("/" not in path for path in event.node_info.output_for or ())


def _answer(root: BaseNode, events: list[Event]) -> Event | None:
    has_output = not isinstance(root, BaseAgent) or getattr(root, "mode", None) == "task"
    if has_output and (found := next(filter(_is_roots_output, _newest_first(events)), None)):
        return found
    for event in _newest_first(events):
        is_output = event.output is not None and not isinstance(root, BaseAgent)
        if is_output or (event.is_final_response() and _codec.text(event.content)):
            return event
    return None


@contextlib.contextmanager
def _blaming(scope: Scope, event: Event) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        scope.turns_of(event.author, event.branch).branch.blame(error)
        raise
