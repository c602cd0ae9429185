"""Model calls that a workflow's node makes without an agent."""

import json

import pytest
from google.adk.labs.classifiers import Binary, ClassifierNode, LlmClassifier
from google.adk.models import Gemini, LlmRequest
from google.adk.workflow import Workflow
from google.genai import types

from flyteplugins.agents.core import Budget, BudgetExceededError, ConfigError
from flyteplugins.agents.core.testing import Reply

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore:.*EXPERIMENTAL")]

MODEL = "gemini-3.5-flash"


def triage(world):
    world.script = lambda _: Reply(text=json.dumps({"route": {"probability": 0.9}}))
    classifier = LlmClassifier(model=MODEL)
    nodes = [ClassifierNode(name=name, classifier=classifier, question=Binary(instructions=name)) for name in "ab"]
    return Workflow(name="flow", edges=[("START", *nodes)])


async def test_budget_counts_a_classifiers_requests(world):
    keywords = {"agent": triage(world), "run_id": "r"}
    with pytest.raises(BudgetExceededError):
        await world.run_with({**keywords, "budget": Budget(turns=1)})
    assert world.steps == 1
    result = await world.run_with({**keywords, "budget": Budget(turns=2)})
    assert (world.steps, result.usage.requests) == (2, 2)


async def test_classifiers_send_what_they_do_without_us(like_bare):
    await like_bare(lambda world: lambda: triage(world))


async def test_classifiers_unusable_answer_does_not_trap_the_run(world):
    keywords = {"agent": triage(world), "run_id": "r"}
    script, world.script = world.script, lambda _: Reply(text="Not JSON.")
    with pytest.raises(ValueError, match="JSON"):
        await world.run_with(keywords)
    world.script = script
    await world.run_with(keywords)
    assert world.steps == 3


async def test_budget_is_refused_if_a_function_node_calls_a_model(world):
    async def ask():
        request = LlmRequest(model=MODEL, contents=[types.UserContent("Hello.")])
        return [one.content.parts[-1].text async for one in Gemini(model=MODEL).generate_content_async(request)][-1]

    world.script = lambda _: Reply(text="Hi.")
    keywords = {"agent": Workflow(name="flow", edges=[("START", world.driver.agent("a"), ask)]), "run_id": "r"}
    with pytest.raises(ConfigError, match="'ask' calls a model directly"):
        await world.run_with({**keywords, "budget": Budget(turns=5)})
    assert world.steps == 0
    assert (await world.run_with(keywords)).output == "Hi."
