"""Running a transform as a durable pipeline."""

import asyncio
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from .._codec import digest, jsonable
from .._digests import Digest, values_digest
from .._entrypoints import Entrypoints, Request
from .._errors import ConfigError, ToolError, UnstorableResultError
from .._flyte import references
from .._flyte.sync import call_any
from .._records.paths import StepPath
from .._records.state import PIPELINE
from .._run.memory import Memory, recall, remember
from .._run.options import RunOptions
from .._run.outcome import Outcome
from .._run.run import DigestedInput, Run, open_run
from .._run.scope import CallScope, current_call, current_namespace, holding
from .._run.step import check_may_act
from .._run.steps import Call
from .._usage import RunResult
from . import contract, paths, ui
from .change import APP, TEMP, USER, Change, CheckError, State, differs, lasting
from .nodes import Both, Capture, Chain, Leaf, Node, Switch
from .paths import Position
from .record import Note, recorded
from .step import Step

SDK = PIPELINE
T = TypeVar("T")


async def _run(request: Request[Any, Node]) -> RunResult[Any]:
    message, given = _start(request)
    pipeline = request.agent
    assert pipeline is not None
    name, options = request.name or pipeline.__name__, request.options
    if options.memory_key is not None:
        options = replace(options, memory_window=0)
    async with open_run(sdk=SDK, name=name, input=_identity(message, given), options=options) as run:
        shared = await recall(run._attempt, "app", SDK, APP + name, 0)
        stored = _scope(APP, shared.memory.state) | _scope(USER, run.memory.state if run.memory else {})
        contract.check(pipeline, start := stored | given)
        state = await _Walk(run, pipeline, message).apply(start)
        new = {key: value for key, value in state.items() if key not in stored or differs(stored[key], value)}
        if app := Outcome.of(name, _scope(APP, new)).value:
            await remember(run._attempt, shared, Memory(state=app))
        result = run.finish(state, state, run.memory and Memory(state=Outcome.of(name, _scope(USER, new)).value))
        run._stored_output = lasting(state)
        return result


def _start(request: Request[Any, Node]) -> tuple[str | None, dict[str, Any]]:
    request.check_extra(["state", "ui"])
    if request.tools or request.max_turns or request.options.code_mode or request.options.memory_window is not None:
        raise ConfigError("tools=, max_turns=, code_mode= and memory_window= are an agent's. Give them to its step.")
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


def _scope(prefix: str, state: State) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key.startswith(prefix)}


async def apply_node(transform: Node, state: State, message: str | None) -> dict[str, Any]:
    """Apply a transform to a state that the caller keeps, with no stored `app:` or `user:` keys."""
    call = current_call.get()
    outside = RunOptions(durable=False) if current_namespace() is None else RunOptions()
    options = call.options.for_sub_agent() if call else outside
    async with open_run(sdk=SDK, name=transform.__name__, input=_identity(message, state), options=options) as run:
        after = await _Walk(run, transform, message).apply(state)
        run.finish(None, None)  # The state is the caller's to keep, and may hold a token.
        return after


