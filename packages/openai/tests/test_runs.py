import asyncio
import contextlib
import importlib
import subprocess
import sys

import agents
import flyte._observe
import httpx2
import openai
import pytest

from flyteplugins.agents.core import ConfigError, register_instrumentor, unregister_instrumentor
from flyteplugins.agents.core.testing import Reply
from flyteplugins.agents.openai import run_agent


async def test_each_live_turn_is_a_flyte_trace(world):
    class Observer:
        def task_span(self, info, recorder):
            return contextlib.nullcontext()

        def step_span(self, info, recorder):
            traces.append(info)
            return contextlib.nullcontext()

    traces, observer = [], Observer()
    flyte._observe.register_observer(observer)
    try:
        await world.in_task(world.run)
    finally:
        flyte._observe.unregister_observer(observer)
    assert [trace.name.rpartition(".")[2] for trace in traces] == ["model_turn"] * 5
    assert len({trace.action.name for trace in traces}) == 5


async def test_reasoning_survives_with_server_storage_off(world):
    settings = agents.ModelSettings(store=False, response_include=["reasoning.encrypted_content"])
    keywords = {"run_config": agents.RunConfig(model_settings=settings), "run_id": "r"}
    await world.crash(4, world.run(**keywords))
    world.provider.forget()
    await world.run(**keywords)
    reasoning = [item for item in world.provider.answered[-1].body["input"] if item.get("type") == "reasoning"]
    assert [bool(item["encrypted_content"]) for item in reasoning] == [True] * 4
    assert (world.provider.refused, len(world.provider.answered)) == ([], 5)


async def test_prompt_cache_key_holds_across_attempts(world):
    class ToLoopback(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            request.url = httpx2.URL(world.provider.url + request.url.path)
            return await super().handle_async_request(request)

    # The SDK makes up a key only for the official endpoint. The transport keeps every request on loopback.
    http = httpx2.AsyncClient(transport=ToLoopback())
    client = openai.AsyncOpenAI(base_url="https://api.openai.com/v1", http_client=http, max_retries=0)
    keywords = {"model": agents.OpenAIResponsesModel("gpt-5", client), "on_drift": "raise"}
    await world.crash(4, world.run(run_id="first", **keywords))
    await world.run(run_id="first", **keywords)
    await world.run(run_id="second", **keywords)
    keys = [exchange.body["prompt_cache_key"] for exchange in world.provider.answered]
    assert (len(set(keys[:5])), len(set(keys))) == (1, 2)


async def test_named_model_works_on_one_event_loop_after_another(world):
    world.script = lambda _: Reply(text="Hello.")
    for _ in range(3):
        assert await asyncio.to_thread(asyncio.run, run_agent("Hi.", model="gpt-5", durable=False)) == "Hello."
    assert len(world.provider.exchanges) == 3


async def test_instrumentor_can_add_hooks(world):
    class Hooks(agents.RunHooks):
        async def on_tool_start(self, context, agent, tool):
            seen.append(tool.name)

    seen = []
    register_instrumentor("openai", lambda keywords: {**keywords, "hooks": Hooks()})
    try:
        await world.run(run_id="r")
    finally:
        unregister_instrumentor("openai")
    assert seen == world.ran == ["lookup", "reserve", "refund", "notify"]


async def test_providers_conversation_is_refused_by_name(world):
    with pytest.raises(ConfigError, match=r"conversation_id=.*durable=False"):
        await world.run(run_id="r", conversation_id="conv_1")
    assert world.provider.exchanges == []


async def test_session_works_without_recording(world):
    world.script, session = lambda _: Reply(text="Hello."), agents.SQLiteSession("s")
    for prompt in ("One.", "Two."):
        await world.run(prompt, session=session, durable=False)
    assert world.last.prompts == ["One.", "Two."]


@pytest.mark.parametrize(
    "keyword", ["memory_key", "approval_callback", "approval_timeout", "tool_context", "code_mode"]
)
async def test_keyword_of_the_wrong_type_is_refused(world, keyword):
    with pytest.raises(ConfigError, match=keyword):
        await world.run(**{keyword: -1})


def test_import_explains_the_other_products_core():
    code = "import sys; sys.modules['flyteplugins.agents.core.adapter'] = None; import flyteplugins.agents.openai"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "unrelated package from PyPI" in done.stderr


@pytest.mark.parametrize(
    "path", ["agents.usage._response_usage_to_usage", "agents.RunResultStreaming._wait_for_turn_event_consumption"]
)
def test_import_explains_an_sdk_that_lacks_a_private_name(monkeypatch, path):
    monkeypatch.delattr(path)
    name = path.rpartition(".")[2]
    for module in [module for module in sys.modules if module.startswith("flyteplugins.agents.openai")]:
        monkeypatch.delitem(sys.modules, module)
    with pytest.raises(ImportError, match=f"does not work with openai-agents .*{name}.*openai-agents>=0.28,<0.29"):
        importlib.import_module("flyteplugins.agents.openai")
