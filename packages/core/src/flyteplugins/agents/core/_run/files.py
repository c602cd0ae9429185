"""Where a run's steps meet its folder. `_folder` has the mechanics, and `files_resume` the start of an attempt."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from .._flyte.context import current_task
from .._folder import diff
from .._folder.history import History, StepKey
from .._folder.hold import Hold, current_hold, pausing
from .._folder.recorder import Recorder
from .._folder.tree import Changes
from .._records.paths import StepPath
from .attempt import Attempt
from .edits import first_versions
from .lingering import uncancelled

DIFF_LIMIT = 10_000


def key_of(attempt: Attempt, path: StepPath, generation: int) -> StepKey:
    assert attempt.folder
    return StepKey("" if attempt.run_id == attempt.folder.run_id else attempt.run_id, str(path), generation)


@contextlib.asynccontextmanager
async def changing_files(attempt: Attempt, path: StepPath, generation: int) -> AsyncIterator[None]:
    """Give a step the folder to itself, and capture its changes as the block ends. Record its result after that."""
    if (folder := attempt.folder) is None:
        yield
        return
    outer = _hold_around(attempt)
    steps = (*(outer.steps if outer and outer.folder is folder else ()), key_of(attempt, path, generation))
    hold = attempt.holds[path] = Hold(folder, steps, functools.partial(_report, attempt, path))
    async with pausing(outer):
        token = current_hold.set(hold)
        try:
            await hold.take()
            if attempt.activity.supervisor.is_draining:  # It may have been queued since before the drain.
                async with hold.paused():
                    await attempt.activity.at(path).admit()
            try:
                yield
            except Exception:
                await hold.fail()
                raise
            with uncancelled():  # The step has acted, so a cancellation must not cost it its result.
                await hold.finish()
        finally:
            hold.abandon()
            current_hold.reset(token)
            attempt.holds.pop(path, None)


def is_captured(attempt: Attempt, file: Path) -> bool:
    return attempt.folder is not None and file.resolve().is_relative_to(attempt.folder.root)


def _hold_around(attempt: Attempt) -> Hold | None:
    """The step that a new one is within: a call of the same run, as in code mode, or the call that started the run."""
    hold = current_hold.get()
    return hold if hold in attempt.holds.values() else attempt.outer_hold


async def _report(attempt: Attempt, path: StepPath, before: Changes, after: Changes) -> None:
    assert attempt.folder
    if files := diff.summary(before, after):
        has_report = attempt.options.observability and current_task()
        text = await diff.unified(attempt.folder.store, before, after, limit=DIFF_LIMIT) if has_report else None
        attempt.emit("files", path, files=list(files), diff=text)


async def before_live_step(attempt: Attempt) -> None:
    """Make sure that the files are as the recorded steps left them, which a mere replay does not need."""
    await attempt.edits.check(attempt.run_id, attempt.state, attempt.options)
    if (folder := attempt.folder) and folder.when_live:
        async with folder.alone():
            while folder.when_live:  # Another step may have done it meanwhile.
                await folder.when_live[0]()
                del folder.when_live[0]


async def after_replay(attempt: Attempt, path: StepPath, generation: int) -> None:
    """Make a replayed step's changes again, if they were undone along with the unfinished call around it."""
    assert attempt.folder
    folder, key = attempt.folder, key_of(attempt, path, generation)
    if not (captures := [one for one in folder.postponed if key in one.steps]):
        return
    steps, paths = captures[0].steps, {path for one in captures for path in one.changes}
    async with _alone(attempt, folder):
        wanted = History([*folder.history.standing(), *captures], folder.history.rescues)
        comparison = await folder.compare(history=wanted)
        await folder.restore(comparison, comparison.differing & paths)
        await folder.capture(steps[: steps.index(key) + 1], repeats=[one.number for one in captures])


async def before_redo(attempt: Attempt, is_redone: Callable[[StepPath], bool]) -> None:
    """Undo the changes of the steps that `on_drift="rerun"` is about to do again."""
    if (folder := attempt.folder) is None:
        return
    await before_live_step(attempt)
    run = key_of(attempt, StepPath(), 0).run
    captures = [
        one
        for one in folder.history.standing()
        if any(step.run == run and is_redone(StepPath(step.path).without_generations()) for step in one.steps)
    ]
    if dropped := [one.number for one in captures]:
        async with _alone(attempt, folder):
            comparison = await folder.compare(dropped)
            await folder.restore(comparison, comparison.differing & {path for one in captures for path in one.changes})
            await folder.capture(dropped=dropped)


@contextlib.asynccontextmanager
async def _alone(attempt: Attempt, folder: Recorder) -> AsyncIterator[None]:
    async with pausing(_hold_around(attempt)), folder.alone():
        yield


async def hand_edits_to_outer_call(attempt: Attempt) -> None:
    """Let the call around a run guard the files that the run has edited, unless an outer run captures them."""
    if (outer := attempt.outer) is None or outer.journal is None:
        return
    edits, folder = attempt.edits, attempt.folder
    await edits.check(attempt.run_id, attempt.state, attempt.options)  # The call goes on live, even after a replay.
    first = {path: versions[0] for path, versions in edits.recorded(attempt.state).items()}
    first |= first_versions(folder) if folder and folder.run_id == attempt.run_id else {}
    outer.edits.take_over({path: version for path, version in first.items() if not is_captured(outer, path)})
