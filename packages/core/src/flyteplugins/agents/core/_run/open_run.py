"""Starts or resumes a run around an adapter's block, and records how that block ends."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace

from .._codec import TOO_DEEP, digest, jsonable
from .._digests import Digest, in_each_format, steady, values_digest
from .._errors import ConfigError, DriftError, JournalError
from .._folder.hold import current_hold
from .._folder.settings import Folder
from .._journal.choice import Stores
from .._report.watching import watching
from . import files_resume, lifecycle
from .context import using
from .failure import blame_provider, classify, is_providers
from .fields import Fields
from .finishing import in_finish_order
from .identity import Caller
from .interruption import interruptible
from .notices import explain_start
from .occurrences import identify
from .options import RunOptions
from .order import Place
from .recovery import Errors, take_back_turn_at_fault
from .run import Run
from .scope import CallScope, current_call, current_namespace, current_stream, holding, new_activity
from .step import Drift, should_replay

_DefaultFolder = Callable[[Run], Awaitable[Folder | None]]


@dataclass(frozen=True)
class DigestedInput:
    """An input that has a digest of the caller's values in it. For `hint`, see `Caller`.

    Attributes:
        spell: Makes the input, given the function that takes such digests.
    """

    spell: Callable[[Digest], object]
    hint: str | None = None


@contextlib.asynccontextmanager
async def open_run(
    *,
    sdk: str,
    name: str,
    input: object,
    options: RunOptions,
    arguments: Mapping[str, object] | None = None,
    context: Mapping[str, object] | None = None,
    bad_answer: Errors = (),
    no_answer: Errors = (),
    history_keyword: str | None = None,
    default_id: Callable[[], Awaitable[str | None]] | None = None,
    default_folder: _DefaultFolder | None = None,
) -> AsyncIterator[Run]:
    """Start or resume a run.

    Args:
        sdk: The adapter's name. Another adapter cannot replay the records.
        name: The agent's name.
        input: The prompt, with any history that the caller supplied, but without timestamps and made-up ids.
        options: How to record the run.
        arguments: The call's other arguments, to catch two overlapping runs that only these tell apart. Leave
            them out for a sub-agent that the SDK starts.
        context: The objects that the caller gave the SDK for its tools, by keyword, such as `deps`. A caller gets only
            a record that has the same values in them.
        bad_answer: The exceptions with which the SDK refuses a model's answer. After one, a retry asks again.
        no_answer: The SDK's provider errors that arise outside `Branch.turn`, such as its own timeout.
        history_keyword: The SDK's keyword for the history in `input`, if there is one. A `DriftError` names it.
        default_id: Gives an id to a run that would otherwise not be stored, such as that of a server's request.
        default_folder: Gives the folder to record if the caller named none, such as a sandbox's. It may use `once`.

    Raises:
        RunConflictError: Another attempt of the run is live.
        DriftError: The run was recorded with another input.
    """
    parent, stream, stores = current_call.get(), current_stream.get(), Stores()
    options = options.within(parent.options) if parent else options
    if replay := stores.replay:
        options = replace(options, durable=True, on_drift="raise", run_id=options.run_id if parent else replay.run_id)
    given = input if isinstance(input, DigestedInput) else DigestedInput(lambda _: input)
    input_digests = _input_digests(sdk, given, options)
    key = digest([name, input_digests[0]])
    try:
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context((activity := new_activity()).working())
            if parent and (hold := current_hold.get()):  # The call that starts a run only waits for it.
                await stack.enter_async_context(hold.paused())
            place = await stack.enter_async_context(in_finish_order())
            namespace, has_default_id = current_namespace(), False
            if default_id and options.durable and not (options.run_id or namespace) and (found := await default_id()):
                options, has_default_id = replace(options, run_id=found), True
            if not (options.durable and (options.run_id or namespace)):
                context = None  # Nothing will be stored.
                if options.on_wait == "suspend" and not parent:
                    raise ConfigError('on_wait="suspend" needs a run that can be resumed. Give it a run_id=.')
            caller = Caller(
                name=name,
                input_digests=input_digests,
                arguments={**(arguments or {}), "tool_context": options.tool_context},
                context=_context_digests(stack, context or {}),
                tool_context={key: digest(steady(value)) for key, value in (options.tool_context or {}).items()},
                hint=given.hint or _instructions_digest(arguments or {}),
                history_keyword=history_keyword,
                has_default_id=has_default_id,
            )
            identity = await stack.enter_async_context(identify(namespace, caller, options, stores))
            near = parent if parent and not parent.is_remote else None  # Another pod has a report of its own.
            listening = nullcontext(near.listeners) if near else watching(observability=options.observability)
            listeners = await stack.enter_async_context(listening)
            attempt = await stack.enter_async_context(lifecycle.opening(identity, name, options, stores, activity))
            own = (stream, replay.events.append if replay and not parent else None)
            attempt.listeners = (*listeners, *filter(None, own))
            attempt.contexts = tuple(value for value in (context or {}).values() if value is not None)
            attempt.is_sub_agent = parent is not None and arguments is None
            if attempt.journal:
                outer = attempt.outer.context.trackers if attempt.is_sub_agent and attempt.outer else {}
                attempt.context.track(stack, {name: one.context for name, one in outer.items()} | dict(context or {}))
            attempt.streaming = bool(stream or (parent and parent.streaming))
            await explain_start(attempt, caller)
            drift = await lifecycle.record_start(attempt, sdk, caller, shown := jsonable(given.spell(values_digest)))
            place.opened(attempt.state, stored=identity.stored)
            started_by = parent and [parent.address.run_id, parent.address.path]
            attempt.emit("agent_start", sdk=sdk, input=shown, parent=started_by)
            run = Run(sdk, attempt, attempt.generation)
            with holding(current_stream, None):
                async with _attempting(run, place, drift, bad_answer, no_answer, default_folder):
                    with holding(current_call, CallScope.of(attempt)):
                        yield run
    except Exception as error:
        if replay and isinstance(error, DriftError):
            replay.differences.append(error)
        if parent and (failure := classify(error)).ends_attempt:
            parent.totals.faults[key] = failure.error
        raise
    else:
        if parent:
            parent.totals.faults.pop(key, None)


def _instructions_digest(arguments: Mapping[str, object]) -> str | None:
    """Lets calls that differ only in their instructions find their own records, in whatever order they come."""
    agent = arguments.get("agent")
    found = [arguments.get("instructions"), *(getattr(agent, name, None) for name in ("instructions", "instruction"))]
    return next((digest(text) for text in found if isinstance(text, str) and text), None)


def _context_digests(stack: contextlib.AsyncExitStack, context: Mapping[str, object]) -> Fields:
    texts = call.texts if (call := current_call.get()) else None
    given = (stack.enter_context(using(name, value, texts)) for name, value in context.items() if value is not None)
    return {field: part for fields in given for field, part in fields.items()}


def _input_digests(sdk: str, input: DigestedInput, options: RunOptions) -> list[str]:
    def parts(of: Digest) -> tuple[object, ...]:
        if options.memory_key is None and not options.tool_context:
            return (input.spell(of),)
        return input.spell(of), options.memory_key, of(options.tool_context or {})

    try:
        return [digest([sdk, *spelling], 20) for spelling in in_each_format(parts)]
    except RecursionError:
        raise JournalError(f"Cannot record the input of the run: it is {TOO_DEEP}. Pass it as text.") from None


@contextlib.asynccontextmanager
async def _attempting(
    run: Run,
    place: Place,
    drift: Drift | None,
    bad_answer: Errors,
    no_answer: Errors,
    default_folder: _DefaultFolder | None,
) -> AsyncIterator[None]:
    """Run the adapter's block, and record how it ended."""
    attempt, parent = run._attempt, current_call.get()
    try:
        if drift:
            await should_replay(attempt, drift)
        await lifecycle.start_meter(attempt)
        if default_folder and attempt.options.folder is None:
            attempt.options = replace(attempt.options, folder=await default_folder(run))
        await files_resume.open_folder(attempt)
        await run._recall()
        try:
            with interruptible(attempt):
                yield
        except Exception as error:
            if attempt.cancellation:
                raise
            if attempt.fault is None:
                if isinstance(error, no_answer) or is_providers(error):
                    blame_provider(error)
                await take_back_turn_at_fault(attempt, list(run._branches.values()), error, bad_answer)
                raise
        attempt.check()  # Raises the fault itself, whether the SDK made another exception of it or a result.
        await run._record_result(place)
    except BaseException as error:
        await lifecycle.record_failure(attempt, error)
        attempt.emit("agent_end", error=error, usage=attempt.usage)
        raise
    else:
        attempt.emit("agent_end", result=run._result, usage=attempt.usage)
    finally:
        if parent:
            parent.totals.add_usage(run.id, attempt.usage)
            parent.totals.references.update(attempt.returned)
