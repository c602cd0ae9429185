"""Running a transform as a durable pipeline."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._entrypoints import Entrypoints, Request
from .._errors import ConfigError
from .._records.state import PIPELINE
from .._run.memory import Memory, recall, remember
from .._run.open_run import DigestedInput, open_run
from .._run.options import RunOptions
from .._run.scope import current_call, current_namespace
from .._usage import RunResult
from . import contract, ui
from .change import APP, USER, State, in_scope, lasting
from .nodes import Node
from .values import has_changed, packed, unpacked
from .walk import Walk

SDK = PIPELINE


async def _run(request: Request[Any, Node]) -> RunResult[Any]:
    message, given = _message_and_state(request)
    pipeline = request.agent
    assert pipeline is not None
    name, options = request.name or pipeline.__name__, request.options
    if options.memory_key is not None:
        options = replace(options, memory_window=0)
    async with open_run(sdk=SDK, name=name, input=_identity(message, given), options=options) as run:
        shared = await recall(run._attempt, "app", SDK, APP + name, 0)
        in_memory = in_scope(APP, shared.memory.state) | in_scope(USER, run.memory.state if run.memory else {})
        contract.check(pipeline, start := (stored := unpacked(in_memory)) | given)
        walk = Walk(run, pipeline, message)
        walk.objects.add(stored)
        before = walk.objects.digests(stored)
        state = await walk.apply(start)
        edited = {key for key, now in walk.objects.digests(stored).items() if now != before[key]}
        new = {k: v for k, v in state.items() if k not in stored or k in edited or has_changed(stored[k], v)}
        if app := packed(in_scope(APP, new)):
            await remember(run._attempt, shared, Memory(state=app))
        result = run.finish(state, state, run.memory and Memory(state=packed(in_scope(USER, new))))
        run._stored_output = lasting(state)
        return result


def _message_and_state(request: Request[Any, Node]) -> tuple[str | None, dict[str, Any]]:
    """Check the arguments of a pipeline's `run`, and return the user's message and the initial state."""
    request.check_extra(["state", "ui"])
    if request.tools or request.max_turns or request.options.code_mode or request.options.memory_window is not None:
        raise ConfigError(
            "tools=, max_turns=, code_mode= and memory_window= are an agent's options. Pass them to its `step`."
        )
    message, state = request.input, request.extra.get("state")
    if isinstance(message, Mapping) and state is None:
        message, state = None, message
    state = {} if state is None else state
    if not (isinstance(message, str | None) and isinstance(state, Mapping) and all(isinstance(k, str) for k in state)):
        raise ConfigError("A pipeline takes the user's message as text, and state= as a dict with text keys.")
    client = request.extra.get("ui")
    return message, {**state, **({} if client is None else ui.from_client(client))}


def _identity(message: str | None, state: State) -> DigestedInput:
    return DigestedInput(lambda digest_of: [message, digest_of(lasting(state))] if lasting(state) else message)


async def apply_node(transform: Node, state: State, message: str | None) -> dict[str, Any]:
    """Apply a transform to a state that the caller keeps, with no stored `app:` or `user:` keys."""
    call = current_call.get()
    outside = RunOptions(durable=False) if current_namespace() is None else RunOptions()
    options = call.options.for_sub_agent() if call else outside
    async with open_run(sdk=SDK, name=transform.__name__, input=_identity(message, state), options=options) as run:
        after = await Walk(run, transform, message).apply(state)
        run.finish(None, None)  # The state is the caller's to keep, and may hold a token.
        return after


entrypoints = Entrypoints(_run)
