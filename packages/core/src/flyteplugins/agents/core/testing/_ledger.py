"""The suite's tools. Each reports to the `World` that it is about to act, from whichever process it runs in."""

import asyncio
import json
import os
import socket
from contextvars import ContextVar
from typing import Any

import flyte
import flyte.errors

ADDRESS = "CONFORMANCE_LEDGER_PORT"

# Names the attempt that a tool belongs to. A thread outlives a staged crash, which it would not a real one.
current_attempt: ContextVar[str | None] = ContextVar("conformance_attempt", default=None)

env = flyte.TaskEnvironment("conformance")


def act(tool: str, **args: Any) -> str:
    """Count one execution of a tool. If the world crashes the run here instead, raise."""
    with socket.create_connection(("127.0.0.1", int(os.environ[ADDRESS]))) as connection:
        connection.sendall(_report(tool, args))
        return _receipt(connection.makefile("rb").readline(), tool, args)


async def act_async(tool: str, **args: Any) -> str:
    reader, writer = await asyncio.open_connection("127.0.0.1", int(os.environ[ADDRESS]))
    try:
        writer.write(_report(tool, args))
        return _receipt(await reader.readline(), tool, args)
    finally:
        writer.close()


def _report(tool: str, args: dict[str, Any]) -> bytes:
    ctx = flyte.ctx()
    report = {"tool": tool, "args": args, "pid": os.getpid(), "action": ctx.action.name if ctx else None}
    return json.dumps(report | {"attempt": current_attempt.get()}, default=repr).encode() + b"\n"


def _receipt(line: bytes, tool: str, args: dict[str, Any]) -> str:
    if not line:
        raise flyte.errors.RuntimeSystemError("Crashed", "The run has crashed.")
    return f"{tool} #{int(line)} done: {', '.join(map(str, args.values()))}"


async def lookup(order: str) -> str:
    """Look up an order."""
    return await act_async("lookup", order=order)


def reserve(order: str) -> str:
    """Reserve the money for an order."""
    return act("reserve", order=order)


@env.task
async def refund(order: str) -> str:
    """Refund an order."""
    return await act_async("refund", order=order)


@env.task
def notify(order: str) -> str:
    """Tell the customer about an order."""
    return act("notify", order=order)


TOOLS: list[Any] = [lookup, reserve, refund, notify]
