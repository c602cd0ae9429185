"""One attempt of an agent run, from its claim on the journal to its result."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import nullcontext
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote

from .._codec import TOO_DEEP, Json, digest, jsonable, values_digest
from .._errors import AgentError, ConfigError, DriftError, JournalError, find_fault, mark_fault
from .._events import Listener
from .._flyte import references
from .._journal.protocol import Entry
from .._report.watching import watching
from .._text import logger
from .._usage import RunResult
from . import memory
from .attempt import Attempt
from .branch import Branch, asking_failed, reject_last_answer
from .identity import identify
from .memory import Memory
from .options import RunOptions
from .recorder import Recorder, explain_start, recording, warn_unstored
from .replay import Replay
from .scope import current_call, current_stream, holding

T = TypeVar("T")
Errors: TypeAlias = tuple[type[BaseException], ...]


class Run:
    """An open run. The adapter sends each model call and tool call through a `branch`, and ends with `finish`.

    Attributes:
        memory: The conversation so far, to put before the input; or `None` without a `memory_key`.
    """

    def __init__(self, sdk: str, attempt: Attempt, generation: int) -> None:
        self.memory: Memory | None = None
        self._sdk = sdk
        self._snapshot: Json = None
        self._added: Memory | None = None
        self._attempt = attempt
        self._generation = generation
        self._branches: dict[tuple[str, ...], Branch] = {}
        self._result: RunResult[Any] | None = None

    @property
    def id(self) -> str:
        return self._attempt.run_id

    @property
    def options(self) -> RunOptions:
        return self._attempt.options

    @property
    def streaming(self) -> bool:
        """Whether somebody is waiting for text as it arrives."""
        return self._attempt.streaming

    @property
    def forked(self) -> bool:
        """Whether this run is a fork, or is within one. It must then write to no session of the user's."""
        return self._attempt.forked

    @property
    def revision(self) -> int:
        """A number that stays the same over replays, and rises whenever a recorded step is redone."""
        return self._attempt.recorder.history.next_generation() - 1

    async def once(self, name: str, read: Callable[[], Awaitable[Json]]) -> Json:
        """What `read` gave the first time that this run asked for `name`: for something that a retry must see alike."""
        self._attempt.check()
        recorder, path = self._attempt.recorder, f"${quote(name, safe='')}"
        entry = recorder.history.step(path).result
        if entry is None or entry.generation < self._generation:
            entry = await recorder.write(
                Entry(kind="value", path=path, generation=self._generation, value=await read())
            )
        return entry.value

    def branch(self, *names: str) -> Branch:
        """The run's main conversation or, with names that are the same in every attempt, one that runs beside it."""
        if names not in self._branches:
            prefix = "".join(f"@{quote(name, safe='')}/" for name in names)
            self._branches[names] = Branch(self._attempt, prefix, self._generation)
        return self._branches[names]

    def finish(self, output: T, native: object, memory: Memory | None = None) -> RunResult[T]:
        """The run's result, which counts once the `open_run` block has ended. `memory` is what the run adds to its own.

        Those messages must be valid after any other run's: each call with its result, and the input first.
        """
        self._added = memory
        self._result = RunResult(output=output, usage=self._attempt.usage, run_id=self.id, native=native)
        return self._result

    async def _recall(self) -> None:
        if (key := self.options.memory_key) is not None:
            read = await self.once("memory", lambda: memory.snapshot(self._sdk, key, self.options.memory_window))
            self._snapshot, self.memory = read, Memory(read["messages"], read["state"])
            self._attempt.given |= read["references"]

    async def _remember(self) -> None:
        if (key := self.options.memory_key) is None:
            return
        if (added := self._added) is None:
            raise ConfigError(f"The {self._sdk} adapter keeps no memory. Leave out memory_key=.")
        # A step as well, or replaying a finished run would bring back a conversation that has been deleted.
        await self.once(
            f"memory-saved-{self.revision}",
            lambda: memory.commit(self._attempt, self._sdk, key, self._snapshot, self.revision, added),
        )


