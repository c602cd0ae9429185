import base64
import contextlib
import json
from typing import ClassVar

import pytest
from flyte.ai.agents import Agent as FlytesAgent
from flyte.ai.agents import MCPServerSpec
from flyte.ai.agents import tool as flytes_tool

from flyteplugins.agents.core import Agent, ToolError, native
from flyteplugins.agents.core.testing import Call, ConformanceSuite, Driver


class LiteLlmChat(Driver):
    """The native agent, with its default model call on Chat Completions."""

    adapter = native
    instrumentation_name = "flyte"
    model_names = ("openai/gpt-4.1", "openai/gpt-4o")
    approval_routes = ("Flyte's tool", "by hand")
    unsupported: ClassVar = {
        "test_delegating_crash_at_every_step[handoff]": "As in Flyte's agent, there are no handoffs."
    }

    def agent(self, name="support", **options):
        return Agent(name=name, model=self.model_names[0], **options)

    def prebuilt(self, *, name, instructions, tools):
        return {"agent": self.agent(name, instructions=instructions, tools=tools)}

    def native_tool(self, func):
        return flytes_tool(func)

    def model_error(self, text):
        return ToolError(text)

    def by_hand(self, func, **options):
        made = flytes_tool(func, **options)
        made.target, made.execute = None, lambda args: func(**args)
        return made

    def routes(self, func):
        async def handler(call_llm, tool_fn, **args):
            return await tool_fn(**args)

        added = self.agent()
        added.add_tool(func)
        return {
            "add_tool": {"agent": added},
            "mapping": {"agent": self.agent(tools={func.__name__: func})},
            "by hand": {"agent": self.agent(tools=[self.by_hand(func)])},
            "call_handler": {"agent": self.agent(tools=[flytes_tool(func, call_handler=handler)])},
        }

    def with_sub_agent(self, *, tools, instructions, its_tools):
        async def specialist(request: str) -> str:
            """Ask for help."""
            return (await self.agent("specialist", instructions=instructions, tools=its_tools).run.aio(request)).summary

        return {"agent": self.agent(tools=[*tools, specialist])}

    def ask_specialist(self, request):
        return Call("specialist", {"request": request})

    @contextlib.asynccontextmanager
    async def with_mcp(self, server):
        command = None if server.url else [server.command, *server.args]
        spec = MCPServerSpec(name="own", url=server.url or None, command=command, headers=dict(server.headers))
        yield {"agent": self.agent(mcp_servers=[spec])}

    @contextlib.asynccontextmanager
    async def flagged(self, route, func, server, approver):
        make = self.by_hand if route == "by hand" else flytes_tool
        agent = self.agent(tools=[make(func, requires_approval=True)], approval_callback=approver)
        yield {"agent": agent, "approval_callback": None}

    def media_input(self, text, *, png, pdf):
        image, file = (base64.b64encode(content).decode() for content in (png, pdf))
        return [
            {"type": "text", "text": text},
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}},
            {"type": "file", "file": {"filename": "invoice.pdf", "file_data": f"data:application/pdf;base64,{file}"}},
        ]

    features = ("results beyond JSON", "block", "rewrite", "sub-agent")

    def generated(self, agent):
        return {"agent": self.generated_agent(agent, Agent)}

    def generated_agent(self, agent, kind):
        async def handler(call_llm, tool_fn, **args):
            if agent.blocks(args):
                return "Blocked."
            agent.observe(args, result := await tool_fn(**args))
            return f"Checked: {result}" if agent.rewrites(args) else result

        async def specialist(request: str) -> str:
            """Ask for help."""
            return (await self.generated_agent(agent.specialist, kind).run.aio(request)).summary

        tools = [flytes_tool(func, call_handler=handler if agent.has_hooks else None) for func in agent.tools]
        tools += [specialist] * bool(agent.specialist)
        made = kind(name=agent.name, instructions=agent.instructions, model=self.model_names[0], tools=tools)
        made.as_flytes = lambda: self.generated_agent(agent, FlytesAgent)
        return made

    async def run_bare(self, prompt, keywords):
        """The native agent stands in for Flyte's, so that one is its bare SDK."""
        result = await keywords["agent"].as_flytes().run.aio(prompt)
        return result.summary, result

    def final_state(self, native):
        return {"turns": native.attempts, "error": native.error}

    def comparable_to_bare(self, body):
        """Only the conversation. The native agent writes its own system prompt, schemas and texts of results."""
        calls = [call for message in body["messages"] for call in message.get("tool_calls", ())]
        return {
            "model": body["model"],
            "tools": [(tool["function"]["name"], tool["function"]["description"]) for tool in body["tools"]],
            "messages": [
                (item["role"], item.get("tool_call_id") or item.get("content")) for item in body["messages"][1:]
            ],
            "calls": [
                (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls
            ],
        }


class LiteLlmAnthropic(LiteLlmChat):
    """On Anthropic Messages, whose thinking blocks are signed."""

    model_names = ("anthropic/claude-sonnet-4-6", "anthropic/claude-haiku-4-5")

    def comparable_to_bare(self, body):
        """As above. Flyte's agent also drops the thinking blocks."""
        blocks = [block for message in body["messages"] for block in message["content"]]
        return [block.get("tool_use_id") or block for block in blocks if block["type"] != "thinking"]


class TestChat(ConformanceSuite):
    driver = LiteLlmChat()


@pytest.mark.second_wire
class TestAnthropic(ConformanceSuite):
    driver = LiteLlmAnthropic()