class _Walk:
    """Runs a pipeline's nodes."""

    def __init__(self, run: Run, root: Node, message: str | None) -> None:
        self._run = run
        self._root = root
        self._message = message
        nodes = dict(paths.nodes(root))
        namesakes = Counter(node.__name__ for node in nodes.values())
        notes = {
            position: Note(
                asked="",
                target=node.target(),
                settings=node.configuration(values_digest),
                namesakes=namesakes[node.__name__],
            )
            for position, node in nodes.items()
        }
        self._paths = paths.assign(run._attempt, root, notes)
        self._notes = {self._paths[position]: note for position, note in notes.items()}
        for node in nodes.values():
            if isinstance(node, Step) and node.tool:
                node.tool.check(run.options)

    async def apply(self, state: State) -> dict[str, Any]:
        self._run._attempt.given |= references.collect(state)
        return (await self._change(self._root, (), state)).apply(state)

    async def _change(self, node: Node, position: Position, state: State) -> Change:
        if isinstance(node, Chain):
            net = Change()
            for index, part in enumerate(node.parts):
                change = await self._change(part, (*position, index), state)
                net, state = net.then(change), change.apply(state)
            return net
        if isinstance(node, Both):
            sides = (self._change(part, (*position, index), state) for index, part in enumerate(node.parts))
            changes = await asyncio.gather(*sides, return_exceptions=True)  # A side that fails lets the others finish.
            if errors := [change for change in changes if isinstance(change, BaseException)]:
                raise errors[0]
            return functools.reduce(Change.beside, changes)  # type: ignore[arg-type, return-value]
        path = self._paths[position]
        if isinstance(node, Switch):
            label = await self._named(path, self._choice(node, path, state))
            if label is None or (route := node.route(label)) is None:
                return Change()
            return await self._change(route, (*position, list(node.routes).index(label)), state)
        return await self._named(path, self._single(node, path, state))

    async def _named(self, path: StepPath, work: Awaitable[T]) -> T:
        try:
            return await work
        except CheckError as error:
            raise ValueError(f"The step `{path}` failed: {error}") from error.__cause__
        except Exception as error:
            error.add_note(f"In the step `{path}` of run {self._run.id!r}.")
            raise

    async def _choice(self, node: Switch, path: StepPath, state: State) -> str | None:
        if node.key is not None:
            return node.choose(state)

        async def execute() -> Outcome:
            return Outcome(value=await call_any(node.choose, state))

        label: str | None = (await self._record(node, path, state, execute)).value
        return label

    async def _single(self, node: Node, path: StepPath, state: State) -> Change:
        if isinstance(node, Step):
            return await self._step(node, path, state)
        if isinstance(node, Capture):
            return Change({} if self._message is None else {node.key: self._message})
        if isinstance(node, Leaf) and node.calls_user:
            return await self._changing(node, path, state, lambda: call_any(node._change, state))
        for message in node.messages(state) if isinstance(node, ui.ToUi) else ():
            self._run._attempt.emit("ui_update", path, message=message)
        return node._change(state)

    async def _step(self, node: Step, path: StepPath, state: State) -> Change:
        inputs = node.inputs(state)

        async def change() -> Change:
            outcome = await node.execute(inputs, self._message)
            if outcome.failed:
                raise ToolError(outcome.text)
            if node.key is None:
                return Change.of(outcome.value, state, node.__name__)
            if outcome.media_type:
                raise UnstorableResultError(f"`{node.__name__}` returned bytes, and state is JSON. Return a File.")
            return Change({node.key: outcome.value})

        made = await self._changing(node, path, state, change)
        if node.key is None:
            return made
        return Change({node.key: Outcome(value=made.updates[node.key]).as_type(node.returns)})

    async def _changing(
        self, node: Node, path: StepPath, state: State, work: Callable[[], Awaitable[Change]]
    ) -> Change:
        """Record a change without its `temp:` keys. A replay does the work again for those."""
        live: list[Change] = []

        async def execute() -> Outcome:
            live.append(change := await work())
            kept = None if change.kept is None else sorted(change.kept)
            more = {"kept": kept, "removed": sorted(change.removed), "temp": bool(_scope(TEMP, change.updates))}
            return Outcome.of(node.__name__, lasting(change.updates), extra=more)

        outcome = await self._record(node, path, state, execute)
        more, updates = outcome.extra, outcome.value
        if more["temp"] and not live:
            if isinstance(node, Step):
                node.check_repeatable()
                check_may_act(self._run._attempt, f"`{path}`, whose temp: key is not stored")
            with holding(current_call, CallScope.of(self._run._attempt, path)):
                live.append(await work())
        updates = updates | _scope(TEMP, live[0].updates) if live else updates
        return Change(updates, None if more["kept"] is None else frozenset(more["kept"]), frozenset(more["removed"]))

    async def _record(
        self, node: Node, path: StepPath, state: State, execute: Callable[[], Awaitable[Outcome]]
    ) -> Outcome:
        read = {key: value for key, value in lasting(state).items() if node.reads is None or key in node.reads}
        call = Call(path, node.__name__, {} if node.reads is None else jsonable(read))

        def describe(digest_of: Digest) -> Note:
            settings = ""
            if isinstance(node, Step):
                settings = digest([node.configuration(digest_of), self._message if node.tool is None else None])
            return replace(self._notes[path], asked=digest([settings, digest_of(read)]))

        return await recorded(self._run._attempt, path, call, describe, execute)


entrypoints = Entrypoints(_run)
