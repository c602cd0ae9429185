import asyncio

import agents
import openai
import pytest

from flyteplugins.agents import openai as adapter
from flyteplugins.agents.core.testing import ConformanceSuite, Driver


class Responses(Driver):
    """Models by name, on the Responses API."""

    adapter = adapter
    instrumentation_name = "openai"
    model_names = ("gpt-5", "gpt-4.1")

    def model(self, name):
        return agents.OpenAIResponsesModel(name, openai.AsyncOpenAI(max_retries=0))

    def prebuilt(self, *, name, instructions, tools):
        model = self.model(self.model_names[0])
        return {"agent": agents.Agent(name=name, instructions=instructions, tools=list(tools), model=model)}

    def native_tool(self, func):
        return agents.function_tool(func)

    def model_error(self, text):
        return agents.ModelBehaviorError(text)


class ChatCompletions(Responses):
    """`Model` objects, on the Chat Completions API."""

    def __init__(self):
        self._models = {}

    def model(self, name):
        client = openai.AsyncOpenAI(max_retries=0)
        key = name, client.base_url, asyncio.get_running_loop()  # A client works on one loop only.
        return self._models.setdefault(key, agents.OpenAIChatCompletionsModel(name, client))

    def built(self, model):
        return {"model": self.model(model)}


class TestResponses(ConformanceSuite):
    driver = Responses()


@pytest.mark.second_wire
class TestChatCompletions(ConformanceSuite):
    driver = ChatCompletions()
