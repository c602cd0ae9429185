"""The start of an attempt that has a folder: claim it, judge it, and bring it to where the recorded steps left it."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from .._errors import FolderError, drift_error
from .._flyte.private import run_in_thread
from .._folder import git, tree
from .._folder.heartbeat import last_writing
from .._folder.history import Capture, History, call_of, history_of
from .._folder.judge import Comparison, Verdict
from .._folder.locks import claiming
from .._folder.recorder import Recorder
from .._folder.settings import as_folder, root_of
from .._journal.choice import store_folders
from .._records.entries import Drifted
from .._text import logger, printable
from .attempt import Attempt
from .files_rollback import Interruption
from .files_unfinished import Unfinished, mixed_files, starts_anew

_AS_IT_IS = 'pass on_drift="continue" to go on with the folder as it is'


async def open_folder(attempt: Attempt) -> None:
    """Take the run's first capture, or put the folder right for a resume. Call this before any step."""
    given, journal = attempt.options.folder, attempt.journal
    if given is None or journal is None or attempt.stores.replay:
        _check_none_recorded(attempt)
        return
    settings = as_folder(given)
    if attempt.folder and root_of(settings).is_relative_to(attempt.folder.root):  # An outer run captures it already.
        return
    attempt.folder = folder = Recorder(
        settings,
        history_of(await journal.read(attempt.run_id)) if attempt.state.has_folder else History(),
        store=journal,
        run_id=attempt.run_id,
        generation=attempt.generation,
        write=attempt.write,
        store_folders=store_folders(attempt.stores),
    )
    was_missing = _make(folder.root)
    attempt.resources.enter_context(claiming(folder.root))
    attempt.resources.push_async_callback(folder.heartbeat.close)
    for outer in attempt.outer.with_outer() if attempt.outer else ():  # An SDK may not await a call that it cancels.
        outer.running.nested.append(attempt.running.closed)
    if not folder.history.captures and attempt.state.edits:  # It began without a folder, so the guard comes first.
        folder.when_live.append(functools.partial(_start, folder, was_missing=was_missing))
    elif not folder.history.captures:
        await _start(folder, was_missing=was_missing)
    elif attempt.state.finished:
        folder.when_live.append(functools.partial(_resume, attempt, folder))
        await _replay_finished(attempt, folder)
    else:
        await _resume(attempt, folder)


async def capture_at_end(attempt: Attempt) -> None:
    """Capture what has changed outside any step since the last one, such as by a hook."""
    folder = attempt.folder
    if folder and folder.run_id == attempt.run_id and not folder.when_live and folder.writers.is_free:
        async with folder.alone():
            await folder.capture()


async def before_prompt(attempt: Attempt, *, is_recorded: bool) -> None:
    """Capture what the caller has changed before a new prompt, or undo what it has changed again before an old one."""
    folder = attempt.folder
    if not is_recorded:
        await capture_at_end(attempt)
    elif folder and folder.run_id == attempt.run_id and folder.history.captures:
        async with folder.alone():
            comparison = await folder.compare()
            changed = {path for one in folder.history.standing()[1:] for path in one.changes}
            if paths := (comparison.differing & changed) - folder.changed_since_end:
                await folder.restore(comparison, paths)
                await folder.capture(only=())


def _check_none_recorded(attempt: Attempt) -> None:
    state = attempt.state
    if state.has_folder and not (state.finished or attempt.stores.replay or attempt.options._accepts_drift):
        raise drift_error(
            f"Run {attempt.run_id!r} was recorded with folder=, and has none now, so its files would not be restored.",
            'Pass folder= again, or pass on_drift="continue" to go on without.',
        )


def _make(root: Path) -> bool:
    if root.is_dir():
        return False
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FolderError(
            printable(f"folder= names {root}, which is not a folder and cannot be made: {error}")
        ) from error
    return True


async def _start(folder: Recorder, *, was_missing: bool) -> None:
    await folder.capture()
    if was_missing:
        logger.warning("The folder %s did not exist, so it was made.", printable(str(folder.root)))
    if tree.HEAD in folder.tree and folder.tree.get(git.FOLDER) == tree.IGNORED:
        logger.warning(
            "%s is a git worktree or a submodule, so its commits lie outside it and are not captured.",
            printable(str(folder.root)),
        )


