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
from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, Message

from flyteplugins.agents.core.adapter import Json, private_names

with private_names("claude-agent-sdk", adapter="claude") as require:
    from claude_agent_sdk._internal.message_parser import parse_message
    from claude_agent_sdk._internal.permissions import configure_can_use_tool
    from claude_agent_sdk._internal.session_resume import apply_materialized_options, materialize_resume_session
    from claude_agent_sdk._internal.session_store_validation import validate_session_store_options
    from claude_agent_sdk._internal.transport.subprocess_cli import SubprocessCLITransport

    require(SubprocessCLITransport, "_process")

__all__ = ["Control", "client", "parse_message", "query", "validate_session_store_options", "with_session_on_disk"]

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
    """Our own line to the CLI, beside the SDK's.

    Attributes:
        frames: The CLI's output before the SDK has parsed it, without the control protocol.
        denies_prompts: The CLI asks for permissions, but the user has no `can_use_tool` to grant any.
    """

    def __init__(self) -> None:
        self.transport: SubprocessCLITransport | None = None
        self.frames = asyncio.Queue[Json]()
        self.denies_prompts = False
        self._replies: dict[str, asyncio.Future[Json]] = {}

    async def send(self, request: Json) -> str | None:
        """Send a control request, and return the CLI's error if it refuses."""
        reply = self._replies[name := uuid.uuid4().hex] = asyncio.get_running_loop().create_future()
        await self._write({"type": "control_request", "request_id": name, "request": request})
        error: str | None = (await reply).get("error")
        return error

    async def end_input(self) -> None:
        """Let the CLI exit once it has nothing left to do."""
        assert self.transport is not None
        await self.transport.end_input()

    async def take(self, message: Json) -> bool:
        """Look at a line of the CLI's output, and return whether the SDK is not to get it."""
        kind = message.get("type", "")
        if kind == "control_response" and (reply := self._replies.pop(message["response"].get("request_id"), None)):
            if not reply.done():
                reply.set_result(message["response"])
            return True
        if kind == "control_request" and self.denies_prompts and message["request"]["subtype"] == "can_use_tool":
            tool = message["request"]["tool_name"]
            text = f"Claude requested permissions to use {tool}, but you haven't granted it yet."
            response = {"subtype": "success", "request_id": message["request_id"]}
            await self._write(
                {"type": "control_response", "response": response | {"response": {"behavior": "deny", "message": text}}}
            )
            return True
        if kind and not kind.startswith("control_"):
            self.frames.put_nowait(message)
        return False

    async def _write(self, message: Json) -> None:
        assert self.transport is not None
        await self.transport.write(json.dumps(message) + "\n")


async def with_session_on_disk(stack: contextlib.AsyncExitStack, options: ClaudeAgentOptions) -> ClaudeAgentOptions:
    """Return options for a CLI that resumes a session from `session_store`. It lies on disk until `stack` closes."""
    if session := await materialize_resume_session(options):
        stack.push_async_callback(session.cleanup)
        return apply_materialized_options(options, session)
    return options


async def query(
    control: Control, *, prompt: str | AsyncIterable[Json], options: ClaudeAgentOptions
) -> AsyncIterator[Message]:
    """The SDK's `query`, with a CLI that ends as soon as the query is cancelled or this process dies."""
    async with _transport(control, options) as (transport, options):
        async for message in claude_agent_sdk.query(prompt=prompt, options=options, transport=transport):
            yield message


@contextlib.asynccontextmanager
async def client(control: Control, options: ClaudeAgentOptions) -> AsyncIterator[ClaudeSDKClient]:
    """The SDK's connected client, with a CLI that ends with the block or with this process."""
    async with _transport(control, options) as (transport, options), ClaudeSDKClient(options, transport) as connected:
        yield connected


@contextlib.asynccontextmanager
async def _transport(
    control: Control, options: ClaudeAgentOptions
) -> AsyncIterator[tuple[SubprocessCLITransport, ClaudeAgentOptions]]:
    async with contextlib.AsyncExitStack() as stack:
        # The SDK takes these two steps only for a transport of its own.
        options = await with_session_on_disk(stack, options)
        transport = control.transport = _WatchedTransport("", configure_can_use_tool(options))
        transport.control = control
        stack.push_async_callback(transport.close)
        yield transport, options


class _WatchedTransport(SubprocessCLITransport):
    control: Control
    _watchdog: subprocess.Popen[bytes] | None = None

    async def read_messages(self) -> AsyncIterator[dict[str, Json]]:
        async for message in super().read_messages():
            if not await self.control.take(message):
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
