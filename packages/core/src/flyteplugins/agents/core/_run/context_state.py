"""Where a run's calls meet its `context=` or `deps=`. `_context` has the mechanics."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from .._codec import Json
from .._context.record import name_of
from .._context.snapshot import Edit
from .._context.tracker import Tracker, Window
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
        after: The calls of its turn that have finished since it began. With `follows_changes`, one of them
            has recorded some.
        on_replay: The tool's option, if it has one.
        wraps_steps: Running it again only replays the steps within it, as for a sub-agent or `run_code`.
        must_revisit: One of those steps is needed in a replay, because its record cannot restore the context.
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

    def watch(self, work: Awaitable[T]) -> Awaitable[T]:
        for tracker, window in self.windows.values():
            work = tracker.watch(window, work)
        return work

    def note_thread(self) -> None:
        for _, window in self.windows.values():
            window.in_thread, window.is_exact = True, False

    async def finish(self) -> Json:
        """Return the `context` of the call's record."""
        attempt, windows = self.attempt, self.windows.values()
        if context_order.is_any_returning(attempt, self.path) and any(one.has_changed(w) for one, w in windows):
            await context_order.wait_for_returns(attempt, self.path)
        record: dict[str, Json] = {"on_replay": self.on_replay, "revisit": self.must_revisit}
        for keyword, (tracker, window) in self.windows.items():
            self._add_changes(record, keyword, tracker, window)
        if self.outer and (record.get("lost") or self.on_replay == "rerun" or self.must_revisit):
            self.outer.must_revisit |= self.outer.wraps_steps
        beside = [call for call in attempt.context.running if call is not self and call.path.parent == self.path.parent]
        has_changes = bool(record.get("objects") or record.get("lost"))
        if has_changes or self.follows_changes:
            record |= {"after": self.after, "beside": [call.path for call in beside]}
        for call in beside:
            call.after.append(self.path)
            call.follows_changes |= has_changes
        if windows:
            attempt.context.returning.add(self.path)
        return {key: value for key, value in record.items() if value} or None

    def _add_changes(self, record: dict[str, Json], keyword: str, tracker: Tracker, window: Window) -> None:
        written, changes = tracker.finish(window, keyword)
        if self.on_replay == "rerun":  # What it loads need not be stored, but a replay must not go on without it.
            lost = {name_of(keyword, path): "was not stored" for path in (*written.paths, *written.lost)}
        else:
            lost = {name_of(keyword, path): why for path, why in written.lost.items()}
            if changes:
                record.setdefault("objects", {})[keyword] = changes
        for name, why in lost.items():
            tools = sorted(
                {self.tool, *(other.tool for other in window.beside if not (other.is_exact and not other.own))}
            )
            record.setdefault("lost", []).append([name, why, tools])
            if not (self.wraps_steps or self.on_replay or any(map(self.attempt.context.option_of, tools))):
                _warn(self.attempt, f"{_loss(self.tool, name, why)} This run cannot be resumed without it. {_ADVICE}")
        if written.renewed and not (self.on_replay or self.wraps_steps):
            names = "`, `".join(written.renewed)
            _warn(self.attempt, f"`{self.tool}` changed `{names}`. A client or a credential is not stored or restored.")
        if written.inexact and self.on_replay != "rerun":
            _warn(self.attempt, written.inexact[0])
        if changes and any(not other.is_exact for other in window.beside):
            record["mixed"] = True
        if changes and (mixed := self.attempt.context.mixed.get(self.path)):
            self._warn_of_repeats(mixed & _targets(keyword, changes))

    def _warn_of_repeats(self, names: set[str]) -> None:
        if names:
            _warn(
                self.attempt,
                f"`{self.tool}` ran again and changed `{'`, `'.join(sorted(names))}`. It was running in a thread when "
                "a call beside it was recorded, so that record may hold the same change already. Check the value.",
            )


_current: ContextVar[Changing | None] = ContextVar("flyteplugins.agents.changing", default=None)


