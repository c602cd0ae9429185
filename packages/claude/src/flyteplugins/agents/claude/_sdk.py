"""Every use of the SDK's private API. We need its transport, which alone has access to the CLI's process."""

import asyncio
import contextlib
import json
import os
import subprocess
import uuid
import weakref
from collections.abc import AsyncIterable, AsyncIterator
from typing import IO, Any

import claude_agent_sdk
from claude_agent_sdk import ClaudeAgentOptions, Message
from claude_agent_sdk._internal.permissions import configure_can_use_tool
from claude_agent_sdk._internal.session_resume import apply_materialized_options, materialize_resume_session
from claude_agent_sdk._internal.transport.subprocess_cli import SubprocessCLITransport

from flyteplugins.agents.core.adapter import Json

# Waits on a pipe that closes when this process dies. It sends SIGTERM first, so that the CLI ends its own children.
_WATCHDOG = """
read -r _
kill -TERM "$1" || exit
for _ in 1 2 3 4 5; do sleep 1; kill -0 "$1" || exit; done
kill -KILL "$1"
"""
# The CLI and its watchdog end when these pipes close, so a forked worker must not hold them open.
_pipes = weakref.WeakSet[IO[bytes]]()


def _let_go_of_pipes() -> None:
    for pipe in [pipe for pipe in _pipes if not pipe.closed]:
        with open(os.devnull, "wb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), pipe.fileno(), inheritable=False)


os.register_at_fork(after_in_child=_let_go_of_pipes)


class Control:
    """Sends control requests to the CLI of a `query`. The SDK has that only for its interactive client."""

    def __init__(self) -> None:
        self.transport: SubprocessCLITransport | None = None
        self._replies: dict[str, asyncio.Future[Json]] = {}

    async def send(self, request: Json) -> str | None:
        """Return the CLI's error, if it refuses the request."""
        assert self.transport is not None
        reply = self._replies[name := uuid.uuid4().hex] = asyncio.get_running_loop().create_future()
        await self.transport.write(
            json.dumps({"type": "control_request", "request_id": name, "request": request}) + "\n"
        )
        error: str | None = (await reply).get("error")
        return error

    def take(self, message: Json) -> bool:
        """Take a message from the CLI, if it is the reply to one of these requests."""
        response = message["response"] if message.get("type") == "control_response" else {}
        if (reply := self._replies.pop(response.get("request_id", ""), None)) and not reply.done():
            reply.set_result(response)
        return reply is not None


async def query(
    control: Control, *, prompt: str | AsyncIterable[Json], options: ClaudeAgentOptions
) -> AsyncIterator[Message]:
    """The SDK's `query`, with a CLI that ends as soon as the query is cancelled or this process dies."""
    async with contextlib.AsyncExitStack() as stack:
        # The SDK takes these two steps only for a transport of its own.
        if session := await materialize_resume_session(options):
            stack.push_async_callback(session.cleanup)
            options = apply_materialized_options(options, session)
        transport = control.transport = _WatchedTransport(prompt, configure_can_use_tool(options))
        transport.control = control
        stack.push_async_callback(transport.close)
        async for message in claude_agent_sdk.query(prompt=prompt, options=options, transport=transport):
            yield message


class _WatchedTransport(SubprocessCLITransport):
    control: Control
    _watchdog: subprocess.Popen[bytes] | None = None

    async def read_messages(self) -> AsyncIterator[dict[str, Json]]:
        async for message in super().read_messages():
            if not self.control.take(message):
                yield message

    async def connect(self) -> None:
        await super().connect()
        if self._process:
            self._watchdog = _watch(self._process.pid)
            process: Any = self._process
            _pipes.update(filter(None, [self._watchdog.stdin, process._process.stdin.get_extra_info("pipe")]))

    async def close(self) -> None:
        # The SDK would close the CLI's input and let it work on for five seconds.
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.terminate()
        try:
            await super().close()
        finally:
            watchdog, self._watchdog = self._watchdog, None
            if watchdog:
                with watchdog:
                    watchdog.kill()


def _watch(pid: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, "claude-watchdog", str(pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
