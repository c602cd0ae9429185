"""The part of a comparison that concerns git. A repository is judged by its pointers, and never by its bytes.

A restore brings back the run's refs one by one. So a checkout keeps its other refs, packed or not, and all its objects.
"""

import os
from collections.abc import Collection, Iterable, Mapping

from . import git
from .git_state import without_refs
from .plan import Plan
from .scan import Snapshot
from .tree import ContentKey, Node, Tree, ancestors, content_key, file_of, is_pointer, pointer

_REMOTE = "refs/remotes/"
_UNDER_WAY = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")


class Repository:
    """One repository that the run has, beside what the folder has in its place.

    Args:
        path: Its own folder, such as `.git`.
        differing: Those of its files and pointers that differ.
        earlier: Every version that the captures which count have of any path.
        changed_by_run: The paths that the run's steps have changed.
    """

    def __init__(
        self,
        path: str,
        differing: set[str],
        found: Snapshot,
        target: Tree,
        *,
        earlier: set[tuple[str, ContentKey]],
        changed_by_run: set[str],
    ) -> None:
        self.differing = differing
        self._path, self._prefix = path, f"{path}/"
        self._found, self._target = found, target
        self._pointers = set(filter(is_pointer, differing))
        self._earlier, self._moved_by_run = earlier, changed_by_run

    def _key(self, name: str) -> str:
        return pointer(self._prefix + name)

    def _name(self, path: str) -> str:
        return file_of(path).removeprefix(self._prefix)

    def _is_earlier(self, key: str) -> bool:
        """Whether a pointer is missing, or as the run once had it."""
        return key not in self._found.tree or (key, content_key(self._found.tree[key])) in self._earlier

    def is_behind(self, settled: Collection[str] = ()) -> bool:
        """Whether it lacks something that the run did, such as a branch, a stash or a staged change."""
        return any(self._is_earlier(key) for key in self._pointers & self._moved_by_run if key not in settled)

    def judge(self, settled: Collection[str], *, is_behind: bool) -> tuple[set[str], set[str]]:
        """Return the pointers to restore, and those that would lose somebody's commit. `settled` are decided."""
        checked_out = self._checked_out(self._target) if is_behind else None
        restore, conflicts = set[str](), set[str]()
        for key in self._pointers.difference(settled):
            name, is_the_runs = self._name(key), key in self._moved_by_run or key == checked_out
            if not git.is_ref(name):  # The index, or HEAD, which may be all that holds a commit.
                is_wanted, is_safe = is_behind, name != "HEAD" or self._is_earlier(key) or self._is_held(key)
            elif self._is_earlier(key):
                is_wanted, is_safe = is_behind and (is_the_runs or key in self._target), True
            else:
                is_wanted = is_the_runs and not name.startswith(_REMOTE)
                is_safe = is_behind and key != self._checked_out(self._found.tree) and self._is_held(key)
            if is_wanted:
                (restore if is_safe else conflicts).add(key)
        staying = self._pointers.intersection(self._found.tree).difference(self._target, restore, settled)
        for key in restore & self._target.keys():  # Git cannot have both `fix` and `fix/mine`.
            if in_the_way := {one for one in staying if one.startswith(f"{key}/") or key.startswith(f"{one}/")}:
                restore.remove(key)
                conflicts |= in_the_way if key in self._moved_by_run or key == checked_out else set()
        return restore, conflicts

    def under_way(self) -> set[str]:
        """The signs of a merge or the like that the run has not begun. Its next commit would conclude that."""
        paths = self.differing.intersection(self._prefix + name for name in _UNDER_WAY)
        return {path for path in paths if path in self._found.tree and path not in self._target}

    def _checked_out(self, tree: Tree) -> str | None:
        head = tree.get(self._key("HEAD"))
        return self._key(head.content.removeprefix("ref: ")) if head else None

    def _is_held(self, key: str) -> bool:
        """Whether a pointer may move because a remote has its commit, as in a clone that is pinned to an older one."""
        now, remote = self._found.tree[key], self._key(_REMOTE)
        if key == self._key("HEAD") and (
            now.content.startswith("ref: ") or content_key(now) in {found for _, found in self._earlier}
        ):
            return True
        return any(node == now for other, node in self._found.tree.items() if other.startswith(remote))

    def index(self) -> set[str]:
        """The index, if it differs."""
        return self._pointers & {self._key("index")}

    def unknown(self, paths: Iterable[str]) -> set[str]:
        """Those of `paths` that are refs or the index, and have a value that the run never had."""
        return {key for key in self._pointers.intersection(paths) if not self._is_earlier(key)} - {self._key("HEAD")}

    def translate(self, paths: Collection[str], plan: Plan) -> None:
        """Turn a plan that sets files into one that sets pointers, unless the repository is to be made anew."""
        if self._prefix + "config" not in self._found.tree and not self.differing.isdisjoint(plan.changes):
            plan.make_readable(self._path, self._target)
        if self._path not in self._found.packed_refs:
            return
        for path in self.differing & plan.changes.keys():
            if self._stays(path, plan.changes[path]):
                del plan.changes[path]
        names = {self._name(key) for key in self._pointers.intersection(paths)}
        for name in names:
            path, wanted = self._prefix + name, self._target.get(self._key(name))
            if wanted and not content_key(self._target.get(path)):  # The run has it among its packed refs.
                plan.write(path, os.fsencode(f"{wanted.content}\n"))
            elif path in self._target or path in self._found.tree:
                plan.changes[path] = self._target.get(path)
        packed = self._found.packed_refs[self._path]
        if (rest := without_refs(packed, names)) != packed:
            plan.write(self._prefix + git.PACKED_REFS, rest)

    def _stays(self, path: str, wanted: Node | None) -> bool:
        name = self._name(path)
        if name == git.PACKED_REFS or any(pointer(path) in tree for tree in (self._found.tree, self._target)):
            return True
        # Somebody's commit may need an object that an interrupted call wrote first.
        return wanted is None and name.startswith("objects/") and not name.endswith(".lock")


def by_repository(paths: Iterable[str], repositories: Collection[str]) -> Mapping[str, set[str]]:
    """Give each of git's files and pointers to the innermost repository that holds it."""
    groups: dict[str, set[str]] = {repository: set() for repository in repositories}
    for path in paths:
        if owner := next((above for above in ancestors(file_of(path)) if above in groups), None):
            groups[owner].add(path)
    return groups
