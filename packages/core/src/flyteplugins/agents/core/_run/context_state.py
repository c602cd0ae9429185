"""Where a run's calls meet its `context=` or `deps=`. `_context` has the mechanics."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from .._codec import Json
from .._context.snapshot import name_of
from .._context.tracker import Finding, Tracker, Window
from .._errors import UnstorableResultError
from .._records.entries import CallFinished
from .._records.paths import StepPath
from .._text import logger, printable
from . import context_order
from .attempt import Attempt
from .lingering import on_thread

T = TypeVar("T")

_ADVICE = (
    'If the tool only loads things, give it tool(..., on_replay="rerun"), and a replay runs it again for that. If the '
    'loss does not matter, give it on_replay="skip".'
)


@dataclass(eq=False)
class Changing:
    """A call that is running live.

    Attributes:
        windows: Its window on each context, by the context's keyword.
        after: The calls of its turn that a replay must restore first, and whose hooks it must let run. With
            `follows_changes`, one of them has recorded some.
        on_replay: The tool's option, if it has one.
        wraps_steps: Running it again only replays the steps within it, as for a sub-agent or `run_code`.
        must_revisit: One of those steps is needed in a replay, because its record cannot restore the context.
        closing: Closes its windows.
    """

    attempt: Attempt
    path: StepPath
    tool: str
    outer: "Changing | None"
    on_replay: str | None
    windows: dict[str, tuple[Tracker, Window]] = field(default_factory=dict)
    after: list[str] = field(default_factory=list)
    follows_changes: bool = False
    wraps_steps: bool = False
    must_revisit: bool = False
    has_raised: bool = False
    closing: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    async def watch(self, work: Callable[[], Awaitable[T]], skip: int = 0) -> T:
        """Do the call's work under the tracker of each of its contexts, after the first `skip`."""
        if not (windows := list(self.windows.values())[skip:]):
            return await work()
        tracker, window = windows[0]
        return await tracker.watch(window, self.watch(work, skip + 1))

    def note_thread(self) -> None:
        for _, window in self.windows.values():
            window.in_thread, window.is_exact = True, False

    async def finish(self) -> Json:
        """Return the `context` of the call's record."""
        attempt, windows = self.attempt, self.windows.values()
        if attempt.context.ended.has_any(self.path.parent) and any(one.has_changed(w) for one, w in windows):
            await context_order.wait_for_returns(attempt, self.path)
        record: dict[str, Json] = {"on_replay": self.on_replay, "revisit": self.must_revisit}
        for keyword, (tracker, window) in self.windows.items():
            if finding := tracker.finish(window, keyword):
                self._add(record, keyword, window, finding)
        if self.outer and (record.get("lost") or self.on_replay == "rerun" or self.must_revisit):
            self.outer.must_revisit |= self.outer.wraps_steps
        beside = [call for call in attempt.context.running if call is not self and call.path.parent == self.path.parent]
        if has_changes := "objects" in record:
            self._follow_those_ended()
        if has_changes or self.follows_changes:
            record |= {"after": self.after, "beside": [call.path for call in beside]}
        for call in beside:
            call.after.append(self.path)
            call.follows_changes |= has_changes
        if windows:
            attempt.context.ended.add(self.path, None)
        return {key: value for key, value in record.items() if value} or None

    def _follow_those_ended(self) -> None:
        """The call's record may hold what their hooks changed. A later call then only has to follow this one."""
        state, known = self.attempt.context, {self.path, *self.after}
        self.after += [other for other in state.ended.take(self.path.parent) if other not in known]
        state.last_change[self.path.parent] = self.path

    def _add(self, record: dict[str, Json], keyword: str, window: Window, finding: Finding) -> None:
        written, state = finding.written, self.attempt.context
        reasons = written.lost
        record.setdefault("objects", {})[keyword] = finding.record
        if self.on_replay == "rerun":  # What it loads need not be stored, but a replay must not go on without it.
            reasons = dict.fromkeys(finding.fields, "was not stored")
            record["objects"][keyword] = finding.record | {"changes": []}
        tools = sorted({self.tool, *(other.tool for other in window.beside if other.own or not other.is_exact)})
        lost = [(name_of(keyword, path), why, tools) for path, why in reasons.items()]
        record.setdefault("lost", []).extend(lost)
        record.setdefault("mixed", []).extend(sorted(name_of(keyword, path) for path in finding.unsure))
        for call in state.running:
            if paths := keyword in call.windows and finding.tangled.get(call.windows[keyword][1]):
                record.setdefault("tangled", {})[call.path] = sorted(name_of(keyword, path) for path in paths)
        _warn_of_repeats(self.attempt, self.path, self.tool, {name_of(keyword, path) for path in finding.fields})
        if self.on_replay or self.wraps_steps:
            return
        for name, why, _ in [] if any(state.option_of(self.path, tool) for tool in tools) else lost:
            _warn(self.attempt, f"{_loss(self.tool, name, why)} This run cannot be resumed without it. {_ADVICE}")
        if names := "`, `".join(written.renewed):
            _warn(self.attempt, f"`{self.tool}` changed `{names}`. A login or a client is not stored or restored.")
        if written.inexact:
            _warn(self.attempt, written.inexact[0])


_current: ContextVar[Changing | None] = ContextVar("flyteplugins.agents.changing", default=None)


