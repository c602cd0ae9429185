"""Goes through a pipeline's nodes, and records or replays each one's change to the state."""

import asyncio
import functools
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from types import GenericAlias
from typing import Any, TypeVar

from .._codec import digest, is_type
from .._digests import Digest, values_digest
from .._flyte import references
from .._flyte.sync import call_any
from .._records.paths import StepPath
from .._run.lingering import in_thread, watched
from .._run.outcome import Outcome
from .._run.run import Run
from .._run.scope import CallScope, current_call, holding
from .._run.step import check_may_act
from .._run.steps import Call
from .._values.shape import shown
from . import paths, ui
from .change import TEMP, Change, CheckError, State, copied, in_scope, lasting
from .edits import ReplayedEdits, edits_since, is_unedited
from .nodes import Both, Capture, Chain, Leaf, Node, Switch
from .paths import Position
from .record import Note, is_recorded, recorded
from .shared import SharedObjects, unshared
from .step import Step
from .values import as_changes, as_declared, from_outcome, to_outcome

T = TypeVar("T")


class Walk:
    """Runs a pipeline's nodes."""

    def __init__(self, run: Run, root: Node, message: str | None) -> None:
        self._run = run
        self._root = root
        self._message = message
        self.objects = SharedObjects()
        self._edits = ReplayedEdits()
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
        if self._run._attempt.journal:
            self.objects.add_given(state)
        change = await self._change(self._root, (), state)
        self._edits.check(self._run.id)
        return change.apply(state)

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
            label = await self._naming_step_in_errors(path, self._choose_route(node, path, state))
            if label is None or (route := node.route(label)) is None:
                return Change()
            return await self._change(route, (*position, list(node.routes).index(label)), state)
        return await self._naming_step_in_errors(path, self._leaf_change(node, path, state))

    async def _naming_step_in_errors(self, path: StepPath, work: Awaitable[T]) -> T:
        try:
            return await work
        except CheckError as error:
            raise ValueError(f"The step `{path}` failed: {error}") from error.__cause__
        except Exception as error:
            error.add_note(f"In the step `{path}` of run {self._run.id!r}.")
            raise

    async def _choose_route(self, node: Switch, path: StepPath, state: State) -> str | None:
        if node.key is not None:
            return node.choose(state)

        async def execute() -> Outcome:
            return Outcome(value=await _in_thread(node.choose, state))

        label: str | None = (await self._record(node, path, state, execute)).value
        return label

    async def _leaf_change(self, node: Node, path: StepPath, state: State) -> Change:
        if isinstance(node, Step):
            return await self._step_change(node, path, state)
        if isinstance(node, Capture):
            return Change({} if self._message is None else {node.key: self._message})
        if isinstance(node, Leaf) and node.calls_user:
            return await self._recorded_change(node, path, state, lambda: _in_thread(node._change, state))
        for message in node.messages(state) if isinstance(node, ui.ToUi) else ():
            self._run._attempt.emit("ui_update", path, message=message)
        return node._change(state)

    async def _step_change(self, node: Step, path: StepPath, state: State) -> Change:
        inputs = node.inputs(state)

        async def change() -> Change:
            result = await node.execute(inputs, self._message)
            if node.key is None:
                with Outcome.reading(node.__name__, result):
                    result = as_changes(result)
                return Change.of(result, state, node.__name__)
            return Change({node.key: as_declared(result, node.returns)})

        return await self._recorded_change(node, path, state, change)

    async def _recorded_change(
        self, node: Node, path: StepPath, state: State, work: Callable[[], Awaitable[Change]]
    ) -> Change:
        """Record or replay the change that `work` makes. A replay reruns it for `temp:` keys, which are not stored."""
        live: list[Change] = []

        async def execute() -> Outcome:
            before = self.objects.digests(read := _read_by(node, state))
            self._edits.check(self._run.id, read)  # For a recorded step that drift makes run again.
            snapshots = self.objects.snapshots(read)
            change = await work()
            # An object that was edited in place counts as written, or a replay would lose the edit.
            edited = self.objects.edits(state, read, before)
            in_place = {key: it for key, it in edited.items() if change.keeps(key)}
            others = {key: edits_since(was, read[key], key) for key, was in snapshots.items() if key not in edited}
            live.append(change := replace(change, updates=unshared(in_place | change.updates, state)))
            kept = None if change.kept is None else sorted(change.kept)
            extra: dict[str, Any] = {
                "kept": kept,
                "removed": sorted(change.removed),
                "temp": bool(in_scope(TEMP, change.updates)),
            }
            if edits := {key: record for key, record in others.items() if record}:
                extra["edits"] = edits
            with Outcome.reading(node.__name__, change.updates):
                updates = copied(lasting(change.updates))
            return to_outcome(self._run._attempt, node.__name__, updates, extra)

        outcome = await self._record(node, path, state, execute)
        extra, updates = outcome.extra, from_outcome(outcome, _declared_updates(node))
        self.objects.add(updates)
        edits = {} if live else {key: record for key, record in extra.get("edits", {}).items() if key in state}
        may_redo = self._run.options.on_drift == "rerun" and node.is_repeatable
        redo = extra["temp"] or (may_redo and any(is_unedited(state[key], record) for key, record in edits.items()))
        if redo and not live:
            if isinstance(node, Step):
                node.check_repeatable()
                check_may_act(self._run._attempt, f"`{path}`, whose temp: key or edit in place is not stored")
            self._edits.check(self._run.id, _read_by(node, state))
            with holding(current_call, CallScope.of(self._run._attempt, path)):
                live.append(await work())
        else:
            for key, record in edits.items():
                self._edits.repeat(path, key, state[key], record)
        updates = updates | in_scope(TEMP, live[0].updates) if live else updates
        return Change(updates, None if extra["kept"] is None else frozenset(extra["kept"]), frozenset(extra["removed"]))

    async def _record(
        self, node: Node, path: StepPath, state: State, execute: Callable[[], Awaitable[Outcome]]
    ) -> Outcome:
        read = _read_by(node, state)
        call = Call(path, node.__name__, {} if node.reads is None else {key: shown(it) for key, it in read.items()})

        def describe(digest_of: Digest) -> Note:
            settings = ""
            if isinstance(node, Step):
                settings = digest([node.configuration(digest_of), self._message if node.tool is None else None])
            return replace(self._notes[path], asked=digest([settings, digest_of(read)]))

        if not is_recorded(self._run._attempt, path):
            self._edits.check(self._run.id, read)  # Before the step counts as started.
        return await recorded(self._run._attempt, path, call, describe, execute, repeatable=node.is_repeatable)


async def _in_thread(function: Callable[[State], Any], state: State) -> Any:
    with in_thread():
        return await call_any(watched(function), state)


def _read_by(node: Node, state: State) -> dict[str, Any]:
    return {key: value for key, value in lasting(state).items() if node.reads is None or key in node.reads}


def _declared_updates(node: Node) -> Any:
    if isinstance(node, Step) and node.key is not None and is_type(node.returns):
        return GenericAlias(dict, (str, node.returns))
    return Any
