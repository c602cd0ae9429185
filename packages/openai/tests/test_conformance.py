import asyncio
import base64
import contextlib

import agents
import agents.mcp
import openai
import pytest

from flyteplugins.agents import openai as adapter
from flyteplugins.agents.core.testing import Call, ConformanceSuite, Driver


def new_client():
    # The default pool closes itself after the collector has freed its socket, and can hang that number's next owner.
    return openai.AsyncOpenAI(max_retries=0, http_client=openai.DefaultAsyncHttpx2Client())


class Responses(Driver):
    """Models by name, on the Responses API."""

    adapter = adapter
    instrumentation_name = "openai"
    model_names = ("gpt-5", "gpt-4.1")

    def model(self, name):
        return agents.OpenAIResponsesModel(name, new_client())

    def agent(self, name, **options):
        return agents.Agent(name, model=self.model(self.model_names[0]), **options)

    def prebuilt(self, *, name, instructions, tools):
        return {"agent": self.agent(name, instructions=instructions, tools=list(tools))}

    def native_tool(self, func):
        return agents.function_tool(func)

    def model_error(self, text):
        return agents.ModelBehaviorError(text)

    def routes(self, func):
        made = agents.function_tool(func)

        class HasTool(agents.Agent):
            async def get_all_tools(self, run_context):
                return [made]

        by_hand = agents.FunctionTool(made.name, "", made.params_json_schema, lambda *call: made.on_invoke_tool(*call))
        return {
            "by hand": {"agent": self.agent("a", tools=[by_hand])},
            "subclass": {"agent": HasTool("a", model=self.model(self.model_names[0]))},
        }

    def with_sub_agent(self, *, tools, instructions, its_tools):
        specialist = self.agent("specialist", instructions=instructions, tools=list(its_tools))
        return {"agent": self.agent("support", tools=[*tools, specialist.as_tool("specialist", "Ask for help.")])}

    def ask_specialist(self, request):
        return Call("specialist", {"input": request})

    def with_handoff(self, *, tools, instructions, its_tools):
        specialist = self.agent("specialist", instructions=instructions, tools=list(its_tools))
        return {"agent": self.agent("support", tools=list(tools), handoffs=[specialist])}

    def hand_off(self):
        return Call("transfer_to_specialist")

    @contextlib.asynccontextmanager
    async def with_mcp(self, server):
        if server.url:
            connection = agents.mcp.MCPServerStreamableHttp({"url": server.url, "headers": dict(server.headers)})
        else:
            params = {"command": server.command, "args": server.args}
            connection = agents.mcp.MCPServerStdio(params, cache_tools_list=True, client_session_timeout_seconds=60)
        async with connection:
            yield {"agent": self.agent("support", mcp_servers=[connection])}

    approval_routes = ("function_tool", "our tool", "predicate", "mcp")

    @contextlib.asynccontextmanager
    async def flagged(self, route, func, server, approver):
        async def always(context, args, call_id):
            return args == {"order": "7"}

        if route == "mcp":
            async with agents.mcp.MCPServerStreamableHttp({"url": server.url}, require_approval="always") as connection:
                yield {"agent": self.agent("a", mcp_servers=[connection])}
        elif route == "our tool":
            yield {"agent": self.agent("a", tools=[adapter.tool(func, needs_approval=True, requires_approval=True)])}
        else:
            rule = always if route == "predicate" else True
            yield {"agent": self.agent("a", tools=[agents.function_tool(func, needs_approval=rule)])}

    def time_limit(self, seconds):
        return {"timeout": seconds}, {}

    def user_context(self):
        return {"context": object()}

    def media_input(self, text, *, png, pdf):
        image, file = (base64.b64encode(content).decode() for content in (png, pdf))
        content = [
            {"type": "input_text", "text": text},
            {"type": "input_image", "image_url": f"data:image/png;base64,{image}", "detail": "auto"},
            {"type": "input_file", "filename": "invoice.pdf", "file_data": f"data:application/pdf;base64,{file}"},
        ]
        return [{"role": "user", "content": content}]


class ChatCompletions(Responses):
    """`Model` objects, on the Chat Completions API."""

    def __init__(self):
        self._models = {}

    def model(self, name):
        client = new_client()
        key = name, client.base_url, asyncio.get_running_loop()  # A client works on one loop only.
        return self._models.setdefault(key, agents.OpenAIChatCompletionsModel(name, client))

    def built(self, model):
        return {"model": self.model(model)}


class TestResponses(ConformanceSuite):
    driver = Responses()


@pytest.mark.second_wire
class TestChatCompletions(ConformanceSuite):
    driver = ChatCompletions()
