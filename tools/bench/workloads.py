"""One job under each SDK and engine. A turn is an instant model's call of a tool, and that tool's 1 KB result."""

import asyncio
import base64
import functools
import json
import os
import sqlite3
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias
from unittest import mock

# Takes the number of turns and the run's id. The id of a finished run replays it.
Job: TypeAlias = Callable[[int, str], Awaitable[object]]
DONE = "Done."
at_each_turn: list[Callable[[], None]] = []


async def page(number: int) -> str:
    """Read a page."""
    for call in at_each_turn:
        call()
    return base64.b64encode(os.urandom(768)).decode()


def other_tools() -> list[Callable[..., Any]]:
    """The tools that are on offer beside `page`, and that the model never calls."""

    def named(number: int) -> Callable[..., Any]:
        async def search(query: str, limit: int = 10, tags: list[str] | None = None) -> str:
            """Search one of the company's archives, and return the best matches as text."""
            return query

        search.__name__ = search.__qualname__ = f"search_{number}"
        return search

    return [named(number) for number in range(1, int(os.environ.get("BENCH_TOOLS", "1")))]


def call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def pydantic_agent(*capabilities: Any, tool: Callable[..., Any] = page) -> Any:
    from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    async def answer(messages: Any, _: object) -> ModelResponse:
        done, turns = len(messages) // 2, int(messages[0].parts[0].content)
        part = ToolCallPart("page", {"number": done}, call_id()) if done < turns else TextPart(DONE)
        return ModelResponse([part], usage=RequestUsage(input_tokens=100, output_tokens=10))

    return Agent(FunctionModel(answer), name="reader", tools=[tool, *other_tools()], capabilities=capabilities)


async def run_pydantic(agent: Any, turns: int) -> str:
    from pydantic_ai import UsageLimits

    return str((await agent.run(str(turns), usage_limits=UsageLimits(request_limit=turns + 1))).output)


async def pydanticai(durable: bool) -> Job:
    agent = pydantic_agent()
    return _ours("pydanticai", agent=agent) if durable else lambda turns, _: run_pydantic(agent, turns)


async def in_task(durable: bool) -> Job:
    """Pydantic AI inside a local Flyte task, where each turn is also a trace and the run has a report."""
    import flyte

    job = await pydanticai(durable)

    @flyte.TaskEnvironment("bench").task(report=True)
    async def read(turns: int, run_id: str) -> str:
        return str(await job(turns, run_id))

    async def run(turns: int, run_id: str) -> object:
        runner = flyte.with_runcontext(mode="local", raw_data_path=str(Path.cwd() / "raw"))
        finished: Any = await runner.run.aio(read, turns, run_id)
        return finished.outputs()[0]

    await flyte.init.aio()
    return run


async def without_writes(durable: bool) -> Job:
    """For the profile: our engine, with the journal's writes taken out."""
    mock.patch("flyteplugins.agents.core._journal.sqlite._SqliteLog._write", lambda *_: None).start()  # noqa: PT008
    return await pydanticai(durable)


async def without_traces(durable: bool) -> Job:
    """For the profile: our engine in a task, with `flyte.trace` taken out."""
    mock.patch("flyte.trace", lambda step: step).start()
    return await in_task(durable)


async def idle_engine(_: bool) -> Job:
    """Pydantic AI's durability API with an engine that records nothing: what any engine on it pays."""
    return _engine(None)


async def least_engine(_: bool) -> Job:
    """The least that keeps each step: its JSON goes into one table, and is synced off the event loop.

    It has no replay, no drift check, no record of a call's start and no owner for a run.
    """
    db = sqlite3.connect("data/least.db", isolation_level=None, check_same_thread=False)
    db.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 128; CREATE TABLE steps (x)"
    )
    thread = ThreadPoolExecutor(1)

    def record(result: object) -> Awaitable[object]:
        insert = functools.partial(db.execute, "INSERT INTO steps VALUES (?)", [json.dumps(result)])
        return asyncio.get_running_loop().run_in_executor(thread, insert)

    return _engine(record)


def _engine(record: Callable[[object], Awaitable[object]] | None) -> Job:
    from pydantic_ai import durable_exec as api

    class Backend(api.JournalCallableOperationBackend[None]):
        async def execute(self, *, body: Callable[[], Awaitable[object]], **_: Any) -> object:
            result = await body()
            if record:
                await record(result)
            return result

    class Engine(api.BaseDurabilityCapability[Any]):
        engine_spec = api.DurabilityEngineSpec(
            engine_name="Bench", durable_unit_noun="step", durable_container_noun="run", codec=api.JSON_CODEC
        )
        in_durable_context = True

        def get_durable_operation_backend(self) -> Backend:
            config = api.RoleBasedOperationConfig[None](model=None, event=None, capability=None, tool=None)
            return Backend(agent_name="reader", config=config)

    agent = pydantic_agent(Engine())
    return lambda turns, _: run_pydantic(agent, turns)


