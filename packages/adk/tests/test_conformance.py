import contextlib
import json
import os

import pytest
from google.adk.agents import BaseAgent, LlmAgent, SequentialAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, Gemini, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.runners import InMemoryRunner
from google.adk.tools import AgentTool, BaseTool, FunctionTool
from google.adk.tools.base_toolset import BaseToolset
from google.genai import types

from flyteplugins.agents import adk as adapter
from flyteplugins.agents.adk._scope import NoAnswerError
from flyteplugins.agents.core import ToolError, jsonable
from flyteplugins.agents.core.testing import Call, ConformanceSuite, Driver


class GeminiApi(Driver):
    """Models by name, on the Gemini API with a key."""

    adapter = adapter
    instrumentation_name = "google"
    model_names = ("gemini-3.5-flash", "gemini-3-pro")

    def model(self, name):
        return Gemini(model=name)

    def agent(self, name, **options):
        return LlmAgent(name=name, model=self.model(self.model_names[0]), **options)

    def prebuilt(self, *, name, instructions, tools):
        return {"agent": self.agent(name, instruction=instructions, tools=list(tools))}

    def native_tool(self, func):
        return FunctionTool(func)

    def model_error(self, text):
        return ToolError(text)  # ADK has no such exception: its own tools return {"error": ...}.

    def routes(self, func):
        made, driver = FunctionTool(func), self

        class Toolset(BaseToolset):
            async def get_tools(self, readonly_context=None):
                return [made]

        class ByHand(BaseTool):
            def _get_declaration(self):
                return made._get_declaration()

            async def run_async(self, *, args, tool_context):
                return await func(**args)

        class MakesItsAgent(BaseAgent):
            async def _run_async_impl(self, ctx):
                async for event in driver.agent("late", tools=[made]).run_async(ctx):
                    yield event

        def add_tool(callback_context, llm_request):
            llm_request.append_tools([made])

        agents = {
            "function": self.agent("a", tools=[func]),
            "toolset": self.agent("a", tools=[Toolset()]),
            "subclass": self.agent("a", tools=[ByHand(name=made.name, description="")]),
            "callback": self.agent("a", before_model_callback=add_tool),
            "sub-agent": SequentialAgent(name="a", sub_agents=[self.agent("b", tools=[made])]),
            "agent made during the run": MakesItsAgent(name="a"),
        }
        return {route: {"agent": agent} for route, agent in agents.items()}

    def with_sub_agent(self, *, tools, instructions, its_tools):
        specialist = self.agent("specialist", instruction=instructions, tools=list(its_tools))
        return {"agent": self.agent("support", tools=[*tools, AgentTool(specialist)])}

    def ask_specialist(self, request):
        return Call("specialist", {"request": request})

    def with_handoff(self, *, tools, instructions, its_tools):
        specialist = self.agent("specialist", instruction=instructions, tools=list(its_tools))
        return {"agent": self.agent("support", tools=list(tools), sub_agents=[specialist])}

    def hand_off(self):
        return Call("transfer_to_agent", {"agent_name": "specialist"})

    @contextlib.asynccontextmanager
    async def with_mcp(self, server):
        # Here, since the suite's killed processes load this file and would each pay for the import.
        from google.adk.tools import mcp_tool
        from mcp import StdioServerParameters

        if server.url:
            connection = mcp_tool.StreamableHTTPConnectionParams(url=server.url, headers=dict(server.headers))
        else:
            command = StdioServerParameters(command=server.command, args=server.args)
            connection = mcp_tool.StdioConnectionParams(server_params=command, timeout=60)
        yield {"agent": self.agent("support", tools=[mcp_tool.McpToolset(connection_params=connection)])}

    approval_routes = ("FunctionTool", "our tool", "predicate", "mcp")

    @contextlib.asynccontextmanager
    async def flagged(self, route, func, server, approver):
        from google.adk.tools import mcp_tool

        connection = mcp_tool.StreamableHTTPConnectionParams(url=server.url)
        tools = {
            "FunctionTool": FunctionTool(func, require_confirmation=True),
            "our tool": adapter.tool(func, require_confirmation=True, requires_approval=True),
            "predicate": FunctionTool(func, require_confirmation=lambda order: order),
            "mcp": mcp_tool.McpToolset(connection_params=connection, require_confirmation=True),
        }
        yield {"agent": self.agent("a", tools=[tools[route]])}

    def with_error_hooks(self, func, on_error):
        async def hook(*_, error, **__):
            on_error(error)

        names = [name for name in vars(BasePlugin) if name.endswith("_error_callback")]
        plugin = type("Watching", (BasePlugin,), dict.fromkeys(names, hook))("watching")
        agent = self.agent("a", tools=[func], on_tool_error_callback=hook, on_model_error_callback=hook)
        return {"agent": agent, "plugins": [plugin]}

    def plain_models(self, answer):
        class Own(BaseLlm):
            async def generate_content_async(self, llm_request, stream=False):
                if stream and self.model == "raises":
                    raise ValueError("Streaming is not supported.")
                if not (stream and self.model == "yields nothing"):
                    yield LlmResponse(content=types.ModelContent(answer))

        return {name: Own(model=name) for name in ("raises", "ignores it", "yields nothing")}

    def media_input(self, text, *, png, pdf):
        image = types.Part.from_bytes(data=png, mime_type="image/png")
        return [text, image, types.Part.from_bytes(data=pdf, mime_type="application/pdf")]

    features = (
        "invalid arguments",
        "block",
        "rewrite",
        "stop",
        "changing hooks",
        "guardrails",
        "output type",
        "sub-agent",
        "changing tools",
    )

    def generated(self, agent):
        class Offered(BaseToolset):
            async def get_tools(self, readonly_context=None):
                return [FunctionTool(func) for func in agent.tools if agent.offers(func.__name__)]

        def before_tool(tool, args, tool_context):
            return {"error": "Blocked."} if agent.blocks(args) else None

        def after_tool(tool, args, tool_context, tool_response):
            agent.observe(args, tool_response)
            tool_context.state[tool.name] = "used"
            if agent.stops(args):
                tool_context.actions.skip_summarization = True
            return {"checked": tool_response} if agent.rewrites(args) else None

        def on_error(tool, args, tool_context, error):
            return {"error": str(error)} if isinstance(error, ToolError) else None

        def check_input(callback_context):
            if agent.rejects("input", callback_context.user_content.parts[0].text):
                return types.ModelContent("The input is rejected.")
            return None

        def check_output(callback_context, llm_response):
            if (text := llm_response.content.parts[-1].text) and agent.rejects("output", text):
                raise PermissionError("The output is rejected.")

        options = {
            "tools": [Offered(disable_invocation_cache=True)],
            "output_schema": agent.output_type,
            "on_tool_error_callback": on_error,
        }
        if agent.specialist:
            options["tools"].append(AgentTool(self.generated(agent.specialist)["agent"]))
        if agent.has_hooks:
            options |= {"before_tool_callback": before_tool, "after_tool_callback": after_tool}
        if agent.has_guardrails:
            options |= {"before_agent_callback": check_input, "after_model_callback": check_output}
        return {"agent": self.agent(agent.name, instruction=agent.instructions, **options)}

    entries = ("Runner with FlyteDurability",)

    async def run_through(self, entry, prompt, keywords):
        options = {name: value for name, value in keywords.items() if name != "agent"}
        return await self.run_bare(prompt, keywords, [adapter.FlyteDurability(**options)])

    async def run_bare(self, prompt, keywords, plugins=()):
        app = App(name="support", root_agent=keywords["agent"], plugins=list(plugins))
        runner, schema = InMemoryRunner(app=app), keywords["agent"].output_schema
        last = (await runner.run_debug(prompt, user_id="user", session_id="one", quiet=True))[-1]
        session = await runner.session_service.get_session(app_name="support", user_id="user", session_id="one")
        # ADK has only events. The adapter's output is the last answer or, if a tool ended the run, its result.
        if last.error_code and not (last.content and last.content.parts):
            raise NoAnswerError(last.error_code)  # ADK ends with an error event, for which `run_agent` raises this.
        if results := last.get_function_responses():
            return json.dumps(jsonable(results[-1].response), ensure_ascii=False), session
        text = last.content.parts[-1].text
        return schema.model_validate_json(text) if schema else text, session

    def final_state(self, native):
        def shown(part):
            call, result = part.function_call, part.function_response
            return repr(part.text or (call and (call.name, call.args)) or (result and (result.name, result.response)))

        events = [
            [event.author, event.actions.state_delta, *map(shown, event.content.parts if event.content else ())]
            for event in native.events
        ]
        return {"state": native.state, "events": events}


class LiteLlmChat(GeminiApi):
    """`LiteLlm` objects, on Chat Completions. With these names the provider signs calls, as Gemini does there."""

    model_names = ("openai/gemini-3.5-flash", "openai/gemini-3-pro")

    def __init__(self):
        self._models = {}

    def model(self, name):
        from google.adk.models.lite_llm import LiteLlm

        return LiteLlm(name, max_retries=0)

    def built(self, model):
        return {"model": self._models.setdefault((model, os.environ["OPENAI_BASE_URL"]), self.model(model))}


class LiteLlmAnthropic(LiteLlmChat):
    """On Anthropic Messages, whose thinking blocks are signed."""

    model_names = ("anthropic/claude-sonnet-4-6", "anthropic/claude-haiku-4-5")


class TestGemini(ConformanceSuite):
    driver = GeminiApi()


@pytest.mark.second_wire
class TestLiteLlm(ConformanceSuite):
    driver = LiteLlmChat()
