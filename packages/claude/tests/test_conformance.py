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
from flyteplugins.agents.claude._errors import BadAnswerError
from flyteplugins.agents.core import ToolError
from flyteplugins.agents.core.testing import Call, ConformanceSuite, Driver

NO_RETRIES = {"CLAUDE_CODE_MAX_RETRIES": "0"}


def ending(result, options):
    """The output and the result, or the error, that `run_agent` makes of the SDK's last message."""
    if result.is_error:
        raise sdk.ResultError(str(result.errors or result.result), vars(result))
    if options.output_format and result.structured_output is None:
        raise BadAnswerError(result.result, vars(result))
    return result.structured_output or result.result or "", result


class Claude(Driver):
    adapter = adapter
    instrumentation_name = "claude"
    # The CLI describes its surroundings to the first in the prompt, and to the second in messages of their own.
    model_names = ("claude-sonnet-4-6", "claude-opus-5-5")
    unsupported: ClassVar = {
        "test_delegating_crash_at_every_step[handoff]": "The SDK has no handoffs: a sub-agent always reports back.",
        "test_job_goes_on_if_every_stream_ends_early": "The CLI always streams, in a job or not.",
        "test_job_goes_on_if_its_provider_refuses_to_stream": "The CLI always streams, in a job or not.",
        "test_job_suspends_at_the_sdks_own_flag": (
            "The SDK has no flag, only `can_use_tool`. A job is suspended if that function awaits `ask_user`."
        ),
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

    approval_routes = routes_with_an_approver = ("in-process server", "tools=", "mcp")

    @contextlib.asynccontextmanager
    async def flagged(self, route, func, server, approver):
        async def can_use_tool(name, args, context):
            allowed = approver(SimpleNamespace(name=name), args)
            return sdk.PermissionResultAllow() if allowed else sdk.PermissionResultDeny(message="It is denied.")

        options = self.options([self.native_tool(func)], allowed_tools=[], can_use_tool=can_use_tool)
        if route != "in-process server":
            options.mcp_servers = {"own": {"type": "http", "url": server.url}} if route == "mcp" else {}
        yield {"options": options, "tools": [func] if route == "tools=" else []}

    def with_error_hooks(self, func, on_error):
        async def hook(event, *_):
            on_error(event)
            return {}

        hooks = {"PostToolUseFailure": [sdk.HookMatcher(hooks=[hook])]}
        return {"options": self.options([self.native_tool(func)], hooks=hooks)}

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

    features = (
        "results beyond JSON",
        "invalid arguments",
        "block",
        "rewrite",
        "stop",
        "changing hooks",
        "guardrails",
        "output type",
        "sub-agent",
        "shell",
    )

    def generated(self, agent):
        def served(func):
            async def handler(args):
                value = await (func(**args) if inspect.iscoroutinefunction(func) else asyncio.to_thread(func, **args))
                return {"content": [{"type": "text", "text": value if isinstance(value, str) else repr(value)}]}

            return sdk.tool(func.__name__, func.__doc__, {"order": str})(handler)

        async def before_tool(event, *_):
            denial = {"hookEventName": "PreToolUse", "permissionDecision": "deny", "permissionDecisionReason": "No."}
            return {"hookSpecificOutput": denial} if agent.blocks(event["tool_input"]) else {}

        async def after_tool(event, *_):
            agent.observe(event["tool_input"], event["tool_response"])
            output = {"continue_": False, "stopReason": "Over budget."} if agent.stops(event["tool_input"]) else {}
            if agent.rewrites(event["tool_input"]):
                output["hookSpecificOutput"] = {"hookEventName": "PostToolUse", "additionalContext": "Checked."}
            return output

        async def check_input(event, *_):
            return {"decision": "block", "reason": "No."} if agent.rejects("input", event["prompt"]) else {}

        async def check_output(event, *_):
            rejected = agent.rejects("output", event.get("last_assistant_message")) and not event["stop_hook_active"]
            return {"decision": "block", "reason": "Say it again."} if rejected else {}

        hooks = {"PreToolUse": before_tool, "PostToolUse": after_tool} if agent.has_hooks else {}
        hooks |= {"UserPromptSubmit": check_input, "Stop": check_output} if agent.has_guardrails else {}
        built_in, tools = ["Bash"] * agent.has_shell + ["Agent"] * bool(agent.specialist), agent.tools
        options = {"hooks": {event: [sdk.HookMatcher(hooks=[hook])] for event, hook in hooks.items()}}
        if helper := agent.specialist:
            tools, names = tools + helper.tools, [f"mcp__own__{func.__name__}" for func in helper.tools]
            options["agents"] = {"specialist": sdk.AgentDefinition("Helps.", helper.instructions, tools=names)}
        if agent.output_type:
            options["output_format"] = {"type": "json_schema", "schema": agent.output_type.model_json_schema()}
        # The adapter runs nothing in the background, which changes the built-in tools. So the bare run must not either.
        options["env"] = NO_RETRIES | {"CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1"}
        # A sub-agent would be told the Git status of this repository, which may change between two compared runs.
        options["env"]["CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS"] = "1"
        options |= {"system_prompt": agent.instructions, "tools": built_in, "allowed_tools": ["mcp__own", *built_in]}
        return {"options": self.options([*map(served, tools)], **options)}

    async def run_bare(self, prompt, keywords):
        async with sdk.ClaudeSDKClient(keywords["options"]) as client:
            await client.query(prompt)
            return ending([message async for message in client.receive_response()][-1], keywords["options"])

    entries = ("query", "ClaudeSDKClient")

    async def run_through(self, entry, prompt, keywords):
        if entry == "ClaudeSDKClient":
            async with adapter.ClaudeSDKClient(**keywords) as client:
                await client.query(prompt)
                result = [message async for message in client.receive_response()][-1]
            return ending(result, keywords["options"])
        async with contextlib.aclosing(adapter.query(prompt=prompt, **keywords)) as messages:
            async for message in messages:
                if isinstance(message, sdk.ResultMessage):
                    break
        return ending(message, keywords["options"])

    def final_state(self, native):
        denied = [denial["tool_use_id"] for denial in native.permission_denials or ()]
        return {"ending": [native.subtype, native.stop_reason], "turns": native.num_turns, "denied": denied}

    def run_command(self, command):
        return Call("Bash", {"command": command})


class TestClaude(ConformanceSuite):
    driver = Claude()
