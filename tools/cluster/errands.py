"""Tasks for the tests of conditions, caches and folders. Each test copies this file into the image of its pods."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flyte

from flyteplugins.agents.core import RunSuspended, ToolError, tool
from flyteplugins.agents.core.testing import _ledger, loopback_only

env = flyte.TaskEnvironment("errands", image="unused")
PROJECT = Path("project")


async def agent(tools: Sequence[Any], **keywords: Any) -> str:
    from flyteplugins.agents.openai import run_agent  # A tool's pod does not need the SDK, which is slow to import.

    with loopback_only():
        return str(await run_agent("Go.", model="gpt-4.1", tools=tools, **keywords))


@tool(requires_approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return await _ledger.act_async("refund", order=order)


@env.task
async def refunds() -> str:
    return await agent([refund])


@env.task
async def refunds_without_waiting(run_id: str) -> str:
    try:
        return await agent([refund], run_id=run_id, on_wait="suspend")
    except RunSuspended as suspended:
        return suspended.waits[0].id


@env.task(cache="auto", retries=2)
async def stock(item: str, complaint: str) -> str:
    """Count an item. The first call of all fails."""
    if (await _ledger.act_async("stock")).startswith("stock #1 "):
        raise ToolError(complaint)
    return f"12 of {item}"


@env.task
async def stocktaking() -> str:
    return await agent([stock])


def append(line: str) -> str:
    """Add a line to the log, and a script that has it."""
    with (PROJECT / "log.txt").open("a") as log:
        log.write(f"{line}\n")
    (PROJECT / "bin").mkdir(exist_ok=True)
    (script := PROJECT / "bin" / line).write_text(f"echo {line}")
    script.chmod(0o755)
    return _ledger.act("append", line=line)


@env.task
async def coding() -> dict[str, str]:
    """Return each file of the agent's folder. An executable file has a star after its name."""
    await agent([append], folder=PROJECT)
    files = [file for file in PROJECT.rglob("*") if file.is_file()]  # noqa: ASYNC240
    return {f"{file.relative_to(PROJECT)}{'*' * os.access(file, os.X_OK)}": file.read_text() for file in files}
