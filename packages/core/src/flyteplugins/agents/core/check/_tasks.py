"""What the check runs in pods: an agent whose model follows a script, and tools that kill their own pods.

A copy of this file is deployed as a user's own code would be, so its imports are absolute.
"""

import asyncio
import os
import uuid
from collections import Counter
from typing import Any

import flyte
from flyte.ai.agents import LLMMessage

from flyteplugins.agents.core import Agent
from flyteplugins.agents.core._journal.bucket import Bucket
from flyteplugins.agents.core._journal.choice import VARIABLE
from flyteplugins.agents.core.native import run_agent, tool

IMAGE = "flyte-agents-check"
ANSWER = "Done."
# For each scenario, the tools that the model calls in each turn. In one more turn, it answers.
SCRIPTS = {
    "lost-parent": [["look_up", "reserve"], ["die_once"]],
    "lost-child": [["pay_and_die"]],
    "approval": [["look_up"], ["refund"]],
    "cancel": [["linger"]],
}
# Kubernetes reports this for a container that got SIGKILL, and Flyte takes it for a lost pod. A container's first
# process cannot send itself that signal.
_KILLED = 137
_LONGEST_LINGER_SECONDS = 3600

env = flyte.TaskEnvironment("flyte_agents_check", image=flyte.Image.from_ref_name(IMAGE))


async def executions(scenario: str) -> Counter[str]:
    """How often each turn and each tool has really run. This is counted beside the journal, not read from it."""
    names = await Bucket(os.environ[VARIABLE]).names(f"executions/{scenario}")
    return Counter(name.partition(".")[0] for name in names)


async def count(scenario: str, step: str) -> None:
    await Bucket(os.environ[VARIABLE]).create(f"executions/{scenario}/{step}.{uuid.uuid4().hex}", step.encode())


async def look_up(scenario: str) -> str:
    """Stand for a tool that runs in the agent's pod."""
    await count(scenario, "look_up")
    return "Found."


@env.task
async def reserve(scenario: str) -> str:
    """Stand for a tool that has a pod of its own."""
    await count(scenario, "reserve")
    return "Reserved."


async def die_once(scenario: str) -> str:
    """Kill the agent's pod, the first time."""
    await count(scenario, "die_once")
    if (await executions(scenario))["die_once"] == 1:
        os._exit(_KILLED)
    return "Alive."


@env.task
async def pay_and_die(scenario: str) -> str:
    """Act, and lose the pod before the result is reported. A second execution survives, so that it is noticed."""
    await count(scenario, "pay_and_die")
    if (await executions(scenario))["pay_and_die"] == 1:
        os._exit(_KILLED)
    return "Paid again."


async def refund(scenario: str) -> str:
    """Stand for a tool that needs approval."""
    await count(scenario, "refund")
    return "Refunded."


@env.task
async def linger(scenario: str) -> str:
    """Give a sign of life each second, until the pod is stopped."""
    for _ in range(_LONGEST_LINGER_SECONDS):
        await count(scenario, "linger")
        await asyncio.sleep(1)
    return "Never stopped."


async def _scripted(model: str, system: str, messages: list[dict[str, Any]], tools: object) -> LLMMessage:
    scenario, turn = messages[0]["content"], sum(message["role"] == "assistant" for message in messages)
    await count(scenario, f"turn-{turn + 1}")
    if turn >= len(SCRIPTS[scenario]):
        return LLMMessage(content=ANSWER)
    calls = [{"name": name, "arguments": {"scenario": scenario}} for name in SCRIPTS[scenario][turn]]
    return LLMMessage(content="", tool_calls=calls)


@env.task(retries=1)  # For a backend that takes a lost pod for the task's own failure.
async def agent(scenario: str) -> str:
    unsafe, gated = tool(pay_and_die, retry_safe=False), tool(refund, requires_approval=True)
    tools = [look_up, reserve, die_once, unsafe, gated, linger]
    return str(await run_agent(scenario, agent=Agent(name="check", model="script", call_llm=_scripted, tools=tools)))
