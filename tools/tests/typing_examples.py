"""What a type checker makes of the public API. mypy reads this file; nothing runs it.

Each `type: ignore` marks a call that mypy must reject: in strict mode, an ignore that is not needed is an error.
"""

from typing import Any, assert_type

import agents
import claude_agent_sdk
import pydantic
import pydantic_ai
from google.adk.agents import LlmAgent

from flyteplugins.agents import adk, claude, openai, pydanticai
from flyteplugins.agents.core import Agent, RunResult, S, fan_out, native


class Verdict(pydantic.BaseModel):
    approved: bool


async def openai_calls() -> None:
    assert_type(await openai.run_agent("x", model="m", previous_response_id="r"), str)
    assert_type(await openai.run_agent("x", output_type=Verdict, on_drift="rerun"), Verdict)
    assert_type(await openai.run_agent("x", agent=agents.Agent("a")), Any)
    assert_type(openai.run_agent_sync("x", output_type=Verdict), Verdict)
    assert_type(await openai.run_agent_result("x", output_type=Verdict), RunResult[Verdict])
    openai.tool(len, retry_safe=False, timeout=1)

    await openai.run_agent("x", runid="a")  # type: ignore[call-overload]
    await openai.run_agent("x", on_drift="nope")  # type: ignore[call-overload]
    await openai.run_agent("x", session="s")  # type: ignore[call-overload]
    openai.run_agent_sync("x", runid="a")  # type: ignore[call-overload]
    await openai.run_agent_result("x", runid="a")  # type: ignore[call-overload]
    openai.stream_agent("x", runid="a")  # type: ignore[call-arg]
    openai.tool(len, timeout="1")  # type: ignore[call-overload]


async def claude_calls() -> None:
    assert_type(await claude.run_agent("x", model="m", permission_mode="plan"), str)
    assert_type(await claude.run_agent("x", output_type=Verdict, on_drift="rerun"), Verdict)
    assert_type(await claude.run_agent("x", agent=claude_agent_sdk.ClaudeAgentOptions()), Any)
    assert_type(claude.run_agent_sync("x", output_type=Verdict), Verdict)
    assert_type(await claude.run_agent_result("x", output_type=Verdict), RunResult[Verdict])
    claude.tool(len, retry_safe=False, annotations=None)

    await claude.run_agent("x", runid="a")  # type: ignore[call-overload]
    await claude.run_agent("x", on_drift="nope")  # type: ignore[call-overload]
    await claude.run_agent("x", permission_mode="nope")  # type: ignore[call-overload]
    claude.run_agent_sync("x", runid="a")  # type: ignore[call-overload]
    await claude.run_agent_result("x", runid="a")  # type: ignore[call-overload]
    claude.stream_agent("x", runid="a")  # type: ignore[call-arg]
    claude.tool(len, timeout=1)  # type: ignore[call-overload]


async def pydanticai_calls() -> None:
    assert_type(await pydanticai.run_agent("x", model="m", deps=1, retries=2), str)
    assert_type(await pydanticai.run_agent("x", output_type=Verdict, on_drift="rerun"), Verdict)
    assert_type(await pydanticai.run_agent("x", agent=pydantic_ai.Agent("test")), Any)
    assert_type(pydanticai.run_agent_sync("x", output_type=Verdict), Verdict)
    assert_type(await pydanticai.run_agent_result("x", output_type=Verdict), RunResult[Verdict])
    pydanticai.tool(len, retry_safe=False, max_retries=2)

    await pydanticai.run_agent("x", runid="a")  # type: ignore[call-overload]
    await pydanticai.run_agent("x", on_drift="nope")  # type: ignore[call-overload]
    await pydanticai.run_agent("x", usage_limits=3)  # type: ignore[call-overload]
    pydanticai.run_agent_sync("x", runid="a")  # type: ignore[call-overload]
    await pydanticai.run_agent_result("x", runid="a")  # type: ignore[call-overload]
    pydanticai.stream_agent("x", runid="a")  # type: ignore[call-arg]
    pydanticai.tool(len, max_retries="2")  # type: ignore[call-overload]


async def adk_calls() -> None:
    assert_type(await adk.run_agent("x", model="m", user_id="ann"), str)
    assert_type(await adk.run_agent("x", output_type=Verdict, on_drift="rerun"), Verdict)
    assert_type(await adk.run_agent("x", agent=LlmAgent(name="a")), Any)
    assert_type(adk.run_agent_sync("x", output_type=Verdict), Verdict)
    assert_type(await adk.run_agent_result("x", output_type=Verdict), RunResult[Verdict])
    adk.tool(len, retry_safe=False, is_long_running=True)

    await adk.run_agent("x", runid="a")  # type: ignore[call-overload]
    await adk.run_agent("x", on_drift="nope")  # type: ignore[call-overload]
    await adk.run_agent("x", session_id=1)  # type: ignore[call-overload]
    adk.run_agent_sync("x", runid="a")  # type: ignore[call-overload]
    await adk.run_agent_result("x", runid="a")  # type: ignore[call-overload]
    adk.stream_agent("x", runid="a")  # type: ignore[call-arg]
    adk.tool(len, is_long_running="yes")  # type: ignore[call-overload]


async def native_calls() -> None:
    assert_type(await native.run_agent("x", model="m", memory=[]), str)
    assert_type(await native.run_agent("x", output_type=Verdict, on_drift="rerun"), Verdict)
    assert_type(await native.run_agent("x", agent=Agent()), Any)
    assert_type(native.run_agent_sync("x", output_type=Verdict), Verdict)
    assert_type(await native.run_agent_result("x", output_type=Verdict), RunResult[Verdict])
    native.tool(len, retry_safe=False, name="n")

    await native.run_agent("x", runid="a")  # type: ignore[call-overload]
    await native.run_agent("x", on_drift="nope")  # type: ignore[call-overload]
    await native.run_agent("x", memory=1)  # type: ignore[call-overload]
    native.run_agent_sync("x", runid="a")  # type: ignore[call-overload]
    await native.run_agent_result("x", runid="a")  # type: ignore[call-overload]
    native.stream_agent("x", runid="a")  # type: ignore[call-arg]
    native.tool(len, nmae="n")  # type: ignore[call-overload]


async def other_calls() -> None:
    assert_type(openai.tool(len), agents.FunctionTool)
    await fan_out(len, [1], run_id="r")
    await S.identity().run("x", state={}, memory_key="ann")
    assert_type(Agent().run("x", [], run_id="r").summary, str)
    pydanticai.FlyteDurability(on_drift="raise")

    await fan_out(len, [1], memory_key="ann")  # type: ignore[call-arg]
    await S.identity().run("x", on_drift="nope")  # type: ignore[arg-type]
    S.identity().stream("x", runid="a")  # type: ignore[call-arg]
    Agent().run("x", runid="a")  # type: ignore[call-arg]
    await Agent().run.aio("x", on_drift="nope")  # type: ignore[arg-type]
    pydanticai.FlyteDurability(on_drift="nope")  # type: ignore[arg-type]
