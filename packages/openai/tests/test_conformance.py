import asyncio
import base64
import contextlib
import inspect

import agents
import agents.mcp
import openai
import pytest
from openai.types.responses import ResponseOutputMessage

from flyteplugins.agents import openai as adapter
from flyteplugins.agents.core.testing import Call, ConformanceSuite, Driver


def new_client():
    # The default pool closes itself after the collector has freed its socket, and can hang that number's next owner.
    return openai.AsyncOpenAI(max_retries=0, http_client=openai.DefaultAsyncHttpx2Client())


spare_loops = []  # A client stays bound to its first loop, so one call after another must get the same.


async def in_thread(run_sync):
    """A staged crash is a cancellation, which no thread can see. This passes it on to the run, as Ctrl-C would."""
    loop = spare_loops.pop() if spare_loops else asyncio.new_event_loop()
    has_ended = False

    def call():
        asyncio.set_event_loop(loop)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                return run_sync()
        finally:
            asyncio.set_event_loop(None)

    def press_ctrl_c():
        if not has_ended:
            raise KeyboardInterrupt

    thread = asyncio.ensure_future(asyncio.to_thread(call))
    try:
        return await asyncio.shield(thread)
    except asyncio.CancelledError:
        loop.call_soon_threadsafe(press_ctrl_c)
        await asyncio.gather(thread, return_exceptions=True)
        raise
    finally:
        has_ended = True
        spare_loops.append(loop)


async def through(entry, agent, input, runner=adapter.Runner, **keywords):
    """Run an agent to its end, through one of a `Runner`'s methods."""
    if entry == "Runner.run":
        return await runner.run(agent, input, **keywords)
    if entry == "Runner.run_sync":
        return await in_thread(lambda: runner.run_sync(agent, input, **keywords))
    result = runner.run_streamed(agent, input, **keywords)
    async for _ in result.stream_events():
        pass
    return result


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

    def with_error_hooks(self, func, on_error):
        made = agents.function_tool(func, failure_error_function=lambda _, error: str(on_error(error)))
        return {"agent": self.agent("a", tools=[made])}

    def plain_models(self, answer):
        async def get_response(self, *args, **kwargs):
            text = {"type": "output_text", "text": answer, "annotations": []}
            message = ResponseOutputMessage(
                id="1", type="message", role="assistant", status="completed", content=[text]
            )
            return agents.ModelResponse([message], agents.Usage(), None)

        def raises(self, *args, **kwargs):
            raise NotImplementedError

        async def is_no_generator(self, *args, **kwargs): ...

        async def yields_nothing(self, *args, **kwargs):
            for event in ():
                yield event

        own = {"get_response": get_response}
        stubs = (raises, is_no_generator, yields_nothing)
        models = {
            stub.__name__: type(stub.__name__, (agents.Model,), {**own, "stream_response": stub})() for stub in stubs
        }
        return {**models, "subclass": type("Own", (agents.OpenAIResponsesModel,), own)("gpt-5", new_client())}

    def time_limit(self, seconds):
        return {"timeout": seconds}, {}

    def user_context(self):
        return {"context": object()}

    state_keyword = "context"

    def with_state(self, func):
        def call(wrapper: agents.RunContextWrapper, order: str):
            return func(wrapper.context, order)

        async def call_async(wrapper: agents.RunContextWrapper, order: str):
            return await func(wrapper.context, order)

        made = call_async if inspect.iscoroutinefunction(func) else call
        made.__name__ = func.__name__
        return made

    def media_input(self, text, *, png, pdf):
        image, file = (base64.b64encode(content).decode() for content in (png, pdf))
        content = [
            {"type": "input_text", "text": text},
            {"type": "input_image", "image_url": f"data:image/png;base64,{image}", "detail": "auto"},
            {"type": "input_file", "filename": "invoice.pdf", "file_data": f"data:application/pdf;base64,{file}"},
        ]
        return [{"role": "user", "content": content}]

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
        return {"agent": self.generated_agent(agent), "context": agent.context}

    def generated_agent(self, agent):
        class Observer(agents.AgentHooks):
            async def on_tool_end(self, context, _, tool, result):
                arguments[context.tool_call_id] = context.tool_arguments
                agent.observe(context.tool_arguments, result)

        @agents.tool_input_guardrail
        def block(data):
            verdict = agents.ToolGuardrailFunctionOutput
            return verdict.reject_content("Blocked.") if agent.blocks(data.context.tool_arguments) else verdict.allow()

        @agents.tool_output_guardrail
        def rewrite(data):
            verdict, wanted = agents.ToolGuardrailFunctionOutput, agent.rewrites(data.context.tool_arguments)
            return verdict.reject_content(f"Checked: {data.output}") if wanted else verdict.allow()

        def stop(context, results):
            outputs = [item.output for item in results if agent.stops(arguments.get(item.run_item.raw_item["call_id"]))]
            return agents.ToolsToFinalOutputResult(bool(outputs), outputs)

        def guardrail(what):
            return lambda context, _, value: agents.GuardrailFunctionOutput(None, agent.rejects(what, value))

        def tool(func):
            options = {"tool_input_guardrails": [block], "tool_output_guardrails": [rewrite]} if agent.has_hooks else {}
            return agents.function_tool(func, is_enabled=lambda *_: agent.offers(func.__name__), **options)

        arguments = {}
        options = {"tools": [*map(tool, agent.tools)], "output_type": agent.output_type}
        if agent.specialist:
            options["tools"].append(self.generated_agent(agent.specialist).as_tool("specialist", "Ask for help."))
        if agent.has_hooks:
            options |= {"hooks": Observer(), "tool_use_behavior": stop}
        if agent.has_guardrails:
            # A guardrail that runs beside the first request races with it, in the bare SDK too.
            options["input_guardrails"] = [agents.InputGuardrail(guardrail("input"), run_in_parallel=False)]
            options["output_guardrails"] = [agents.OutputGuardrail(guardrail("output"))]
        return self.agent(agent.name, instructions=agent.instructions, **options)

    async def run_bare(self, prompt, keywords):
        result = await agents.Runner.run(keywords["agent"], prompt, context=keywords["context"])
        return result.final_output, result

    entries = ("Runner.run", "Runner.run_sync", "Runner.run_streamed")

    async def run_through(self, entry, prompt, keywords):
        keywords = dict(keywords)
        result = await through(entry, keywords.pop("agent"), prompt, **keywords)
        return result.final_output, result

    async def run_bare_through(self, entry, prompt, keywords):
        result = await through(entry, keywords["agent"], prompt, agents.Runner, context=keywords["context"])
        return result.final_output, result

    def final_state(self, native):
        outputs = [repr(item.output) for item in native.new_items if isinstance(item, agents.ToolCallOutputItem)]
        return {"history": native.to_input_list(), "outputs": outputs, "agent": native.last_agent.name}

    def comparable_to_bare(self, body):
        """The SDK draws a new prompt cache key for each run. The adapter keeps one for all attempts."""
        return {**body, "prompt_cache_key": "prompt_cache_key" in body}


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