@contextlib.asynccontextmanager
async def open_run(
    *,
    sdk: str,
    name: str,
    input: object,
    options: RunOptions,
    arguments: Mapping[str, object] | None = None,
    bad_answer: Errors = (),
    no_answer: Errors = (),
) -> AsyncIterator[Run]:
    """Start or resume a run.

    Args:
        sdk: The adapter's name. Another adapter cannot replay the records.
        name: The agent's name.
        input: The prompt, with any history that the caller supplied, less timestamps and made-up ids.
        options: How to record the run.
        arguments: The call's other arguments, to catch two overlapping runs that only these tell apart.
        bad_answer: The exceptions with which the SDK refuses a model's answer. After one, a retry asks again.
        no_answer: The SDK's provider errors that arise outside `Branch.turn`, such as its own timeout.
    """
    parent = current_call.get()
    options = options.within(parent.options) if parent else options
    if replay := Replay.active:
        options = replay.options(options, outermost=parent is None)
    input_digest = _input_digest(sdk, input, options)
    arguments, key = {**(arguments or {}), "tool_context": options.tool_context}, digest([name, input_digest])
    try:
        with identify(name, input_digest, arguments, options) as identity:
            listening = nullcontext(parent.listeners) if parent else watching(observability=options.observability)
            async with listening as listeners, recording(identity) as recorder:
                if identity.stored:
                    await explain_start(recorder, name)
                elif options.durable:
                    warn_unstored()
                attempt = _new_attempt(
                    name, options, recorder, (*listeners, *replay.listeners) if replay else listeners
                )
                data, shown = {"sdk": sdk, "agent": name, "input": input_digest}, jsonable(input)
                run = Run(sdk, attempt, await _begin(recorder, options, data, shown))
                attempt.emit("agent_start", sdk=sdk, input=shown, parent=parent and [parent.run_id, parent.path])
                with holding(current_stream, None):
                    async with _attempting(run, bad_answer, no_answer):
                        with holding(current_call, attempt.between_steps):
                            yield run
    except Exception as error:
        if replay and isinstance(error, DriftError):
            replay.errors.append(error)
        if parent and (fault := find_fault(error)):
            parent.faults[key] = fault
        raise
    else:
        if parent:
            parent.faults.pop(key, None)


def _new_attempt(name: str, options: RunOptions, recorder: Recorder, listeners: tuple[Listener, ...]) -> Attempt:
    parent, stream = current_call.get(), current_stream.get()
    return Attempt(
        name=name,
        options=options,
        recorder=recorder,
        listeners=(*listeners, stream) if stream else listeners,
        depth=parent.depth + 1 if parent else 0,
        streaming=bool(stream or (parent and parent.streaming)),
        outer=parent.attempt if parent else None,
        forked=recorder.history.forked or bool(parent and parent.forked),
        given=references.collect(options.tool_context) | (parent.known_references() if parent else {}),
    )


def _input_digest(sdk: str, input: object, options: RunOptions) -> str:
    more = []
    if options.memory_key is not None or options.tool_context:
        more = [options.memory_key, values_digest(options.tool_context or {})]
    try:
        return digest([sdk, input, *more], 20)
    except RecursionError:
        raise JournalError(f"Cannot record the input of the run: it is {TOO_DEEP}. Pass it as text.") from None


async def _begin(recorder: Recorder, options: RunOptions, data: dict[str, Json], input: object) -> int:
    """Record the attempt, and return the lowest generation that it may replay."""
    last, run_id = recorder.history.last_attempt, recorder.identity.run_id
    if last and last.data["input"] == data["input"]:
        await recorder.begin(data, generation=last.generation)
        return last.generation
    if last:
        changed = "another input, tool_context= or memory_key="
        if last.data["sdk"] != data["sdk"]:
            changed = f"the {last.data['sdk']} adapter"
        if options.on_drift != "rerun":
            raise DriftError(
                f"Run {run_id!r} was recorded with {changed}. Use a new run_id= for a new request, or pass "
                'on_drift="rerun" to redo this one from the start.'
            )
        logger.warning("Run %r was recorded with %s: redoing it, finished tools included.", run_id, changed)
    generation = recorder.history.next_generation() if last else 0
    await recorder.begin(data, generation=generation, value=input)
    return generation


@contextlib.asynccontextmanager
async def _attempting(run: Run, bad_answer: Errors, no_answer: Errors) -> AsyncIterator[None]:
    attempt, parent = run._attempt, current_call.get()
    try:
        await run._recall()
        try:
            yield
        except Exception as error:
            if attempt.stopped_by is None:
                branches = list(run._branches.values())
                if isinstance(error, no_answer) or any(map(asking_failed, branches)):
                    mark_fault(error)
                elif isinstance(error, bad_answer):
                    await reject_last_answer(branches)
                raise
        attempt.check()  # In place of whatever the SDK made of the fault, be it another exception or a result.
        if run._result is None:
            raise AgentError("The adapter left `open_run` without calling `finish`.")
        await run._remember()
        await attempt.recorder.write(Entry(kind="end"), finished=True)
    except BaseException as error:
        attempt.stop(error)
        await attempt.recorder.fail(error)
        attempt.emit("agent_end", error=error, usage=attempt.usage)
        raise
    else:
        attempt.emit("agent_end", result=run._result, usage=attempt.usage)
    finally:
        if parent:
            parent.report_usage(run.id, attempt.usage)
            parent.references.update(attempt.returned)
