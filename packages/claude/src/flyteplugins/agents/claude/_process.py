"""Run the CLI until it has answered its prompts, or until something must end the attempt."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import claude_agent_sdk as sdk

from flyteplugins.agents.core.adapter import Json

from . import _sdk
from ._errors import classify_error
from ._prompts import Prompts
from ._responses import is_interrupted
from ._session import SDK, Session


async def run_cli(
    session: Session,
    prompt: str | list[Json] | Prompts,
    options: sdk.ClaudeAgentOptions,
    handle: Callable[[Json], Awaitable[None]],
) -> None:
    """Pass each line of the CLI's output to `handle`.

    Raises:
        ProcessError: The CLI failed, or its last response did.
    """
    frames, results = session.control.frames, list[sdk.ResultMessage]()

    async def handle_frames() -> None:
        async with session.ending_on_error():
            while True:
                await handle(await frames.get())
                frames.task_done()

    async def read() -> None:
        try:
            async for message in _messages(session, prompt, options):
                results.extend([message] if isinstance(message, sdk.ResultMessage) else [])
        except sdk.ProcessError as error:
            await frames.join()
            # The CLI also exits with an error if its last response was interrupted.
            if not (isinstance(error, sdk.ResultError) and _program_interrupted(prompt, results)):
                raise
        await frames.join()
        if not results:
            raise sdk.ProcessError("Claude Code ended without a result")
        if (result := results[-1]).is_error and not _program_interrupted(prompt, results):
            raise sdk.ResultError(
                f"Claude Code returned an error result: {result.errors or result.result}", vars(result)
            )

    reading, handling = asyncio.ensure_future(read()), asyncio.ensure_future(handle_frames())
    try:
        either: list[asyncio.Future[Any]] = [reading, session.stopped]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        session.ending = True
        reading.cancel()
        handling.cancel()
        await asyncio.gather(reading, handling, return_exceptions=True)
    if session.stopped.done():
        raise session.stopped.result()
    error = reading.exception()
    if isinstance(error, sdk.ProcessError):
        raise classify_error(error, answered=session.answered) from session.failure
    reading.result()


def _program_interrupted(prompt: object, results: list[sdk.ResultMessage]) -> bool:
    return isinstance(prompt, Prompts) and prompt.is_closed and bool(results) and is_interrupted(results[-1])


def _messages(
    session: Session, prompt: str | list[Json] | Prompts, options: sdk.ClaudeAgentOptions
) -> AsyncIterator[sdk.Message]:
    if isinstance(prompt, Prompts):
        return _of_client(session, prompt, options)
    query = SDK.wrap_call(functools.partial(_sdk.query, session.control))
    return query(prompt=_one_message(prompt) if isinstance(prompt, list) else prompt, options=options)


async def _one_message(content: list[Json]) -> AsyncIterator[Json]:
    yield {"type": "user", "message": {"role": "user", "content": content}, "parent_tool_use_id": None}


async def _of_client(session: Session, prompts: Prompts, options: sdk.ClaudeAgentOptions) -> AsyncIterator[sdk.Message]:
    async def lead() -> None:
        async with session.ending_on_error():
            await prompts.lead(session.main)
            await session.control.end_input()

    async with _sdk.client(session.control, options) as client:
        for request in prompts.setup:
            await request(client)
        prompts.client, leading = client, asyncio.ensure_future(lead())
        prompts.notify()
        try:
            async for message in client.receive_messages():
                yield message
            await session.control.frames.join()
            if not (prompts.is_closed and prompts.is_idle):
                raise sdk.ProcessError("Claude Code ended before the conversation did")
        finally:
            leading.cancel()
            await asyncio.gather(leading, return_exceptions=True)
