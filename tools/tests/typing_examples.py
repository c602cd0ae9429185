"""What a type checker makes of the public API. mypy reads this file; nothing runs it."""

from typing import assert_type

import agents
import pydantic

from flyteplugins.agents import openai
from flyteplugins.agents.core import RunResult


class Verdict(pydantic.BaseModel):
    approved: bool


async def outputs() -> None:
    assert_type(await openai.run_agent("Hi", model="m"), str)
    assert_type(await openai.run_agent("Hi", output_type=Verdict), Verdict)
    assert_type(openai.run_agent_sync("Hi", output_type=Verdict), Verdict)
    assert_type(await openai.run_agent_result("Hi", output_type=Verdict), RunResult[Verdict])
    assert_type(openai.tool(len), agents.FunctionTool)
