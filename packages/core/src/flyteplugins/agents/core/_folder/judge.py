"""Compares a folder with a run's captures, and decides which paths to restore. It reads and writes nothing."""

import stat
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from . import git
from .history import History, versions
from .ignore import Rules
from .judge_git import Repository, by_repository
from .plan import Plan
from .restore import UNFINISHED
from .scan import Snapshot
from .tree import (
    HEAD,
    IGNORED,
    OUTER_HEAD,
    PLAIN_FOLDER,
    Changes,
    Tree,
    ancestors,
    changes_between,
    content_key,
    file_of,
    is_ignored,
    is_pointer,
)

_INDEX = f"{git.FOLDER}/index"
_PERMISSIONS = stat.S_IWUSR | stat.S_IXUSR  # The others differ with each machine's umask.


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What to do with each path that differs from the last capture.

    Attributes:
        restore: These are set to what the last capture has.
        kept: A call that is not retry-safe has changed these, or its operator has. They stay, as that call's work.
        edited: Somebody has changed these, and the run never did. They stay.
        conflicts: Nothing explains these, so nothing may be touched.
        is_fresh: The folder is empty, or as the run had it earlier.
    """

    restore: set[str] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)
    edited: set[str] = field(default_factory=set)
    conflicts: set[str] = field(default_factory=set)
    is_fresh: bool = False


class Comparison:
    """A folder beside what it should be.

    Attributes:
        target: The sum of the captures, without those that are about to be `dropped`.
        differing: The paths that differ, apart from those that are ignored now or were ignored then.
    """

    def __init__(self, found: Snapshot, history: History, rules: Rules, dropped: Collection[int] = ()) -> None:
        self.found = found
        self.target = history.tree(dropped)
        self._now = found.tree
        self._history = history
        self._rules = rules
        standing = history.standing(dropped)
        self._undone = [one for one in history.captures if one.number in dropped]
        self._changed_by_run = {path for one in standing if one.steps for path in one.changes}
        self._earlier = versions(standing)
        changed = changes_between(self._now, self.target)
        self.differing = {path for path in changed if self._differs(path) and not self._is_ignored(path, self.target)}
        self._repositories = [
            Repository(path, differing, found, self.target, earlier=self._earlier, changed_by_run=self._changed_by_run)
            for path, differing in by_repository(self.differing, git.repositories(self.target, self.target)).items()
        ]

    def _differs(self, path: str) -> bool:
        now, wanted = self._now.get(path), self.target.get(path)
        if now and wanted and (now.kind, now.content) == (wanted.kind, wanted.content):
            return path in self._changed_by_run or bool((now.mode ^ wanted.mode) & _PERMISSIONS)
        return True

    def _is_ignored(self, path: str, then: Tree) -> bool:
        if path == HEAD:
            return self._rules.forbids(git.FOLDER, is_folder=True)
        if path == OUTER_HEAD:
            return True
        file = file_of(path)
        if any(is_ignored(self._now.get(one)) or is_ignored(then.get(one)) for one in (file, *ancestors(file))):
            return True
        return path not in self._now and self._rules.forbids(file, is_folder=then.get(path, IGNORED).kind == "folder")

    def _mismatches(self, then: Tree, paths: Iterable[str]) -> set[str]:
        """Those of `paths` that count, and in which the folder differs from a tree."""
        unequal = (path for path in paths if content_key(self._now.get(path)) != content_key(then.get(path)))
        return {path for path in unequal if not (git.is_own_file(path) or self._is_ignored(path, then))}

    def judge(
        self, interrupted: set[str], *, unsafe: Collection[str] = (), unsafe_before: Collection[str] = ()
    ) -> Verdict:
        """Decide what the folder is.

        Args:
            interrupted: The paths that changed while a call was running that never finished, and that may be undone.
            unsafe: The same, if that call is not retry-safe.
            unsafe_before: The paths that such a call had changed by the last capture.
        """
        mismatches = self._mismatches(self.target, self.differing)
        kept = self.differing & {*unsafe, *unsafe_before}
        if not (kept.intersection(unsafe) and mismatches <= kept) and self._is_fresh(mismatches):
            return self._with_git(Verdict(restore=self._all_but_git(interrupted), is_fresh=True), interrupted)

        undone = versions(self._undone)
        restore = (self.differing & interrupted) | self._left_by_killed_restore()
        restore |= {path for path in self.differing if (path, content_key(self._now.get(path))) in undone}
        restore -= kept
        others = mismatches - restore - kept
        conflicts = others & {HEAD, *self._changed_by_run, *(path for path, _ in undone)}
        verdict = Verdict(restore=restore, kept=kept, edited=others - conflicts, conflicts=conflicts)
        return self._with_git(verdict, interrupted)

    def _with_git(self, verdict: Verdict, interrupted: set[str]) -> Verdict:
        """Add what the repositories need to a verdict on the other files."""
        settled = verdict.restore | verdict.kept
        # Somebody's `git status` hides who has changed the index, so go by whether the call seems to have used git.
        gone = (path for path in interrupted if content_key(self.target.get(path)) and path not in self._now)
        used_git = any(map(git.is_own_file, interrupted)) or not all(map(self.found.is_tracked, gone))
        for repository in self._repositories:
            is_behind = verdict.is_fresh or repository.is_behind(settled)
            restore, conflicts = repository.judge(settled, is_behind=is_behind)
            restore |= self._git_files(repository.differing, interrupted) if is_behind else set()
            restore |= repository.index() if used_git or HEAD in verdict.restore else set()
            verdict.restore.update(restore - verdict.kept)
            verdict.conflicts.update(conflicts, repository.under_way() - restore - settled)
        verdict.conflicts.update(self._out_of_reach(verdict.restore))
        return verdict

    def _is_fresh(self, mismatches: set[str]) -> bool:
        if not any(content_key(node) for path, node in self._now.items() if not git.is_own_file(path)):
            return bool(self.differing)
        if not mismatches:
            return self._is_behind()
        unequal: set[str] = set()
        for then, changed in self._history.states():
            if changed is None:
                unequal = self._mismatches(then, then.keys() | self._now.keys())
            else:
                unequal = unequal.difference(changed) | self._mismatches(then, changed)
            # A clone lacks the files that were not committed when the run began.
            may_be_clone = changed is None and HEAD in then and HEAD not in unequal and unequal.isdisjoint(self._now)
            if not unequal or (may_be_clone and self._is_clone(mismatches)):
                return True
        return False

    def _is_clone(self, mismatches: set[str]) -> bool:
        """Tell a clone that lacks some files from the run's own folder, in which somebody has deleted them."""
        if not self._changed_by_run.isdisjoint(mismatches):
            return True
        return _INDEX in self.differing and not any(map(self.found.is_tracked, mismatches))

    def _is_behind(self) -> bool:
        """Whether a folder with the right files lacks an empty folder, or something that the run did in git."""
        is_lacking = any(path not in self._now and not git.is_own_file(path) for path in self.differing)
        return is_lacking or any(repository.is_behind() for repository in self._repositories)

    def _all_but_git(self, interrupted: set[str]) -> set[str]:
        """What a fresh folder needs, apart from the run's repositories. It keeps its own empty folders."""
        rest = self.differing.difference(*(repository.differing for repository in self._repositories))
        extra = {
            path for path in rest - self.target.keys() if git.is_own_file(path) or not content_key(self._now[path])
        }
        return (rest - extra) | self._git_files(extra, interrupted) | (self.differing & interrupted)

    def _git_files(self, paths: set[str], interrupted: set[str]) -> set[str]:
        """Those of `paths` that are missing, or that the run has touched. The rest are the checkout's own."""
        touched = {path for one in self._history.captures[1:] for path in one.changes}
        touched |= interrupted | self._left_by_killed_restore()
        return {path for path in paths if not is_pointer(path) and (path not in self._now or path in touched)}

    def _left_by_killed_restore(self) -> set[str]:
        if not self._history.unfinished:
            return set()
        known = versions(self._history.captures)
        known |= {(path, content_key(node)) for one in self._history.unfinished for path, node in one.replaced.items()}
        now = {path: content_key(self._now.get(path)) for path in self.differing}
        return {path for path, found in now.items() if not found or (path, found) in known or _is_unfinished(path)}

    def _out_of_reach(self, restore: set[str]) -> set[str]:
        """What the run has changed that cannot be put back: it lies outside, or something ignored is in the way."""
        outer = (OUTER_HEAD, content_key(self._now.get(OUTER_HEAD)))
        is_earlier = outer in self._earlier and outer[1] not in (None, content_key(self.target.get(OUTER_HEAD)))
        lost = self._changed_by_run & {OUTER_HEAD} if is_earlier else set()
        if not restore:
            return lost
        made = (path for path in self._changed_by_run if content_key(self.target.get(path)) and not is_pointer(path))
        hidden = {path for path in made if any(is_ignored(self._now.get(one)) for one in (path, *ancestors(path)))}
        hidden = {path for path in hidden if not self._rules.forbids(path, is_folder=False)}
        is_elsewhere = IGNORED in (self._now.get(git.FOLDER), self.target.get(git.FOLDER))  # As in a worktree.
        return lost | hidden | (restore & {HEAD} if is_elsewhere else set())

    def plan(self, paths: Collection[str]) -> Plan:
        """The changes that restore these paths, with any folder that they need."""
        plan = Plan({path: self.target.get(path) for path in paths if not is_pointer(path)})
        for repository in self._repositories:
            repository.translate(paths, plan)
        above = {folder for path, node in plan.changes.items() if node for folder in ancestors(path)}
        plan.changes |= {folder: self.target.get(folder, PLAIN_FOLDER) for folder in above if folder not in self._now}
        return plan

    def unknown_pointers(self, paths: Collection[str]) -> set[str]:
        """Those of `paths` that are git's refs or its index, and have a value that the run never had."""
        return {key for repository in self._repositories for key in repository.unknown(paths)}

    def to_rescue(self, replaced: Changes) -> list[str]:
        """Those of the files that a restore replaces of which no capture that still counts has a copy."""
        known = self._earlier | {
            (path, content_key(one.replaced[path])) for one in self._history.rescues for path in one.rescued
        }
        files = {path: content_key(node) for path, node in replaced.items() if not _is_unfinished(path)}
        return sorted(path for path, found in files.items() if found and (path, found) not in known)

    def ignored_and_lost(self) -> set[str]:
        """The ignored paths that the run has made or changed, and that this folder lacks or has otherwise."""
        made = {path for path in self._changed_by_run if is_ignored(self.target.get(path))}
        lost = (path for path in made if path not in self._now or self._now[path].content != self.target[path].content)
        return {path for path in lost if not git.is_own_file(path)}


def _is_unfinished(path: str) -> bool:
    return path.rpartition("/")[2] == UNFINISHED