@contextlib.contextmanager
def changing(attempt: Attempt, path: StepPath, tool: str) -> Iterator[Changing]:
    """Watch the run's contexts while a call runs."""
    state, outer = attempt.context, _current.get()
    call = Changing(attempt, path, tool, outer, state.option_of(path, tool))
    call.after += state.follows.pop(path, ())
    if (last := state.last_change.get(path.parent, path)) not in (path, *call.after):
        call.after.append(last)
    call.follows_changes = bool(call.after)
    if outer and (attempt.is_sub_agent or attempt is outer.attempt):
        outer.wraps_steps = True
    earlier = state.raised.pop(path, {})
    with contextlib.ExitStack() as stack:
        state.running.append(call)
        stack.callback(_end, call)
        for keyword, tracker in state.trackers.items():
            around = [
                window for one in _with_outer(outer) for known, window in one.windows.values() if known is tracker
            ]
            opening = tracker.window(tool, around, earlier.get(keyword, ()))
            call.windows[keyword] = tracker, call.closing.enter_context(opening)
        stack.enter_context(on_thread(call.note_thread))
        stack.callback(_current.reset, _current.set(call))
        try:
            yield call
        except Exception:
            call.has_raised = True
            raise


def _end(call: Changing) -> None:
    """A call that raised counts as running until those beside it end, so that their records lack its changes."""
    state, ended = call.attempt.context, [] if call.has_raised else [call]
    rest = [one for one in state.running if one.path.parent == call.path.parent and one not in ended]
    for one in ended + (rest if all(one.has_raised for one in rest) else []):
        if one.has_raised and one.windows:  # A hook may try it again or answer for it, and its changes then stand.
            state.raised[one.path] = {keyword: window.baselines for keyword, (_, window) in one.windows.items()}
            state.follows[one.path] = [StepPath(other) for other in one.after]
        state.running.remove(one)
        one.closing.close()


def note_on_replay(tool: str, option: str | None) -> None:
    """Record a running tool's option, for a replay that only knows it as a plain function of the SDK's."""
    if option and (call := _current.get()) and call.tool == tool:
        call.on_replay = call.on_replay or option


async def replay(attempt: Attempt, entry: CallFinished, run_again: Callable[[], Awaitable[str | None]] | None) -> None:
    """Leave the run's contexts as a recorded call did. `run_again` executes the call, and gives its error if it fails.

    Raises:
        UnstorableResultError: The call changed something that was not stored, and its tool has no `on_replay`.
    """
    state, record = attempt.context, entry.context or {}
    option = state.option_of(entry.path, entry.tool, record.get("on_replay"))
    if attempt.stores.replay:  # It only checks a record, and runs no tool.
        option = "skip"
    await context_order.wait_for_turn(attempt, after=record.get("after", []), beside=record.get("beside", []))
    objects = [
        (name, state.trackers[name], one) for name, one in record.get("objects", {}).items() if name in state.trackers
    ]
    state.tangled |= record.get("tangled", {})
    for path in record.get("beside", ()):
        state.mixed.setdefault(path, set()).update(record.get("mixed", ()))
    if objects and all(tracker.has_applied(changes) for _, tracker, changes in objects):
        return  # This retry was given the object that the call changed.
    must_run = (option == "rerun" and (objects or not entry.failed)) or (record.get("revisit") and option != "skip")
    if must_run and run_again:
        if (error := await run_again()) is not None and not entry.failed:
            what = f"`{entry.tool}` ({entry.path} of run {attempt.run_id!r})"
            raise UnstorableResultError(printable(f"{what} had to run again for its effects, and it failed: {error}"))
        _warn_of_repeats(attempt, entry.path, entry.tool, {name for name, _, _ in record.get("lost", ())})
    else:
        lost = (loss for loss in record.get("lost", ()) if not any(state.option_of(entry.path, one) for one in loss[2]))
        problems = [_loss(entry.tool, name, why) for name, why, _ in lost]
        for keyword, tracker, changes in objects:
            problems += tracker.restore(keyword, changes, attempt.stop)
        if problems and option != "skip":
            raise UnstorableResultError(printable(f"Run {attempt.run_id!r} cannot go on. {problems[0]} ") + _ADVICE)
    for _, tracker, changes in objects:
        tracker.note_applied(changes)
    if state.trackers and not (option or record) and (first := attempt.state.first_attempt) and first.format == 1:
        given = " or ".join(f"{keyword}=" for keyword in state.trackers)
        _warn(attempt, f"Run {attempt.run_id!r} has records of format 1, which lack what tools changed in {given}.")


def check_may_repeat(attempt: Attempt, path: StepPath, tool: str) -> None:
    """Refuse to run an interrupted call again if a restored record has a part of its work."""
    if (names := attempt.context.tangled.get(path)) and not attempt.context.option_of(path, tool):
        raise UnstorableResultError(
            printable(
                f"`{tool}` ({path} of run {attempt.run_id!r}) was interrupted after it had changed `{names[0]}`. "
            )
            + "A call beside it changed that too, and has been restored with both changes. To run the tool again and "
            'repeat its change, give it tool(..., on_replay="skip"). To redo the whole turn, use `flyte agents fork`.'
        )


def _warn_of_repeats(attempt: Attempt, path: StepPath, tool: str, changed: set[str]) -> None:
    if names := "`, `".join(sorted(changed & attempt.context.mixed.get(path, set()))):
        _warn(
            attempt,
            f"`{tool}` ran again and changed `{names}`. A call that finished beside it the first time may have "
            "recorded or used the same change. Check the value.",
        )


def _with_outer(call: Changing | None) -> Iterator[Changing]:
    while call:
        yield call
        call = call.outer


def _loss(tool: str, name: str, why: str) -> str:
    return f"`{tool}` changed `{name}`, which cannot be restored: it, or a part of it, {why}."


def _warn(attempt: Attempt, message: str) -> None:
    if message not in attempt.context.warnings:
        attempt.context.warnings.add(message)
        logger.warning("%s", printable(message))
