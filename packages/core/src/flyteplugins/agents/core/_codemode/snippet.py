"""Runs one snippet of the model's code in the sandbox.

A retry runs the snippet again and replays its tool calls, so nothing that the snippet sees may depend on timing.
"""

import asyncio
import datetime
import secrets
import time
from collections.abc import Mapping
from typing import Any

import pydantic_monty as monty

from .._codec import Json, NotJsonError, digest, dumps
from .._errors import AgentError, ToolError, drift_error
from .._records.entries import CallFinished
from .._records.paths import StepPath
from .._run.attempt import Attempt
from .._run.call import run_call
from .._run.failure import classify
from .._run.limits import CodeLimits
from .._run.outcome import Outcome
from .._run.step import record_once
from .._run.steps import Call
from .._text import shorten
from .._tools.function import Function
from .._values.shape import unread_shape
from . import stubs, worker

_MAX_DEPTH = 100


class _SnippetStoppedError(Exception):
    """The snippet exceeded a limit or used a value that is not JSON. The message is shown to the model."""


class Snippet:
    """One execution of the `run_code` tool. Its tool calls are recorded as steps under `path`."""

    def __init__(
        self, attempt: Attempt, path: StepPath, functions: Mapping[str, Function], limits: CodeLimits, context: object
    ) -> None:
        self._attempt = attempt
        self._path = path
        self._functions = functions
        self._limits = limits
        self._context = context
        self._semaphore = asyncio.Semaphore(limits.at_once)
        self._pending: dict[int, asyncio.Future[Outcome]] = {}
        self._calls: list[asyncio.Future[Outcome]] = []
        self._request_count = 0
        self._seconds_slept = 0.0
        # A call's path is its number plus a digest of its arguments. This maps the first part to the whole path, so
        # that a retry notices when the call with some number has changed.
        finished = (entry.path for entry in attempt.state.results(path) if isinstance(entry, CallFinished))
        self._recorded_paths = {found.rpartition("-")[0]: found for found in finished}

    async def run(self, code: str) -> str:
        """Run the code, and return its result and printed output as text for the model.

        Raises `ToolError` if the code failed. An error that ends the attempt is raised unchanged.
        """
        declared = stubs.HEADER + stubs.render(self._functions, lenient=True)
        seed = await self._record_value("seed", secrets.randbits(48))
        try:
            try:
                async with worker.start_worker(self._limits, declared, seed) as process:
                    result, problem = await self._execute(process, code)
            except Exception:
                await self._wait_for_calls()
                raise
            await self._wait_for_calls()
        finally:
            for task in (*self._calls, *self._pending.values()):
                task.cancel()
        printed = "".join(process.printed)
        if problem is None:
            return f"Printed:\n{printed}\nResult:\n{result}" if printed else result
        note = f"\nIts {len(self._calls)} tool calls have run, and their effects stand." if self._calls else ""
        raise ToolError(f"{problem}{note}" + (f"\nPrinted:\n{shorten(printed, 20_000)}" if printed else ""))

    async def _wait_for_calls(self) -> None:
        """Wait for every tool call that the snippet started, including those that it never awaited."""
        for result in await asyncio.gather(*self._calls, return_exceptions=True):
            if isinstance(result, BaseException):
                raise self._attempt.fault or result

    async def _execute(self, process: worker.Worker, code: str) -> tuple[str, str | None]:
        """Run the code to its end. Return its result, and an error message or `None`."""
        try:
            state = await process.step(process.session.feed_start, code, print_callback=process.on_print)
            while not isinstance(state, monty.MontyComplete):
                state = await self._advance(process, state)
            value = self._to_checked_json(state.output, "result")
            result, problem = value if isinstance(value, str) else dumps(value), None
        except (monty.MontySyntaxError, monty.MontyTypingError) as error:
            result, problem = "", f"The code did not run.\n{shorten(error.display(), 5000)}"
        except monty.MontyRuntimeError as error:
            result, problem = "", shorten(error.display("type-msg"), 5000) + _line_suffix(error)
        except monty.MontyError as error:
            if process.was_killed(error):
                raise AgentError(
                    f"The sandbox was killed from outside ({error}). A retry goes on from here."
                ) from error
            result, problem = "", f"The sandbox stopped: {error}"
        except _SnippetStoppedError as error:
            result, problem = "", str(error)
        if process.printed_too_much:
            return "", f"The code printed more than {self._limits.output:,} characters, and was stopped."
        return result, problem

    async def _advance(self, process: worker.Worker, state: Any) -> Any:
        """Give the paused sandbox what it is waiting for, and run it until it pauses again or ends."""
        if isinstance(state, monty.NameLookupSnapshot):
            if state.variable_name in self._functions:
                return await process.step(state.resume, value=_function_placeholder(state.variable_name))
            return await process.step(state.resume)
        if isinstance(state, monty.FutureSnapshot):
            first = min(state.pending_call_ids)  # Deliver results in call order, so that timing has no effect.
            outcome = await asyncio.shield(self._pending[first])
            del self._pending[first]
            return await process.step(state.resume, {first: _as_sandbox_result(outcome)})
        self._request_count += 1
        if self._request_count > self._limits.calls:
            raise _SnippetStoppedError(f"The code made more than {self._limits.calls:,} calls, and was stopped.")
        answer = await self._handle_system_call(state) if state.is_os_function else self._start_call(state)
        return await (process.step(state.resume, answer) if answer else process.step(state.resume_not_handled))

    def _start_call(self, state: monty.FunctionSnapshot) -> Json:
        """Start a tool call in the background. Return the sandbox's reply: a future, or an exception to raise."""
        name = str(state.function_name)
        if (function := self._functions.get(name)) is None:
            return {"exc_type": "NameError", "message": f"name {name!r} is not defined"}
        names = stubs.positional_names(function)[: len(state.args)]
        if len(names) < len(state.args) or state.kwargs.keys() & names:
            return {"exc_type": "TypeError", "message": f"{name}() got too many positional arguments"}
        args = self._to_checked_json(dict(zip(names, state.args, strict=True)) | state.kwargs, f"call of {name}")
        numbered = self._path.call(len(self._calls) + 1)
        path = StepPath(f"{numbered}-{digest([function.name, args], 6)}")
        if self._recorded_paths.get(numbered, path) != path and self._attempt.options.on_drift != "rerun":
            raise drift_error(
                f"The code in {self._path} of run {self._attempt.run_id!r} makes other calls than it did before.",
                'Undo the change to its tools, or pass on_drift="rerun".',
            )
        self._calls.append(asyncio.ensure_future(self._run_call(function, Call(str(path), function.name, args))))
        self._pending[state.call_id] = self._calls[-1]
        return {"future": ...}

    async def _run_call(self, function: Function, call: Call) -> Outcome:
        async def execute() -> Outcome:
            try:
                return await function.invoke(call, self._context)
            except Exception as error:
                if classify(error).ends_attempt:
                    raise
                return Outcome(value=f"{type(error).__name__}: {error}", failed=True)

        try:
            async with self._semaphore:
                outcome = await run_call(self._attempt, StepPath(call.id), call, execute)
        except Exception as error:
            self._attempt.stop(classify(error).error)
            raise
        if function.restore:
            await function.restore(outcome, self._context)
        return outcome

    async def _handle_system_call(self, state: monty.FunctionSnapshot) -> Json:
        """Answer a sleep or a clock reading. Return `None` to refuse anything else, such as opening a file."""
        match state.function_name, state.args:
            case ("time.sleep" | "asyncio.sleep") as name, (seconds, *_):
                self._seconds_slept += max(seconds, 0)
                if not self._seconds_slept <= self._limits.seconds:
                    raise _SnippetStoppedError(
                        f"The code would sleep for more than {self._limits.seconds} s, and was stopped."
                    )
                if name == "time.sleep":
                    await asyncio.sleep(seconds)
                    return {"return_value": None}
                self._pending[state.call_id] = asyncio.ensure_future(asyncio.sleep(seconds, Outcome(value=None)))
                return {"future": ...}
            case "time.time", _:
                return {"return_value": await self._now()}
            case "date.today", _:
                return {"return_value": datetime.datetime.fromtimestamp(await self._now(), datetime.UTC).date()}
            case "datetime.now", (zone,):
                now = datetime.datetime.fromtimestamp(await self._now(), zone or datetime.UTC)
                return {"return_value": now if zone else now.replace(tzinfo=None)}
        return None

    async def _now(self) -> float:
        return float(await self._record_value(f"clock-{self._request_count}", time.time()))

    async def _record_value(self, name: str, value: Json) -> Json:
        """Record `value` in the first attempt, and return the recorded value in every attempt."""

        async def read() -> Json:
            return value

        return await record_once(self._attempt, self._path.note(name), read)

    def _to_checked_json(self, value: object, what: str) -> Json:
        """Convert a value from the sandbox to JSON.

        Its size is checked first, because a few lists that refer to each other can expand to gigabytes.
        """
        remaining, pending = self._limits.output, [(value, 0)]
        while pending:
            part, depth = pending.pop()
            inner = [*part, *part.values()] if isinstance(part, dict) else part
            parts = inner if isinstance(inner, list | tuple | set | frozenset) else ()
            remaining -= len(part) if isinstance(part, str | bytes) else len(parts)
            if remaining < 0 or depth > _MAX_DEPTH:
                limits = f"{self._limits.output:,} characters or {_MAX_DEPTH} levels"
                raise _SnippetStoppedError(f"The {what} has more than {limits}. Make it smaller.")
            pending += [(item, depth + 1) for item in parts]
        try:
            return unread_shape(_sort_sets(value))
        except NotJsonError as error:
            raise _SnippetStoppedError(f"The {what} holds a `{error}`. Use lists, dicts, text and numbers.") from error


def _sort_sets(value: object) -> object:
    """Replace sets with sorted lists, because a set's order depends on this process's hash seed."""
    if isinstance(value, dict):
        return {key: _sort_sets(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_sort_sets, value), key=repr)
    return [_sort_sets(item) for item in value] if isinstance(value, list | tuple) else value


def _function_placeholder(name: str) -> object:
    """Return a stand-in for a tool that the snippet refers to without calling it. The sandbox uses its name."""

    def reference() -> None: ...

    reference.__name__ = name
    return reference


def _as_sandbox_result(outcome: Outcome) -> Json:
    if outcome.failed:
        return {"exc_type": "RuntimeError", "message": outcome.text}
    return {"return_value": outcome.text if outcome.media_type else outcome.value}


def _line_suffix(error: monty.MontyRuntimeError) -> str:
    return next((f" (line {frame.line})" for frame in reversed(error.traceback())), "")
