"""Compares a folder with a run's captures, and decides which paths to restore. It reads and writes nothing."""

import stat
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from . import git
from .history import History, versions
from .ignore import Rules
from .restore import UNFINISHED
from .scan import Snapshot
from .tree import HEAD, IGNORED, Changes, Tree, ancestors, changes_between, essence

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
        self._standing = history.standing(dropped)
        self._undone = [one for one in history.captures if one.number in dropped]
        self._changed_by_run = {path for one in self._standing if one.steps for path in one.changes}
        changed = changes_between(self._now, self.target)
        self.differing = {path for path in changed if self._differs(path) and not self._is_ignored(path, self.target)}

    def _differs(self, path: str) -> bool:
        now, wanted = self._now.get(path), self.target.get(path)
        if now and wanted and (now.kind, now.content) == (wanted.kind, wanted.content):
            return path in self._changed_by_run or bool((now.mode ^ wanted.mode) & _PERMISSIONS)
        return True

    def _is_ignored(self, path: str, then: Tree) -> bool:
        if path == HEAD:
            return self._rules.forbids(git.FOLDER, is_folder=True)
        if any(IGNORED in (self._now.get(one), then.get(one)) for one in (path, *ancestors(path))):
            return True
        return path not in self._now and self._rules.forbids(path, is_folder=then.get(path, IGNORED).kind == "folder")

    def _mismatches(self, then: Tree, paths: Iterable[str]) -> set[str]:
        """Those of `paths` that count, and in which the folder differs from a tree."""
        unequal = (path for path in paths if essence(self._now.get(path)) != essence(then.get(path)))
        return {path for path in unequal if not (git.is_own_file(path) or self._is_ignored(path, then))}

    def judge(self, interrupted: set[str], *, unsafe: set[str] | None = None) -> Verdict:
        """Decide what the folder is.

        Args:
            interrupted: The paths that changed while a call was running that never finished, and that may be undone.
            unsafe: If a call that is not retry-safe was interrupted, the paths that it has changed.
        """
        mismatches = self._mismatches(self.target, self.differing)
        kept = self.differing & (unsafe or set())
        uncaptured = kept - self._changed_by_run
        if not (uncaptured and mismatches <= kept) and self._is_fresh(mismatches):
            restore = self._all_but_others_git_files(interrupted)
            return Verdict(restore=restore, conflicts=self._out_of_reach(restore), is_fresh=True)

        undone = versions(self._undone)
        restore = (self.differing & interrupted) | self._left_by_killed_restore()
        restore |= {path for path in self.differing if (path, essence(self._now.get(path))) in undone}
        restore -= kept
        if HEAD in restore:  # The index must match the commit, even if somebody's `git status` has rewritten it.
            restore |= self.differing & {_INDEX}
        others = mismatches - restore - kept
        conflicts = others & {HEAD, *self._changed_by_run, *(path for path, _ in undone)}
        return Verdict(
            restore=restore, kept=kept, edited=others - conflicts, conflicts=conflicts | self._out_of_reach(restore)
        )

    def _is_fresh(self, mismatches: set[str]) -> bool:
        if not any(essence(node) for path, node in self._now.items() if not git.is_own_file(path)):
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
            is_clone = HEAD in then and HEAD not in unequal and not self._changed_by_run.isdisjoint(mismatches)
            if not unequal or (is_clone and changed is None and unequal.isdisjoint(self._now)):
                return True
        return False

    def _is_behind(self) -> bool:
        """Whether a folder with the right files lacks an empty folder, or a branch that the run has made."""
        earlier = versions(self._standing)
        for path in self.differing & self.target.keys():
            now = self._now.get(path)
            if not git.is_own_file(path):
                if now is None:
                    return True
            elif git.is_ref(path) and path in self._changed_by_run and (not now or (path, essence(now)) in earlier):
                return True
        return False

    def _all_but_others_git_files(self, interrupted: set[str]) -> set[str]:
        """A checkout keeps the branches and the objects that the run knows nothing of, and its own empty folders."""
        touched = {path for one in self._history.captures[1:] for path in one.changes} | interrupted
        touched |= {f"{git.FOLDER}/HEAD", _INDEX, *self._left_by_killed_restore()}
        if self.found.head and HEAD in self.differing:  # It must not hide the run's commit.
            touched |= {f"{git.FOLDER}/packed-refs", self.found.head.ref}

        def is_restored(path: str) -> bool:
            if (now := self._now.get(path)) is None:
                return True
            if git.is_object(path):
                return path in interrupted or _is_unfinished(path) or (path in self.target and now.kind == "folder")
            if git.is_own_file(path) or (now.kind == "folder" and path not in self.target):
                return path in touched
            return True

        return set(filter(is_restored, self.differing))

    def _left_by_killed_restore(self) -> set[str]:
        if not self._history.unfinished:
            return set()
        known = versions(self._history.captures)
        known |= {(path, essence(node)) for one in self._history.unfinished for path, node in one.replaced.items()}
        now = {path: essence(self._now.get(path)) for path in self.differing}
        return {path for path, found in now.items() if not found or (path, found) in known or _is_unfinished(path)}

    def _out_of_reach(self, restore: set[str]) -> set[str]:
        """What the run has changed, and a restore cannot put back because something that is ignored is in the way."""
        if not restore:
            return set()
        made = (path for path in self._changed_by_run if essence(self.target.get(path)) and path != HEAD)
        hidden = {path for path in made if any(self._now.get(one) == IGNORED for one in (path, *ancestors(path)))}
        hidden = {path for path in hidden if not self._rules.forbids(path, is_folder=False)}
        is_elsewhere = IGNORED in (self._now.get(git.FOLDER), self.target.get(git.FOLDER))  # As in a worktree.
        return hidden | (restore & {HEAD} if is_elsewhere else set())

    def plan(self, paths: Iterable[str]) -> Changes:
        """The changes that restore these paths, with any folder that they need."""
        plan: Changes = {path: self.target.get(path) for path in paths if path != HEAD}
        above = {folder for path, node in plan.items() if node for folder in ancestors(path)}
        return plan | {folder: self.target[folder] for folder in above if folder not in self._now}

    def to_rescue(self, replaced: Changes) -> list[str]:
        """Those of the files that a restore replaces of which no capture that still counts has a copy."""
        known = versions(self._standing)
        known |= {(path, essence(one.replaced[path])) for one in self._history.rescues for path in one.rescued}
        files = {path: essence(node) for path, node in replaced.items() if not _is_unfinished(path)}
        return sorted(path for path, found in files.items() if found and (path, found) not in known)

    def ignored_and_lost(self) -> set[str]:
        """The ignored paths that the run has made, and that this folder lacks."""
        made = {path for path in self._changed_by_run if self.target.get(path) == IGNORED}
        return {path for path in made if path not in self._now and not git.is_own_file(path)}


def _is_unfinished(path: str) -> bool:
    return path.rpartition("/")[2] == UNFINISHED
