import contextlib
import inspect
import json
import re
from types import SimpleNamespace

import pydantic_ai
import pytest
from pydantic_ai import Agent, BinaryContent, RunContext
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls, Toolset
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.toolsets import AbstractToolset, CombinedToolset, FunctionToolset

from flyteplugins.agents import pydanticai as adapter
from flyteplugins.agents.core.testing import Call, ConformanceSuite, Driver


class HandMade(AbstractToolset):
    """A toolset of none of the SDK's own kinds."""

    id = None

    def __init__(self, func):
        self._inner = FunctionToolset([func])

    async def get_tools(self, ctx):
        return await self._inner.get_tools(ctx)

    async def call_tool(self, name, tool_args, ctx, tool):
        return await self._inner.call_tool(name, tool_args, ctx, tool)


async def by_run(agent, prompt, **keywords):
    result = await agent.run(prompt, **keywords)
    return result.output, result


async def by_run_stream(agent, prompt, **keywords):
    async with agent.run_stream(prompt, **keywords) as result:
        return await result.get_output(), result


async def by_run_stream_events(agent, prompt, **keywords):
    async with agent.run_stream_events(prompt, **keywords) as events:
        return await last_result(events)


async def by_iter(agent, prompt, **keywords):
    async with agent.iter(prompt, **keywords) as run:
        async for _ in run:
            pass
    return run.result.output, run.result


async def by_ag_ui(agent, prompt, **keywords):
    from pydantic_ai.ui.ag_ui import AGUIAdapter

    body = {"threadId": "t", "runId": "r", "messages": [{"id": "m", "role": "user", "content": prompt}]}
    body |= {"state": {}, "tools": [], "context": [], "forwardedProps": {}}
    ui = AGUIAdapter(agent, AGUIAdapter.build_run_input(json.dumps(body).encode()))
    return await last_result(ui.run_stream_native(**keywords))


async def by_vercel(agent, prompt, **keywords):
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter

    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": prompt}]}
    body = {"trigger": "submit-message", "id": "t", "messages": [message]}
    ui = VercelAIAdapter(agent, VercelAIAdapter.build_run_input(json.dumps(body).encode()))
    return await last_result(ui.run_stream_native(**keywords))


async def last_result(events):
    result = [event async for event in events][-1].result
    return result.output, result


ENTRIES = {
    "Agent.run": by_run,
    "Agent.run_stream": by_run_stream,
    "Agent.run_stream_events": by_run_stream_events,
    "Agent.iter": by_iter,
    "AGUIAdapter": by_ag_ui,
    "VercelAIAdapter": by_vercel,
}


