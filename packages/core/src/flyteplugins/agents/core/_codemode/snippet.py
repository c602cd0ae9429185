"""One snippet's run. A retry runs it again and replays its calls, so nothing that it sees may depend on timing."""

import asyncio
import datetime
import secrets
import time
from collections.abc import Mapping
from typing import Any

import pydantic_monty as monty

from .._codec import Json, NotJsonError, digest, dumps, to_json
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
from . import stubs, worker

_DEEPEST = 100


class _EndedError(Exception):
    """The snippet cannot go on. The message is for the model."""


class Snippet:
    def __init__(
        self, attempt: Attempt, path: StepPath, functions: Mapping[str, Function], limits: CodeLimits, context: object
    ) -> None:
        self._attempt = attempt
        self._path = path
        self._functions = functions
        self._limits = limits
        self._context = context
        self._slots = asyncio.Semaphore(limits.at_once)
        self._pending: dict[int, asyncio.Future[Outcome]] = {}
        self._calls: list[asyncio.Future[Outcome]] = []
        self._requests = 0
        self._slept = 0.0
        # A call's path has its number and a digest of its arguments, so one that has changed can be noticed.
        finished = (entry.path for entry in attempt.state.results(path) if isinstance(entry, CallFinished))
        self._recorded = {found.rpartition("-")[0]: found for found in finished}

    async def run(self, code: str) -> str:
        """What to tell the model. Raises `ToolError` if the snippet failed, and a fault as it is."""
        declared = stubs.HEADER + stubs.render(self._functions, lenient=True)
        seed = await self._once("seed", secrets.randbits(48))
        try:
            try:
                async with worker.started(self._limits, declared, seed) as process:
                    result, problem = await self._result(process, code)
            except Exception:
                await self._settle()
                raise
            await self._settle()
        finally:
            for task in (*self._calls, *self._pending.values()):
                task.cancel()
        printed = "".join(process.printed)
        if problem is None:
            return f"Printed:\n{printed}\nResult:\n{result}" if printed else result
        made = f"\nIts {len(self._calls)} tool calls have run, and their effects stand." if self._calls else ""
        raise ToolError(f"{problem}{made}" + (f"\nPrinted:\n{shorten(printed, 20_000)}" if printed else ""))

    async def _settle(self) -> None:
        """A call runs to its end whether or not the snippet waits for it."""
        for ended in await asyncio.gather(*self._calls, return_exceptions=True):
            if isinstance(ended, BaseException):
                raise self._attempt.fault or ended

    async def _result(self, process: worker.Worker, code: str) -> tuple[str, str | None]:
        try:
            state = await process.step(process.session.feed_start, code, print_callback=process.on_print)
            while not isinstance(state, monty.MontyComplete):
                state = await self._advance(process, state)
            value = self._plain(state.output, "result")
            result, problem = value if isinstance(value, str) else dumps(value), None
        except (monty.MontySyntaxError, monty.MontyTypingError) as error:
            result, problem = "", f"The code did not run.\n{shorten(error.display(), 5000)}"
        except monty.MontyRuntimeError as error:
            result, problem = "", shorten(error.display("type-msg"), 5000) + _place(error)
        except monty.MontyError as error:
            if process.was_killed(error):
                raise AgentError(
                    f"The sandbox was killed from outside ({error}). A retry goes on from here."
                ) from error
            result, problem = "", f"The sandbox stopped: {error}"
        except _EndedError as error:
            result, problem = "", str(error)
        if process.flooded:
            return "", f"The code printed more than {self._limits.output:,} characters, and was stopped."
        return result, problem

    async def _advance(self, process: worker.Worker, state: Any) -> Any:
        if isinstance(state, monty.NameLookupSnapshot):
            known = state.variable_name in self._functions
            return await process.step(state.resume, **({"value": _named(state.variable_name)} if known else {}))
        if isinstance(state, monty.FutureSnapshot):
            first = min(state.pending_call_ids)  # Results come in the order of the calls, whichever ends first.
            outcome = await asyncio.shield(self._pending[first])
            del self._pending[first]
            return await process.step(state.resume, {first: _delivered(outcome)})
        self._requests += 1
        if self._requests > self._limits.calls:
            raise _EndedError(f"The code made more than {self._limits.calls:,} calls, and was stopped.")
        answer = await self._system(state) if state.is_os_function else self._start(state)
        return await (process.step(state.resume, answer) if answer else process.step(state.resume_not_handled))

    def _start(self, state: monty.FunctionSnapshot) -> Json:
        name = str(state.function_name)
        if (function := self._functions.get(name)) is None:
            return {"exc_type": "NameError", "message": f"name {name!r} is not defined"}
        names = stubs.positional(function)[: len(state.args)]
        if len(names) < len(state.args) or state.kwargs.keys() & names:
            return {"exc_type": "TypeError", "message": f"{name}() got too many positional arguments"}
        args = self._plain(dict(zip(names, state.args, strict=True)) | state.kwargs, f"call of {name}")
        numbered = self._path.call(len(self._calls) + 1)
        path = StepPath(f"{numbered}-{digest([function.name, args], 6)}")
        if self._recorded.get(numbered, path) != path and self._attempt.options.on_drift != "rerun":
            raise drift_error(
                f"The code in {self._path} of run {self._attempt.run_id!r} makes other calls than it did before.",
                'Undo the change to its tools, or pass on_drift="rerun".',
            )
        self._calls.append(asyncio.ensure_future(self._call(function, Call(str(path), function.name, args))))
        self._pending[state.call_id] = self._calls[-1]
        return {"future": ...}

    async def _call(self, function: Function, call: Call) -> Outcome:
        async def execute() -> Outcome:
            try:
                return await function.invoke(call, self._context)
            except Exception as error:
                if classify(error).ends_attempt:
                    raise
                return Outcome(value=f"{type(error).__name__}: {error}", failed=True)

        try:
            async with self._slots:
                outcome = await run_call(self._attempt, StepPath(call.id), call, execute)
        except Exception as error:
            self._attempt.stop(classify(error).error)
            raise
        if function.restore:
            await function.restore(outcome, self._context)
        return outcome

    async def _system(self, state: monty.FunctionSnapshot) -> Json:
        """The clock and sleeps. Files, the environment and all else are refused."""
        match state.function_name, state.args:
            case ("time.sleep" | "asyncio.sleep") as name, (seconds, *_):
                self._slept += max(seconds, 0)
                if not self._slept <= self._limits.seconds:
                    raise _EndedError(f"The code would sleep for more than {self._limits.seconds} s, and was stopped.")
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
        return float(await self._once(f"clock-{self._requests}", time.time()))

    async def _once(self, name: str, fresh: Json) -> Json:
        async def read() -> Json:
            return fresh

        return await record_once(self._attempt, self._path.note(name), read)

    def _plain(self, value: object, what: str) -> Json:
        """A value from the sandbox as JSON. It is measured first: a few shared lists can stand for gigabytes."""
        room, pending = self._limits.output, [(value, 0)]
        while pending:
            part, depth = pending.pop()
            inner = [*part, *part.values()] if isinstance(part, dict) else part
            parts = inner if isinstance(inner, list | tuple | set | frozenset) else ()
            room -= len(part) if isinstance(part, str | bytes) else len(parts)
            if room < 0 or depth > _DEEPEST:
                limits = f"{self._limits.output:,} characters or {_DEEPEST} levels"
                raise _EndedError(f"The {what} has more than {limits}. Make it smaller.")
            pending += [(item, depth + 1) for item in parts]
        try:
            return to_json(_ordered(value))
        except NotJsonError as error:
            raise _EndedError(f"The {what} holds a `{error}`. Use lists, dicts, text and numbers.") from error


def _ordered(value: object) -> object:
    """A set's order here depends on this process's hash seed."""
    if isinstance(value, dict):
        return {key: _ordered(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_ordered, value), key=repr)
    return [_ordered(item) for item in value] if isinstance(value, list | tuple) else value


def _named(name: str) -> object:
    def reference() -> None: ...

    reference.__name__ = name
    return reference


def _delivered(outcome: Outcome) -> Json:
    if outcome.failed:
        return {"exc_type": "RuntimeError", "message": outcome.text}
    return {"return_value": outcome.text if outcome.media_type else outcome.value}


def _place(error: monty.MontyRuntimeError) -> str:
    return next((f" (line {frame.line})" for frame in reversed(error.traceback())), "")
