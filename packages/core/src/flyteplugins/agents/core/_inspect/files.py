"""Reading a run's captures: the folder at a step, and what a step changed."""

import functools
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .._errors import ConfigError, FolderError
from .._flyte.private import run_in_thread
from .._folder import diff, git
from .._folder.history import Capture, History, history_of
from .._folder.plan import Plan
from .._folder.restore import restore
from .._folder.scan import Snapshot
from .._folder.tree import Changes, Tree, apply, changes_between, is_under, with_parents
from .._journal.choice import store_flag
from .._journal.protocol import Store, StoredRun
from .._records.entries import CallFinished, CallStarted, Captured, Turn
from .._records.paths import StepPath
from .._report.timeline import Timeline
from .._run.files import DIFF_LIMIT
from .._text import printable

START = "start"
_RESCUE = "rescue-"


class Captures:
    """The captures of one run that has a folder. Steps are named as for `Runs.files`."""

    def __init__(self, store: Store, run: StoredRun) -> None:
        self._store = store
        self._run = run
        self._history = history_of(run)
        self._rescues = {f"{_RESCUE}{number}": one.rescued for number, one in enumerate(self._history.rescues, 1)}
        if not self._history.captures:
            parent = run.state().parent
            outer = f" If the run around it has: flyte agents files {shlex.quote(parent[0])}" if parent else ""
            raise ConfigError(printable(f"Run {run.id!r} has no files, because it had no folder=.{outer}"))

    def listing(self) -> dict[str, dict[str, str]]:
        """What each step changed, and what each restore rescued."""
        found: dict[str, dict[str, str]] = {}
        for key, before, after in _changes_by(self._history, lambda one: str(one.entry.path)):
            if files := diff.summary(before, after):
                found[key] = files
        return found | {name: dict.fromkeys(rescued, "rescued") for name, rescued in self._rescues.items()}

    def tree(self, at: str | int | None) -> Tree:
        if (rescued := self._rescues.get(str(at))) is not None:
            return with_parents({path: node for path, node in rescued.items() if node})
        standing = self._history.standing()
        count = (
            len(self._history.captures) if at is None else 1 if at == START else self._captures_until(self._path(at))
        )
        return History([one for one in standing if one.number <= count]).tree()

    async def write(self, at: str | int | None, output: Path) -> None:
        """Write the folder as it was into one that is missing or empty."""
        tree = self.tree(at)
        hidden = {
            path
            for path, node in tree.items()
            if node.kind in ("pointer", "ignored") or git.is_private(path, is_folder=node.kind == "folder")
        }
        plan = Plan({path: node for path, node in tree.items() if not is_under(path, hidden)})
        for repository in git.repositories(plan.changes, plan.changes):
            plan.make_readable(repository, tree)
        root = await run_in_thread(functools.partial(_empty_folder, output))
        await restore(self._store, root, Snapshot(), plan)

    async def diff(self, at: str | int | None) -> str:
        """What a step changed or, by default, the whole run."""
        if at is None:
            after = changes_between(first := self.tree(START), self.tree(None))
            return await diff.unified(self._store, dict(first), after)
        if (rescued := self._rescues.get(str(at))) is not None:
            return await diff.unified(self._store, {}, rescued)
        if at == START:
            raise ConfigError("Nothing has changed at the start. Leave out the step to see what the whole run changed.")
        path = self._path(at)
        found = _changes_by(self._history, lambda one: path if _is_within(one.entry.path, path) else "")
        return "".join([await diff.unified(self._store, before, after) for _, before, after in found])

    def _path(self, at: str | int) -> StepPath:
        path = StepPath.given(at)
        if not any(isinstance(entry, Turn | CallStarted) and entry.path == path for entry in self._run.entries):
            command = f"flyte agents files {shlex.quote(self._run.id)}{store_flag(self._store)}"
            raise ConfigError(printable(f"Run {self._run.id!r} has no step {path!r}. For those with files: {command}"))
        return path

    def _captures_until(self, path: StepPath) -> int:
        """How many captures there were when a step had ended. A turn ends before its calls begin."""
        entries = self._run.entries
        kinds = Turn | CallStarted | CallFinished | Captured
        end = max(index for index, entry in enumerate(entries) if isinstance(entry, kinds) and entry.path == path)
        return max(1, sum(isinstance(entry, Captured) for entry in entries[: end + 1]))


def _is_within(path: StepPath, step: StepPath) -> bool:
    return bool(path) and (step.contains(path) or step.contains(path.without_generations()))


def _changes_by(history: History, group: Callable[[Capture], str]) -> Iterator[tuple[str, Changes, Changes]]:
    """The old nodes and the new ones of each group of captures. Those whose group is empty are left out."""
    tree: Tree = {}
    groups: dict[str, tuple[Changes, Changes]] = {}
    for capture in history.standing():
        if key := group(capture):
            before, after = groups.setdefault(key, ({}, {}))
            before |= {path: tree.get(path) for path in capture.changes if path not in before}
            after |= capture.changes
        apply(tree, capture.changes)
    return ((key, before, after) for key, (before, after) in groups.items())


def _empty_folder(output: Path) -> Path:
    try:
        output.mkdir(parents=True, exist_ok=True)
        is_empty = not any(output.iterdir())
    except OSError as error:
        raise FolderError(printable(f"Cannot write the files to {output} ({error.strerror}).")) from error
    if not is_empty:
        raise ConfigError(printable(f"{output} is not empty, and nothing in it was touched. Name a new folder."))
    return output.resolve()


async def add_diffs(store: Store, timeline: Timeline, runs: Sequence[StoredRun]) -> None:
    """Show at each step of a timeline what it changed."""
    for run in runs:
        history = history_of(run)
        steps = {str(one.steps[-1]): one.steps[-1] for one in history.captures if one.steps}
        for key, before, after in _changes_by(history, lambda one: str(one.steps[-1]) if one.steps else ""):
            run_id = steps[key].run or run.id
            row = timeline.find(run_id, steps[key].path) or timeline.find(run_id)
            if row and (files := diff.summary(before, after)):
                row.add_files(files, await diff.unified(store, before, after, limit=DIFF_LIMIT))