async def _replay_finished(attempt: Attempt, folder: Recorder) -> None:
    """A later run, or a person, may have gone on in the folder of a finished run. That is nobody's fault."""
    comparison = await folder.compare()
    verdict = await run_in_thread(lambda: comparison.judge(set()))
    folder.changed_since_end = set(comparison.differing)
    if not verdict.conflicts and (verdict.is_fresh or folder.history.unfinished):
        folder.changed_since_end -= verdict.restore
        await folder.restore(comparison, verdict.restore)
        await folder.capture(only=())
        if names := {path for path in verdict.restore if tree.is_pointer(path) or not git.is_own_file(path)}:
            logger.warning(
                "Run %r has finished, so these were restored as it left them: %s.", attempt.run_id, tree.named(names)
            )
        _warn_of_ignored(attempt, comparison)
    elif verdict.conflicts and not attempt.is_in_job:
        logger.warning(
            "Run %r has finished, and its folder has changed since, so it is left as it is: %s.",
            *(attempt.run_id, tree.named(verdict.conflicts)),
        )


async def _resume(attempt: Attempt, folder: Recorder) -> None:
    unfinished, writing = Unfinished(attempt), await last_writing(folder.store, folder.run_id)
    if writing and not (await unfinished.runs_again(writing.steps) or unfinished.is_unsafe(writing.steps)):
        writing = None
    await unfinished.find(folder.history)
    dropped = [one.number for one in unfinished.dropped]
    comparison = await folder.compare(dropped)
    interruption = await Interruption.of(folder, writing, dropped, comparison) if writing else None
    changed = interruption.blame.calls if interruption else set()
    is_unsafe = bool(writing and unfinished.is_unsafe(writing.steps))
    captured = {path for one in folder.history.standing() if unfinished.is_unsafe(one.steps) for path in one.changes}
    interrupted, unsafe = (set(), changed) if is_unsafe else (changed, set())
    verdict = await run_in_thread(lambda: comparison.judge(interrupted, unsafe=unsafe, unsafe_before=captured))
    to_undo = None if is_unsafe else interruption
    if to_undo:
        verdict.conflicts.update(to_undo.blame.strays)
    is_redone = starts_anew(attempt, folder.history)
    mixed = set() if is_redone else mixed_files(folder.history, unfinished.dropped)
    if mixed and not attempt.options._accepts_drift:
        raise drift_error(
            f"Run {attempt.run_id!r} was interrupted in a call that had changed {tree.named(mixed)}. That was changed "
            "again while the call waited, so the call's part cannot be undone. Nothing was touched.",
            'To let the call run again on top of those changes, pass on_drift="continue".',
        )
    if verdict.conflicts:
        await _report_conflicts(attempt, folder, verdict, is_redone=is_redone)
    elif verdict.edited:
        await _report_edits(attempt, verdict)
    postponed: Sequence[Capture] = ()
    if not verdict.conflicts:
        postponed = unfinished.postponed
        if to_undo:
            await to_undo.roll_back(verdict)
        else:
            await folder.restore(comparison, verdict.restore)
    if verdict.kept:
        await folder.capture(unfinished.unsafe, only=verdict.kept)
    await folder.capture(dropped=dropped, postponed=[one.number for one in postponed])
    _warn_of_ignored(attempt, comparison, to_undo.blame.moves.values() if to_undo else ())
    if verdict.is_fresh and writing and is_unsafe:
        logger.warning(
            "Run %r was interrupted in %s, which is not retry-safe. This folder may lack what that call changed.",
            *(attempt.run_id, printable(call_of(writing.steps))),
        )


async def _report_conflicts(attempt: Attempt, folder: Recorder, verdict: Verdict, *, is_redone: bool) -> None:
    """Raise, unless the caller has said to take the folder as it is."""
    if is_redone:  # The new start needs none of the old files.
        return
    names = tree.named(verdict.conflicts | verdict.edited)
    await _record_drift(attempt, names)
    summary = printable(f"The folder {folder.root} is not as run {attempt.run_id!r} left it, nor as it was before")
    if not attempt.options._accepts_drift:
        raise drift_error(
            f"{summary}. It differs in {names}. Nothing was touched.",
            f"Resume in an empty folder to get the run's own files, or {_AS_IT_IS}.",
        )
    logger.warning("%s. It differs in %s, and is taken as it is.", summary, names)


async def _report_edits(attempt: Attempt, verdict: Verdict) -> None:
    await _record_drift(attempt, names := tree.named(verdict.edited))
    summary = f"Somebody has changed {names} in the folder of run {attempt.run_id!r}, which never changed these itself."
    if attempt.options.on_drift == "raise":
        raise drift_error(summary, f"Undo that, resume in an empty folder, or {_AS_IT_IS}.")
    logger.warning("%s The changes are kept.", summary)


async def _record_drift(attempt: Attempt, names: str) -> None:
    attempt.report(await attempt.write(Drifted(changes=[f"the files {names}"], policy=attempt.options.on_drift)))


def _warn_of_ignored(attempt: Attempt, comparison: Comparison, moved_back: Iterable[str] = ()) -> None:
    if lost := comparison.ignored_and_lost().difference(moved_back):
        logger.warning(
            "Run %r had made or changed %s. These are ignored, so they were not restored.",
            attempt.run_id,
            tree.named(lost),
        )