class Responses(Driver):
    """Models by name, on OpenAI's Responses API."""

    adapter = adapter
    instrumentation_name = "pydantic_ai"
    model_names = ("openai:gpt-5", "openai:gpt-4.1")

    def agent(self, name="support", **options):
        return Agent(pydantic_ai.models.infer_model(self.model_names[0]), name=name, **options)

    def prebuilt(self, *, name, instructions, tools):
        return {"agent": self.agent(name, instructions=instructions, tools=tools)}

    def native_tool(self, func):
        return pydantic_ai.Tool(func)

    def model_error(self, text):
        return pydantic_ai.ModelRetry(text)

    def routes(self, func):
        class AddsTool(AbstractCapability):
            def get_wrapper_toolset(self, toolset):
                return CombinedToolset([toolset, FunctionToolset([func])])

        def decorated():
            agent = self.agent()
            agent.tool_plain(func)
            return {"agent": agent}

        def dynamic(ctx):
            return FunctionToolset([func])

        return LazyRoutes(
            {
                "list": lambda: {"agent": self.agent(tools=[func])},
                "decorator": decorated,
                "toolset": lambda: {"agent": self.agent(toolsets=[FunctionToolset([func]).filtered(lambda *_: True)])},
                "hand-made toolset": lambda: {"agent": self.agent(toolsets=[HandMade(func)])},
                "dynamic toolset": lambda: {"agent": self.agent(toolsets=[dynamic])},
                "run's toolset": lambda: {"agent": self.agent(), "toolsets": [FunctionToolset([func])]},
                "capability": lambda: {"agent": self.agent(capabilities=[Toolset(FunctionToolset([func]))])},
                "run's capability": lambda: {"agent": self.agent(), "capabilities": [lambda _: Toolset(dynamic)]},
                "capability's wrapper": lambda: {"agent": self.agent(capabilities=[AddsTool()])},
            }
        )

    def specialist(self, instructions, tools):
        helper = self.agent(
            "specialist", instructions=instructions, tools=tools, capabilities=[adapter.FlyteDurability()]
        )

        async def specialist(ctx: RunContext, request: str) -> str:
            """Ask for help."""
            return (await helper.run(request, usage=ctx.usage, deps=ctx.deps)).output

        return specialist

    def with_sub_agent(self, *, tools, instructions, its_tools):
        return {"agent": self.agent(tools=[*tools, self.specialist(instructions, its_tools)])}

    def ask_specialist(self, request):
        return Call("specialist", {"request": request})

    def with_handoff(self, *, tools, instructions, its_tools):
        output = pydantic_ai.ToolOutput(self.specialist(instructions, its_tools), name="specialist")
        return {"agent": self.agent(tools=tools, output_type=output)}

    def hand_off(self):
        return self.ask_specialist("Refund it.")

    @contextlib.asynccontextmanager
    async def with_mcp(self, server):
        from fastmcp.client.transports import StdioTransport
        from pydantic_ai.mcp import MCPToolset

        if server.url:
            toolset = MCPToolset(server.url, headers=dict(server.headers))
        else:
            toolset = MCPToolset(StdioTransport(server.command, server.args, keep_alive=False), init_timeout=60)
        yield {"agent": self.agent(toolsets=[toolset])}

    approval_routes = ("flag", "toolset", "body", "validator", "handler", "mcp")
    routes_with_an_approver = ("handler",)

    @contextlib.asynccontextmanager
    async def flagged(self, route, func, server, approver):
        from pydantic_ai.mcp import MCPToolset

        def insist(ctx, **_):
            if not ctx.tool_call_approved:
                raise pydantic_ai.ApprovalRequired

        async def ship(ctx: RunContext, order: str):
            insist(ctx)
            return await func(order)

        def handle(ctx, requests):
            answers = {
                call.tool_call_id: approver(SimpleNamespace(name="ship"), call.args) for call in requests.approvals
            }
            return requests.build_results(approvals=answers)

        flag = {"tools": [pydantic_ai.Tool(func, requires_approval=True)]}
        options = {
            "flag": flag,
            "toolset": {
                "toolsets": [FunctionToolset([adapter.tool(func, requires_approval=True)]).approval_required()]
            },
            "body": {"tools": [ship]},
            "validator": {"tools": [pydantic_ai.Tool(func, args_validator=insist)]},
            "handler": {**flag, "capabilities": [HandleDeferredToolCalls(handle)]},
            "mcp": {"toolsets": [MCPToolset(server.url).approval_required()]},
        }
        yield {"agent": self.agent(**options[route])} | ({"approval_callback": None} if route == "handler" else {})

    def with_error_hooks(self, func, on_error):
        async def hook(self, ctx, *, error, **_):
            on_error(error)
            raise error

        names = [name for name in vars(AbstractCapability) if re.fullmatch(r"on_\w+_error", name)]
        watching = type("Watching", (AbstractCapability,), dict.fromkeys(names, hook))
        return {"agent": self.agent(tools=[func], capabilities=[watching()])}

    def plain_models(self, answer):
        def respond(*_, text=answer):
            return pydantic_ai.ModelResponse([pydantic_ai.TextPart(text)])

        async def request(self, *_):
            return respond()

        async def stream(*_):
            yield "Rejected."

        def is_rejected(response: pydantic_ai.ModelResponse):
            return response.text == "Rejected."

        first = FunctionModel(lambda *_: respond(text="Rejected."), stream_function=stream)
        return {
            "FunctionModel": FunctionModel(respond),
            "Model": type("Own", (Model,), {"request": request, "model_name": "own", "system": "own"})(),
            "WrapperModel": type("Own", (WrapperModel,), {"request": request})(self.model_names[0]),
            "FallbackModel": FallbackModel(first, FunctionModel(respond), fallback_on=is_rejected),
        }

    def time_limit(self, seconds):
        return {"timeout": seconds}, {}

    def user_context(self):
        return {"deps": object()}

    def media_input(self, text, *, png, pdf):
        return [text, BinaryContent(png, media_type="image/png"), BinaryContent(pdf, media_type="application/pdf")]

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
        "changing tools",
    )

    def generated(self, agent):
        return {"agent": self.generated_agent(agent), "deps": agent.context}

    def generated_agent(self, agent):
        class Hooks(AbstractCapability):
            async def before_tool_execute(self, ctx, *, call, tool_def, args):
                if agent.blocks(args):
                    raise pydantic_ai.exceptions.SkipToolExecution("Blocked.")
                return args

            async def after_tool_execute(self, ctx, *, call, tool_def, args, result):
                agent.observe(args, result)
                return f"Checked: {result}" if agent.rewrites(args) else result

            async def before_model_request(self, ctx, request_context):
                answers = [message for message in request_context.messages if message.kind == "response"]
                if answers and any(agent.stops(call.args) for call in answers[-1].tool_calls):
                    ending = pydantic_ai.ModelResponse([pydantic_ai.TextPart("Stopped.")])
                    raise pydantic_ai.exceptions.SkipModelRequest(ending)
                return request_context

        class Guardrails(AbstractCapability):
            async def before_run(self, ctx):
                if agent.rejects("input", ctx.prompt):
                    raise PermissionError("The input is rejected.")

            async def after_run(self, ctx, *, result):
                if agent.rejects("output", result.output):
                    raise PermissionError("The output is rejected.")
                return result

        async def prepare(ctx, definition):
            return definition if agent.offers(definition.name) else None

        async def specialist(ctx: RunContext, request: str) -> str:
            """Ask for help."""
            # Only an agent that has the capability is recorded step by step. The bare run must not have it.
            capabilities = [] if ctx.metadata == {"bare": True} else [adapter.FlyteDurability()]
            return (await self.generated_agent(agent.specialist).run(request, capabilities=capabilities)).output

        tools = [pydantic_ai.Tool(func, prepare=prepare) for func in agent.tools]
        return self.agent(
            agent.name,
            instructions=agent.instructions,
            tools=[*tools, specialist] if agent.specialist else tools,
            output_type=agent.output_type or str,
            capabilities=[Hooks()] * agent.has_hooks + [Guardrails()] * agent.has_guardrails,
            retries=5,
        )

    async def run_bare(self, prompt, keywords):
        result = await keywords["agent"].run(prompt, deps=keywords["deps"], metadata={"bare": True})
        return result.output, result

    entries = tuple(ENTRIES)

    async def run_through(self, entry, prompt, keywords):
        options = {name: value for name, value in keywords.items() if name not in ("agent", "deps")}
        capabilities = [adapter.FlyteDurability(**options)]
        return await ENTRIES[entry](keywords["agent"], prompt, deps=keywords.get("deps"), capabilities=capabilities)

    async def run_bare_through(self, entry, prompt, keywords):
        return await ENTRIES[entry](keywords["agent"], prompt, deps=keywords["deps"], metadata={"bare": True})

    state_keyword = "deps"

    def with_state(self, func):
        def call(ctx: RunContext, order: str):
            return func(ctx.deps, order)

        async def call_async(ctx: RunContext, order: str):
            return await func(ctx.deps, order)

        made = call_async if inspect.iscoroutinefunction(func) else call
        made.__name__ = func.__name__
        return made

    def final_state(self, native):
        parts = [part for message in native.all_messages() for part in message.parts]
        return [f"{part.part_kind}: {getattr(part, 'content', getattr(part, 'args', None))!r}" for part in parts]


class LazyRoutes(dict):
    """Builds only the agent that is asked for, since each has an HTTP client."""

    def __getitem__(self, route):
        return super().__getitem__(route)()


class Gemini(Responses):
    """Models by name, on the Gemini API."""

    model_names = ("google:gemini-3-pro-preview", "google:gemini-2.5-flash")

    def comparable(self, body):
        """With the ids that the SDK makes up for Gemini's calls numbered, so that they must still pair up."""
        ids = {}
        return re.sub(r"pyd_ai_\w+", lambda found: str(ids.setdefault(found[0], len(ids))), json.dumps(body))


class TestResponses(ConformanceSuite):
    driver = Responses()


@pytest.mark.second_wire
class TestGemini(ConformanceSuite):
    driver = Gemini()
