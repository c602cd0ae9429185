"""Find a run's output in its events."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import pydantic
from google.adk.agents import BaseAgent
from google.adk.events import Event
from google.adk.workflow import BaseNode
from google.genai import types

from flyteplugins.agents.core import jsonable

from . import _codec, _sdk
from ._refusals import reachable_agents
from ._scope import NoAnswerError, Scope


def output(root: BaseNode | None, events: list[Event], scope: Scope) -> object:
    """Return an agent's last answer or, if no agent gave one, the last result of a tool."""
    agent_events = [event for event in events if event.author != "user" and not event.partial]
    last = next((event for event in reversed(agent_events) if event.content or event.error_code), None)
    if last and last.error_code and not _codec.text(last.content):
        reason = ": ".join(filter(None, [last.error_code, last.error_message]))
        with _blaming(scope, last):
            raise NoAnswerError(f"The model of {last.author!r} gave no answer ({reason}). A retry asks it again.")
    if not isinstance(root, BaseAgent) and (
        outputs := [event.output for event in agent_events if event.output is not None]
    ):
        return outputs[-1]  # The output of a workflow.
    answer = next((e for e in reversed(agent_events) if e.is_final_response() and _codec.text(e.content)), None)
    if answer is None:
        results = [result.response for event in agent_events for result in event.get_function_responses()]
        return json.dumps(jsonable(results[-1]), ensure_ascii=False) if results else ""
    author = next((node for node in reachable_agents(root) if node.name == answer.author), None)
    if (schema := getattr(author, "output_schema", None)) is None:
        return _codec.text(answer.content)
    kind = Any if isinstance(schema, dict | types.Schema) else schema
    with _blaming(scope, answer):
        return pydantic.TypeAdapter(kind).validate_json(_sdk.without_code_fence(_codec.text(answer.content)))


@contextlib.contextmanager
def _blaming(scope: Scope, event: Event) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        scope.turns_of(event.author, event.branch).branch.blame(error)
        raise
