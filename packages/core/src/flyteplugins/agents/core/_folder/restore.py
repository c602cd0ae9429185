"""The only code that writes to a folder.

Every path is opened one name at a time from the folder's top, and never through a link, so nothing outside the folder
can be reached. Nothing is replaced or deleted unless it is still as the scan found it, and nothing is deleted
recursively. A file gets its name only once it is whole, so a restore that is killed can be run again.
"""

import contextlib
import errno
import functools
import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .._errors import FolderError
from .._flyte.private import run_in_thread
from .._journal.protocol import Store
from .._text import printable
from . import content
from .content import Piece
from .plan import Plan
from .scan import Snapshot
from .stamps import CHANGED, INODE, stamp_of
from .tree import Changes, ancestors

# A file has this name until it is whole. A killed restore may leave one behind, which the next restore deletes.
UNFINISHED = ".flyte-agents-restoring"
_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


async def restore(store: Store, root: Path, found: Snapshot, plan: Plan) -> None:
    """Carry out a plan. The caller has stored whatever that overwrites or deletes.

    Raises:
        FolderError: A path cannot be written, or has changed since the scan. The message names it.
    """
    writer, ordered = _Writer(root, found, plan.changes), dict(sorted(plan.changes.items()))
    await run_in_thread(lambda: writer.move(plan.moves))
    await run_in_thread(writer.make_room)
    for batch in content.in_batches(content.pieces_of(ordered)):
        stored = await content.load(store, [piece for piece in batch if piece.digest not in plan.contents])
        await run_in_thread(functools.partial(writer.write, batch, stored | plan.contents))
    await run_in_thread(writer.set_folder_modes)


class _Writer:
    def __init__(self, root: Path, found: Snapshot, plan: Changes) -> None:
        self._root = root
        self._found = found
        self._plan = plan
        self._removed: set[str] = set()
        self._made: set[str] = set()
        self._inodes = Counter(stamp[INODE] for stamp in map(found.stamp, plan) if stamp)

    def move(self, moves: Mapping[str, str]) -> None:
        for source, target in moves.items():
            for above in sorted(set(ancestors(target)).difference(self._found.tree, self._made)):
                with self._at(above) as (folder, name):
                    os.mkdir(name, dir_fd=folder)
                self._made.add(above)
            with self._at(source) as (old_folder, old_name), self._at(target) as (folder, name):
                self._check_unchanged(target, folder, name)
                os.rename(old_name, name, src_dir_fd=old_folder, dst_dir_fd=folder)

    def make_room(self) -> None:
        """Delete what must go, deepest first. Then make the folders and the links."""
        for path in sorted(self._plan, reverse=True):
            old, new = self._found.tree.get(path), self._plan[path]
            if old and not (new and new.kind == old.kind != "link"):
                with self._at(path) as (folder, name):
                    self._remove(path, folder, name)
        for path, node in sorted(self._plan.items()):
            if node and node.kind == "link":
                with self._at(path) as (folder, name):
                    os.symlink(node.content, name, dir_fd=folder)
            elif node and node.kind == "folder" and not self._has_folder(path):
                with self._at(path) as (folder, name):
                    os.mkdir(name, node.mode | stat.S_IRWXU, dir_fd=folder)

    def _has_folder(self, path: str) -> bool:
        return path in self._made or (path in self._found.tree and path not in self._removed)

    def _remove(self, path: str, folder: int, name: str) -> None:
        if self._found.tree[path].kind != "folder":
            self._check_unchanged(path, folder, name)
            os.unlink(name, dir_fd=folder)
        else:
            try:
                os.rmdir(name, dir_fd=folder)
            except OSError as error:
                if self._plan[path] or error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise  # Otherwise it holds files that are ignored or somebody's, so it stays.
        self._removed.add(path)

    def write(self, pieces: Sequence[Piece], contents: Mapping[str, bytes]) -> None:
        for piece in pieces:
            with self._at(piece.path) as (folder, name):
                try:
                    self._write_piece(piece, contents[piece.digest], folder, name)
                except BaseException:
                    with contextlib.suppress(OSError):
                        os.unlink(UNFINISHED, dir_fd=folder)
                    raise

    def _write_piece(self, piece: Piece, data: bytes, folder: int, name: str) -> None:
        if not piece.offset:
            with contextlib.suppress(FileNotFoundError):  # If its name is ignored, the scan has not found it.
                os.unlink(UNFINISHED, dir_fd=folder)
        flags = os.O_APPEND if piece.offset else os.O_CREAT | os.O_EXCL
        with os.fdopen(os.open(UNFINISHED, os.O_WRONLY | os.O_NOFOLLOW | flags, 0o600, dir_fd=folder), "wb") as file:
            file.write(data)
            if piece.is_last:
                os.fchmod(file.fileno(), piece.node.mode)
        if piece.is_last:
            self._check_unchanged(piece.path, folder, name)
            os.replace(UNFINISHED, name, src_dir_fd=folder, dst_dir_fd=folder)

    def set_folder_modes(self) -> None:
        for path, node in sorted(self._plan.items(), reverse=True):
            if node and node.kind == "folder":
                with self._at(path) as (folder, name), _opened(name, folder) as itself:
                    os.fchmod(itself, node.mode)

    def _check_unchanged(self, path: str, folder: int, name: str) -> None:
        expected = None if path in self._removed else self._found.stamp(path)
        try:
            now = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            return
        # Replacing one name of a file with hard links gives the others a new change time.
        end = CHANGED if expected and self._inodes[expected[INODE]] > 1 else None
        if expected is None or stamp_of(now)[:end] != expected[:end]:
            raise FolderError(
                printable(f"{self._root / path} was changed while the run's files were being restored, so it is left ")
                + "as it is. Stop whatever writes there, and run again."
            )

    @contextlib.contextmanager
    def _at(self, path: str) -> Iterator[tuple[int, str]]:
        """Give the open folder that holds a path, and the path's last name. The folder is writable within the block."""
        *above, name = path.split("/")
        try:
            with contextlib.ExitStack() as stack:
                folder = stack.enter_context(_opened(os.fspath(self._root)))
                for part in above:
                    folder = stack.enter_context(_opened(part, folder))
                if not (mode := os.fstat(folder).st_mode) & stat.S_IWUSR:
                    os.fchmod(folder, mode | stat.S_IWUSR)
                    stack.callback(os.fchmod, folder, mode)
                yield folder, name
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            advice = "Free some space" if is_full else "Move away what is in the way, or make its folder writable"
            raise FolderError(
                printable(f"Cannot restore {self._root / path} ({error.strerror}). {advice}, and run again.")
            ) from error


@contextlib.contextmanager
def _opened(name: str, within: int | None = None) -> Iterator[int]:
    descriptor = os.open(name, _AS_FOLDER, dir_fd=within)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
