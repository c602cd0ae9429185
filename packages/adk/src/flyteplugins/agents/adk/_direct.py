"""Model calls that a node makes without an agent: record a classifier's, and find those that cannot be counted."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from google.adk.agents import BaseAgent
from google.adk.workflow import BaseNode

from flyteplugins.agents.core import ConfigError
from flyteplugins.agents.core.adapter import RunOptions

from . import _sdk
from ._model import RecordedModel
from ._scope import Scope
from ._stale import StaleThinking

_MODEL_METHODS = {"generate_content", "generate_content_async", "generate_content_stream"}


def with_recorded_classifier(node: BaseNode, scope: Scope) -> BaseNode:
    """Return a node or, if it asks an `LlmClassifier`, a copy whose requests are turns of the run."""
    if not (isinstance(node, _sdk.ClassifierNode) and isinstance(node.classifier, _sdk.LlmClassifier)):
        return node
    turns, model = scope.turns_of("classifier", None), _sdk.model_of(node.classifier)
    recorded = RecordedModel(model=model.model, inner=model, agent_turns=turns, stale=StaleThinking())
    classifier = node.classifier.model_copy(update={"model": recorded})

    async def classify(**keywords: Any) -> Any:
        while True:
            count, is_recorded = turns.count, turns.branch.has_later_turn
            try:
                return await type(classifier).classify(classifier, **keywords)
            except (ValueError, RuntimeError):
                # An answer that has already failed one attempt would fail them all, so the model is asked again.
                if not (is_recorded and turns.count > count):
                    raise

    vars(classifier)["classify"] = classify
    return node.model_copy(update={"classifier": classifier})


def check_budget(node: BaseNode, options: RunOptions) -> None:
    """Refuse a budget that a node's model calls would bypass. Only the node's own function is looked at."""
    if options.budget is None or isinstance(node, BaseAgent):
        return
    if isinstance(node, _sdk.ClassifierNode):
        is_uncounted = isinstance(node.classifier, _sdk.GeminiDecisionsClassifier)
    else:
        is_uncounted = _calls_model(_sdk.code_of(node))
    if is_uncounted:
        raise ConfigError(
            f"The node {node.name!r} calls a model directly, so the budget could not count that call. Ask the model "
            "through an agent (`await ctx.run_node(agent, ...)`) or a ClassifierNode with an LlmClassifier, or remove "
            "budget=."
        )


def _calls_model(function: object) -> bool:
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return False
    names = set(_names_in(function.__code__))
    if "classify" in names:
        used = inspect.getclosurevars(function)
        values = [*used.nonlocals.values(), *used.globals.values()]
        if any(isinstance(value, _sdk.LlmClassifier | _sdk.GeminiDecisionsClassifier) for value in values):
            return True
    return bool(names & _MODEL_METHODS)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
