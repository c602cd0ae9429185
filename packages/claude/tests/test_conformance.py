import asyncio
import base64
import contextlib
import inspect
import json
import re
from types import SimpleNamespace
from typing import ClassVar

import claude_agent_sdk as sdk
from mcp.server.mcpserver import MCPServer

from flyteplugins.agents import claude as adapter
from flyteplugins.agents.core import ToolError
from flyteplugins.agents.core.testing import Call, ConformanceSuite, Driver

NO_RETRIES = {"CLAUDE_CODE_MAX_RETRIES": "0"}


class Claude(Driver):
    adapter = adapter
    instrumentation_name = "claude"
    # The CLI describes its surroundings to the first in the prompt, and to the second in messages of their own.
    model_names = ("claude-sonnet-4-6", "claude-opus-5-5")
    unsupported: ClassVar = {
        "test_delegating_crash_at_every_step[handoff]": "The SDK has no handoffs: a sub-agent always reports back.",
    }

    def built(self, model):
        return {"model": model, "env": NO_RETRIES}

    def options(self, served=(), **options):
        servers = {"own": sdk.create_sdk_mcp_server("own", tools=list(served))} if served else {}
        defaults = {"tools": [], "mcp_servers": servers, "allowed_tools": ["mcp__own"], "setting_sources": []}
        return sdk.ClaudeAgentOptions(**defaults | self.built(self.model_names[0]) | options)

    def prebuilt(self, *, name, instructions, tools):
        return {"options": self.options(tools, system_prompt=instructions, model=self.model_names[1]), "name": name}

    def native_tool(self, func):
        async def handler(args):
            text = await (func(**args) if inspect.iscoroutinefunction(func) else asyncio.to_thread(func, **args))
            return {"content": [{"type": "text", "text": text}]}

        return sdk.tool(func.__name__, func.__doc__, dict.fromkeys(inspect.signature(func).parameters, str))(handler)

    def model_error(self, text):
        return ToolError(text)

    def routes(self, func):
        server = MCPServer("own")
        server.add_tool(func)
        by_hand = {"type": "sdk", "name": "own", "instance": server._lowlevel_server}
        keywords = {"mcp_servers": self.options([self.native_tool(func)]).mcp_servers, "allowed_tools": ["mcp__own"]}
        return {
            "a server made with mcp": {"options": self.options(mcp_servers={"own": by_hand})},
            "keywords": self.built(self.model_names[0]) | keywords,
        }

    def with_sub_agent(self, *, tools, instructions, its_tools):
        specialist = sdk.AgentDefinition("Helps.", instructions, tools=[f"mcp__own__{tool.name}" for tool in its_tools])
        return {"options": self.options([*tools, *its_tools], tools=["Agent"], agents={"specialist": specialist})}

    def ask_specialist(self, request):
        return Call("Agent", {"subagent_type": "specialist", "description": "Ask for help", "prompt": request})

    @contextlib.asynccontextmanager
    async def with_mcp(self, server):
        config = {"command": server.command, "args": server.args}
        if server.url:
            config = {"type": "http", "url": server.url, "headers": dict(server.headers)}
        yield {"options": self.options(mcp_servers={"own": config})}

    approval_routes = ("in-process server", "tools=", "mcp")

    @contextlib.asynccontextmanager
    async def flagged(self, route, func, server, approver):
        async def can_use_tool(name, args, context):
            allowed = approver(SimpleNamespace(name=name), args)
            return sdk.PermissionResultAllow() if allowed else sdk.PermissionResultDeny(message="It is denied.")

        options = self.options([self.native_tool(func)], allowed_tools=[], can_use_tool=can_use_tool)
        if route != "in-process server":
            options.mcp_servers = {"own": {"type": "http", "url": server.url}} if route == "mcp" else {}
        yield {"options": options, "tools": [func] if route == "tools=" else []}

    def time_limit(self, seconds):
        async def watch(*_):
            return {}

        return {}, {"hooks": {"PreToolUse": [sdk.HookMatcher(hooks=[watch], timeout=seconds)]}}

    def side_by_side(self):
        return {"annotations": sdk.ToolAnnotations(readOnlyHint=True)}

    def media_input(self, text, *, png, pdf):
        def source(media_type, content):
            return {"type": "base64", "media_type": media_type, "data": base64.b64encode(content).decode()}

        return [
            {"type": "text", "text": text},
            {"type": "image", "source": source("image/png", png)},
            {"type": "document", "source": source("application/pdf", pdf)},
        ]

    def comparable(self, body):
        """Less the device and session ids, the working folder, a saved image's path, a sub-agent's id and duration."""
        text = json.dumps({**body, "metadata": None}, sort_keys=True)
        labels = "agentId|duration_ms|Image: source|Primary working directory|Is a git repository"
        return json.loads(re.sub(rf"({labels}): [\w/.-]+", r"\1", text))


class TestClaude(ConformanceSuite):
    driver = Claude()
