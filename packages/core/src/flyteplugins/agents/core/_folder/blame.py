"""Tells the changes of a call that was running at a crash from those that somebody made afterwards.

A file that changed while the call's heartbeat lasted is the call's. A file that was moved or deleted has no such time,
so the times of the folders around it decide.
"""

from collections.abc import Collection
from pathlib import Path

from . import git
from .heartbeat import Writing
from .identity import identity_of
from .scan import Snapshot
from .stamps import CHANGED, INODE, MODIFIED, Stamp, stamp_of, tick_of
from .tree import (
    HEAD,
    PLAIN_FOLDER,
    ContentKey,
    Tree,
    ancestors,
    content_key,
    file_of,
    is_ignored,
    is_pointer,
    is_under,
)


class Blame:
    """Which of the paths that differ from `target` an interrupted call has changed.

    Attributes:
        calls: The paths that count as changed by the call.
        unsure: The paths that the call or somebody else may have changed. Those in `calls` are likelier the call's.
        moves: For each ignored path that the call has moved, where it was, by where it is now.
        strays: Files that the call seems to have taken from an ignored folder, so a rollback has no place for them.
    """

    def __init__(self, writing: Writing, root: Path, found: Snapshot, target: Tree, paths: Collection[str]) -> None:
        self._writing, self._found, self._target = writing, found, target
        self._top = stamp_of(root.stat())
        self._is_copy = identity_of(root) != writing.inode  # A copy keeps only the modification times.
        self.calls: set[str] = set()
        self.unsure: set[str] = set()
        self.moves: dict[str, str] = {}
        self.strays: set[str] = set()
        if self._is_another_checkout():
            return
        present = {path for path in paths if path in found.tree and not is_pointer(path)}
        self._old_contents = {content_key(target.get(path)) for path in paths} - {None}
        self.calls = set(filter(self._has_written, present))
        self._moved_by_call = self._contents(self.calls)
        self._moved_later = self._contents(present - self.calls)
        others = present.union(found.tree.keys() - target.keys()) - self.calls
        self._changed_later = {path.rpartition("/")[0] for path in others if self._is_after_call(found.stamp(path))}
        self.calls |= {path for path in paths if path not in present and self._has_changed(path)}
        if not self._is_copy:
            self._find_ignored_moves()

    def _is_another_checkout(self) -> bool:
        """A new folder may look like the old one, but then even its oldest files are new."""
        stamps = filter(None, map(self._found.stamp, self._found.tree))
        may_be = self._is_copy or (HEAD in self._found.tree and HEAD in self._target)
        return may_be and all(stamp[MODIFIED] / 1e9 >= self._writing.since for stamp in stamps)

    def _contents(self, paths: Collection[str]) -> set[ContentKey]:
        return {content_key(self._found.tree[path]) for path in paths if not git.is_own_file(path)} - {None}

    def _times(self, stamp: Stamp | None) -> tuple[int, ...]:
        return stamp[MODIFIED : CHANGED if self._is_copy else None] if stamp else ()

    def _is_during_call(self, stamp: Stamp | None) -> bool:
        writing = self._writing
        return any(writing.since - tick_of(moment) <= moment / 1e9 <= writing.until for moment in self._times(stamp))

    def _is_after_call(self, stamp: Stamp | None) -> bool:
        is_later = any(moment / 1e9 > self._writing.until for moment in self._times(stamp))
        return is_later and not self._is_during_call(stamp)

    def _has_written(self, path: str) -> bool:
        stamp = self._found.stamp(path)
        if self._is_during_call(stamp) or self._is_after_call(stamp):
            return self._is_during_call(stamp)
        # It is older than the call, so it can only be the call's if that has moved it along with a folder.
        node = self._found.tree[path]
        moved = [
            above for above in ancestors(path) if above not in self._target or content_key(node) in self._old_contents
        ]
        return any(self._is_during_call(self._found.stamp(above)) for above in moved) or (
            # A later change in the folder hides when it was moved, but the folder above it may still tell.
            bool(moved) and moved[-1] not in self._target and self._is_during_call(self._stamp_above(moved[-1])[1])
        )

    def _stamp_above(self, path: str) -> tuple[str, Stamp | None]:
        folder = next((above for above in ancestors(path) if above in self._found.tree), "")
        return folder, self._found.stamp(folder) if folder else self._top

    def _has_changed(self, path: str) -> bool:
        """Decide on a pointer, or on a path that has gone."""
        if path == HEAD:
            stamps = [stamp_of(file.stat()) for file in self._found.head.files] if self._found.head else []
            return self._is_during_call(max(stamps, key=lambda stamp: stamp[CHANGED], default=None))
        if is_pointer(path):
            return git.is_own_file(path) and self._has_moved(path)
        folder, stamp = self._stamp_above(path)
        if self._is_during_call(stamp):
            return True
        if self._is_copy or git.is_own_file(path):
            return False
        if (content := content_key(self._target[path])) in self._moved_by_call:
            return True
        if content in self._moved_later:
            return False
        if self._is_after_call(stamp):  # A later change in the folder hides when this path went.
            self.unsure.add(path)
        return folder in self._changed_later  # Another file in it may explain that later change.

    def _has_moved(self, key: str) -> bool:
        if (path := file_of(key)) in self._found.tree:
            return self._is_during_call(self._found.stamp(path))
        repository = next((above for above in ancestors(path) if above in self._found.packed_refs), "")
        if self._is_during_call(packed := self._found.stamp(f"{repository}/{git.PACKED_REFS}")):
            return True
        above = self._stamp_above(path)[1]
        if key not in self._found.tree and self._is_during_call(above):
            return True
        if self._is_after_call(packed if key in self._found.tree else above) and "/refs/remotes/" not in key:
            self.unsure.add(key)
        return key in self.unsure and key not in self._found.tree  # To put a ref back loses nothing.

    def _find_ignored_moves(self) -> None:
        tree, stamp = self._found.tree, self._found.stamp
        ignored = {path: node for path, node in self._target.items() if is_ignored(node) and node.size}
        gone = {node.size: path for path, node in ignored.items() if path not in tree}
        for path in (path for path in tree.keys() - self._target.keys() if gone and not is_pointer(path)):
            if (now := stamp(path)) and (old := gone.get(now[INODE])) and self._was_moved(old, path, now):
                self.moves[path] = old
        emptied = (path for path, node in ignored.items() if not node.content and path not in self.moves.values())
        if any(self._is_during_call(stamp(path) or self._stamp_above(path)[1]) for path in emptied):
            known = {content_key(node) for node in self._target.values()} | {None}
            new = (path for path in self.calls - self._target.keys() if content_key(tree.get(path)) not in known)
            new = (path for path in new if not is_under(path, self.moves))
            self.strays = {path for path in new if self._is_before_call(stamp(path)) and not git.is_own_file(path)}

    def _is_before_call(self, stamp: Stamp | None) -> bool:
        return stamp is not None and stamp[MODIFIED] / 1e9 + tick_of(stamp[MODIFIED]) < self._writing.since

    def _was_moved(self, old: str, new: str, stamp: Stamp) -> bool:
        """An inode may have been used again, for something that the call has made."""
        is_the_same = self._is_before_call(stamp) or old.rpartition("/")[2] == new.rpartition("/")[2]
        has_room = all(self._found.tree.get(above, PLAIN_FOLDER).kind == "folder" for above in ancestors(old))
        return is_the_same and has_room and not self.calls.isdisjoint([new, *ancestors(new), *ancestors(old)])