async def dbos(_: bool) -> Job:
    from dbos import DBOS, SetWorkflowID
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(config={"name": "bench", "system_database_url": "sqlite:///data/dbos.sqlite", "log_level": "ERROR"})
    agent = pydantic_agent(DBOSDurability(), tool=DBOS.step()(page))

    @DBOS.workflow()
    async def read(turns: int) -> str:
        return await run_pydantic(agent, turns)

    async def job(turns: int, run_id: str) -> str:
        with SetWorkflowID(run_id):
            return str(await read(turns))

    DBOS.launch()
    return job


async def our_queue(_: bool) -> Job:
    from . import queues

    return await queues.ours()


async def dbos_queue(_: bool) -> Job:
    from . import queues

    return await queues.dbos()


async def temporal(_: bool) -> Job:
    from .temporal import start

    return await start()


async def openai(durable: bool) -> Job:
    import agents
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

    class Instant(agents.Model):
        async def get_response(self, system_instructions: Any, input: Any, *_: Any, **__: Any) -> agents.ModelResponse:
            item: Any
            if (done := len(input) // 2) < int(input[0]["content"]):
                arguments = f'{{"number":{done}}}'
                item = ResponseFunctionToolCall(
                    type="function_call", call_id=call_id(), name="page", arguments=arguments
                )
            else:
                text = ResponseOutputText(type="output_text", text=DONE, annotations=[])
                item = ResponseOutputMessage(
                    type="message", id="m", role="assistant", status="completed", content=[text]
                )
            return agents.ModelResponse([item], agents.Usage(requests=1, input_tokens=100, output_tokens=10), None)

        def stream_response(self, *_: Any, **__: Any) -> Any:
            raise NotImplementedError

    async def bare(turns: int, _: str) -> object:
        return (await agents.Runner.run(agent, str(turns), max_turns=turns + 1)).final_output

    agent = agents.Agent("reader", model=Instant(), tools=[agents.function_tool(page)])
    return _ours("openai", agent=agent) if durable else bare


async def adk(durable: bool) -> Job:
    from google.adk.agents import LlmAgent, RunConfig
    from google.adk.models import BaseLlm
    from google.adk.models.llm_response import LlmResponse
    from google.adk.runners import InMemoryRunner
    from google.genai import types

    class Instant(BaseLlm):
        async def generate_content_async(self, llm_request: Any, stream: bool = False) -> AsyncGenerator[Any, None]:
            done, turns = len(llm_request.contents) // 2, int(llm_request.contents[0].parts[0].text)
            part = types.Part.from_function_call(name="page", args={"number": done})
            content = types.Content(role="model", parts=[part if done < turns else types.Part(text=DONE)])
            usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=100, candidates_token_count=10)
            yield LlmResponse(content=content, usage_metadata=usage)

    async def bare(turns: int, _: str) -> object:
        config = RunConfig(max_llm_calls=turns + 1)
        events: Any = await InMemoryRunner(agent).run_debug(str(turns), run_config=config, quiet=True)
        return events[-1].content.parts[0].text

    agent = LlmAgent(name="reader", model=Instant(model="instant"), tools=[page])
    return _ours("adk", agent=agent) if durable else bare


async def claude(durable: bool) -> Job:
    """Its loop is in the CLI, so the model is the scripted provider in the process that runs the benchmark."""
    import claude_agent_sdk as sdk

    @sdk.tool("page", "Read a page.", {"number": int})
    async def served(args: Any) -> dict[str, Any]:
        return {"content": [{"type": "text", "text": await page(**args)}]}

    async def bare(turns: int, _: str) -> object:
        messages: list[Any] = [message async for message in sdk.query(prompt=str(turns), options=options)]
        return messages[-1].result

    servers: Any = {"own": sdk.create_sdk_mcp_server("own", tools=[served])}
    options = sdk.ClaudeAgentOptions(
        model="claude-sonnet-4-6", tools=[], mcp_servers=servers, allowed_tools=["mcp__own"], setting_sources=[]
    )
    return _ours("claude", options=options) if durable else bare


async def core(durable: bool) -> Job:
    """No SDK, and a loop that keeps nothing: whatever grows here is ours."""
    from flyteplugins.agents.core.adapter import Answer, Call, Outcome, Prompt, RunOptions, open_run

    async def ask(number: int) -> Answer:
        return Answer(payload=None, calls=[Call(call_id(), "page", {"number": number})])

    async def read(number: int) -> Outcome:
        return Outcome(value=await page(number))

    async def bare(turns: int, _: str) -> str:
        for number in range(turns):
            await ask(number), await read(number)
        return DONE

    async def ours(turns: int, run_id: str) -> str:
        async with open_run(sdk="bench", name="reader", input=turns, options=RunOptions(run_id=run_id)) as run:
            for number in range(turns):
                answer = await run.branch().turn(Prompt(model="instant"), functools.partial(ask, number))
                await run.branch().call(answer.calls[0], functools.partial(read, number))
            return run.finish(DONE, None).output

    return ours if durable else bare


def _ours(package: str, **keywords: Any) -> Job:
    run_agent = __import__(f"flyteplugins.agents.{package}", fromlist=["run_agent"]).run_agent
    return lambda turns, run_id: run_agent(str(turns), run_id=run_id, max_turns=turns + 1, **keywords)