@contextlib.contextmanager
def changing(attempt: Attempt, path: StepPath, tool: str) -> Iterator[Changing]:
    """Watch the run's contexts while a call runs."""
    state, outer = attempt.context, _current.get()
    call = Changing(attempt, path, tool, outer, state.option_of(tool))
    if outer and (attempt.is_sub_agent or attempt is outer.attempt):
        outer.wraps_steps = True
    with contextlib.ExitStack() as stack:
        for keyword, tracker in state.trackers.items():
            around = [
                window for one in _with_outer(outer) for known, window in one.windows.values() if known is tracker
            ]
            call.windows[keyword] = tracker, stack.enter_context(tracker.window(tool, around))
        stack.enter_context(on_thread(call.note_thread))
        stack.callback(_current.reset, _current.set(call))
        state.running.append(call)
        stack.callback(state.running.remove, call)
        yield call


def note_on_replay(tool: str, option: str | None) -> None:
    """Record a running tool's option, for a replay that only knows it as a plain function of the SDK's."""
    if option and (call := _current.get()) and call.tool == tool:
        call.on_replay = call.on_replay or option


async def replay(attempt: Attempt, entry: CallFinished, run_again: Callable[[], Awaitable[str | None]]) -> None:
    """Leave the run's contexts as a recorded call did. `run_again` executes the call, and gives its error if it fails.

    Raises:
        UnstorableResultError: The call changed something that was not stored, and its tool has no `on_replay`.
    """
    state, record = attempt.context, entry.context or {}
    option = state.option_of(entry.tool, record.get("on_replay"))
    if attempt.stores.replay:  # It only checks a record, and runs no tool.
        option = "skip"
    await context_order.wait_for_turn(attempt, after=record.get("after", []), beside=record.get("beside", []))
    has_changed = bool(record.get("objects") or record.get("lost"))
    if record.get("mixed"):
        targets = {
            name for keyword, changes in record.get("objects", {}).items() for name in _targets(keyword, changes)
        }
        for path in record.get("beside", ()):
            state.mixed.setdefault(path, set()).update(targets)
    if (option == "rerun" and (has_changed or not entry.failed)) or (record.get("revisit") and option != "skip"):
        if (error := await run_again()) is not None and not entry.failed:
            raise UnstorableResultError(
                printable(f"`{entry.tool}` ({entry.path} of run {attempt.run_id!r}) had to run again to restore its ")
                + printable(f"effects, and it failed: {error}")
            )
        return
    problems = [
        _loss(entry.tool, name, why)
        for name, why, tools in record.get("lost", ())
        if not any(map(state.option_of, tools))
    ]
    for keyword, changes in record.get("objects", {}).items():
        if tracker := state.trackers.get(keyword):
            problems += tracker.restore(keyword, changes)
    if problems and option != "skip":
        raise UnstorableResultError(printable(f"Run {attempt.run_id!r} cannot go on. {problems[0]} ") + _ADVICE)
    first = attempt.state.first_attempt
    if state.trackers and not (option or record) and first and first.format == 1:
        _warn(
            attempt,
            f"Run {attempt.run_id!r} was recorded by a release that did not store what tools change in "
            f"{' or '.join(f'{keyword}=' for keyword in state.trackers)}. This replay does not restore that.",
        )


def _with_outer(call: Changing | None) -> Iterator[Changing]:
    while call:
        yield call
        call = call.outer


def _targets(keyword: str, record: Json) -> set[str]:
    """The names of the fields that a record changes. An appended item counts as its list."""
    paths = (path[:-1] if edit == Edit.APPEND else path for edit, path, _ in record["changes"])
    return {name_of(keyword, tuple(path)) for path in paths}


def _loss(tool: str, name: str, why: str) -> str:
    return f"`{tool}` changed `{name}`, which cannot be restored: it, or a part of it, {why}."


def _warn(attempt: Attempt, message: str) -> None:
    if message not in attempt.context.warnings:
        attempt.context.warnings.add(message)
        logger.warning("%s", printable(message))
