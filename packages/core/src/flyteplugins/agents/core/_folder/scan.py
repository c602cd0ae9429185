"""Reads a folder into a tree. It changes nothing, follows no link, and reads only the files that have changed."""

import contextlib
import errno
import hashlib
import os
import stat
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from .._errors import ConfigError, FolderError
from .._text import logger, printable
from . import git, ignore
from .git_state import GitReader, Head
from .ignore import Patterns, Rules
from .stamps import INODE, MODE, MODIFIED, SIZE, Stamp, is_settled, stamp_of
from .tree import CHUNK_SIZE, IGNORED, Node, Tree, is_ignored

MAX_FILES = 200_000
_LARGEST_NAMED = 5
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)


@dataclass(frozen=True)
class _Listing:
    """One folder's entries, by name.

    Attributes:
        stamps: Those of the entries that can be trusted to show a later change.
        unread: The files and links that have no node yet.
    """

    patterns: tuple[Patterns, ...] = ()
    stamps: dict[str, Stamp] = field(default_factory=dict)
    nodes: Tree = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    unread: dict[str, Stamp] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """A folder as a scan found it.

    Attributes:
        packed_refs: The content of that file, if there is one, for each repository.
        tracked: For the top folder of each checkout, what git tracks there.
    """

    tree: Tree = field(default_factory=dict)
    head: Head | None = None
    packed_refs: Mapping[str, bytes] = field(default_factory=dict)
    tracked: Mapping[str, frozenset[str]] = field(default_factory=dict)
    _stamps: dict[str, dict[str, Stamp]] = field(default_factory=dict)

    def stamp(self, path: str) -> Stamp | None:
        folder, _, name = path.rpartition("/")
        return self._stamps.get(folder, {}).get(name)

    def is_tracked(self, path: str) -> bool:
        return _is_tracked(path, self.tracked)


def _is_tracked(path: str, tracked: Mapping[str, frozenset[str]]) -> bool:
    return any(path.startswith(top) and path.removeprefix(top) in paths for top, paths in tracked.items())


class Scanner:
    """Scans one folder, again and again. Call it on a thread."""

    def __init__(self, root: Path, rules: Rules, max_bytes: int) -> None:
        self._root = root
        self._rules = rules
        self._max_bytes = max_bytes
        self._listings: dict[str, _Listing] = {}
        self._git = GitReader(root)
        self._tracked: dict[str, frozenset[str]] = {}
        self._skipped: set[str] = set()
        self._lock = threading.Lock()  # The scan of a call that was cancelled may still be running.

    def scan(self) -> Snapshot:
        """Raises `ConfigError` if the folder is too large, and `FolderError` if a part of it cannot be read."""
        with self._lock:
            listings, stamps = self._walk()
            tree: Tree = {}
            for listing in listings.values():
                for path, stamp in listing.unread.items():
                    if node := self._read(path, stamp):
                        listing.nodes[path] = node
                listing.unread.clear()
                tree |= listing.nodes
            self._listings = listings
            head = None if self._rules.ignores(git.FOLDER, is_folder=True) else self._git.head(self._root)
            tree |= self._git.pointers({folder: listing.nodes for folder, listing in listings.items()}, tree, head)
            packed = {path: self._git.packed_refs(path) for path in git.repositories(listings, tree)}
            return Snapshot(tree, head, packed, dict(self._tracked), stamps)

    def _walk(self) -> tuple[dict[str, _Listing], dict[str, dict[str, Stamp]]]:
        """List every folder before any file is read, so that a folder that is too large is refused quickly."""
        listings: dict[str, _Listing] = {}
        stamps: dict[str, dict[str, Stamp]] = {}
        pending: list[tuple[str, tuple[Patterns, ...]]] = [("", ())]
        files = size = 0
        while pending and files <= 2 * MAX_FILES:  # Going a little further shows better where the files are.
            folder, patterns = pending.pop()
            began, stamps[folder] = time.time(), self._list(folder)
            listings[folder] = listing = self._listing(folder, stamps[folder], patterns, began)
            files, size = files + len(listing.sizes), size + sum(listing.sizes.values())
            pending += ((path, listing.patterns) for path in listing.folders)
        if files > MAX_FILES or size > self._max_bytes:
            raise self._too_large(listings, by_count=files > MAX_FILES)
        return listings, stamps

    def _list(self, folder: str) -> dict[str, Stamp]:
        stamps: dict[str, Stamp] = {}
        with self._reading(folder):
            descriptor = os.open(f"{self._root}/{folder}".removesuffix("/") or "/", os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                with os.scandir(descriptor) as entries:
                    for entry in entries:
                        try:
                            stamps[entry.name] = stamp_of(entry.stat(follow_symlinks=False))
                        except FileNotFoundError:
                            continue
            finally:
                os.close(descriptor)
        return stamps

    def _listing(self, folder: str, stamps: dict[str, Stamp], above: tuple[Patterns, ...], began: float) -> _Listing:
        before, prefix = self._listings.get(folder) or _Listing(), f"{folder}/" if folder else ""
        if git.FOLDER in stamps or prefix in self._tracked:
            self._note_tracked(prefix)
        if folder and self._rules.ignores(folder, above, is_folder=True):  # It is listed only for its tracked files.
            patterns: tuple[Patterns, ...] = (Patterns.everything(),)
        else:
            patterns = (*above, *self._ignore_file(prefix, stamps, before))
        known = before.stamps if patterns == before.patterns else {}
        if known and stamps == known and len(known) == len(before.nodes):
            return before
        listing = _Listing(patterns)
        for name, stamp in stamps.items():
            path, mode = prefix + name, stamp[MODE]
            node = before.nodes.get(path) if known.get(name) == stamp else None
            if node or is_settled(stamp, began):
                listing.stamps[name] = stamp
            if node is None and self._leaves_out(path, mode, patterns):
                changed = str(stamp[MODIFIED]) if stat.S_ISREG(mode) else ""
                node = IGNORED if git.is_own_file(path) else Node("ignored", size=stamp[INODE], content=changed)
            elif stat.S_ISDIR(mode) and not is_ignored(node):
                node = Node("folder", mode & 0o777)
                listing.folders.append(path)
            elif not is_ignored(node):
                listing.sizes[path] = stamp[SIZE]
            if node:
                listing.nodes[path] = node
            else:
                listing.unread[path] = stamp
        return listing

    def _note_tracked(self, top: str) -> None:
        """Decide afresh on the paths that git has begun or ceased to track."""
        old, new = self._tracked.get(top, frozenset()), self._git.tracked(top)
        self._tracked[top] = new
        for path in () if old is new else old ^ new:
            folder, _, name = (top + path).rpartition("/")
            self._listings.get(folder, _Listing()).stamps.pop(name, None)

    def _ignore_file(self, prefix: str, stamps: dict[str, Stamp], before: _Listing) -> tuple[Patterns, ...]:
        stamp = stamps.get(ignore.FILE_NAME)
        if not (self._rules.reads_gitignore and stamp and stat.S_ISREG(stamp[MODE])):
            return ()
        if stamp == before.stamps.get(ignore.FILE_NAME) and before.patterns and before.patterns[-1].prefix == prefix:
            return before.patterns[-1:]
        with self._reading(path := prefix + ignore.FILE_NAME), open_file(self._root / path) as file:
            return (Patterns.of_file(prefix, file.read()),)
        return ()

    def _leaves_out(self, path: str, mode: int, patterns: tuple[Patterns, ...]) -> bool:
        # As in git, a `.gitignore` file has no say over what is tracked.
        if self._rules.ignores(
            path, () if _is_tracked(path, self._tracked) else patterns, is_folder=stat.S_ISDIR(mode)
        ):
            return True
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
            return False
        if path not in self._skipped:
            self._skipped.add(path)
            logger.warning(
                "%s is a socket, a pipe or a device, so it is not stored.", printable(f"{self._root}/{path}")
            )
        return True

    def _read(self, path: str, stamp: Stamp) -> Node | None:
        with self._reading(path):
            return read_node(self._root / path, stamp[MODE])
        return None

    @contextlib.contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        """Leave the block if the path has vanished since it was listed."""
        try:
            yield
        except OSError as error:
            if error.errno not in _GONE:
                raise unreadable(self._root / path, error) from error

    def _too_large(self, listings: dict[str, _Listing], *, by_count: bool) -> ConfigError:
        totals: Counter[str] = Counter()
        for listing in listings.values():
            for path, size in listing.sizes.items():
                totals["".join(path.partition("/")[:2])] += 1 if by_count else size
        unit, limit = ("files", MAX_FILES) if by_count else ("bytes", self._max_bytes)
        largest = ", ".join(f"`{path}` ({total:,} {unit})" for path, total in totals.most_common(_LARGEST_NAMED))
        higher = "" if by_count else ", or raise its max_bytes="
        return ConfigError(
            printable(f"The folder {self._root} holds more than the limit of {limit:,} {unit}. The largest parts are ")
            + f"{printable(largest)}. Leave some out with .gitignore or Folder(..., ignore=[...]){higher}."
        )


def read_node(path: Path, mode: int) -> Node:
    """Read a link, or take the digests of a file. A file that grows meanwhile is read only to its earlier size."""
    if stat.S_ISLNK(mode):
        return Node("link", content=os.readlink(path))  # noqa: PTH115 - a `Path` would tidy the target up
    digests, size = [], 0
    with open_file(path) as file:
        length = os.fstat(file.fileno()).st_size
        while size < length and (chunk := file.read(min(CHUNK_SIZE, length - size))):
            digests.append(hashlib.sha256(chunk).hexdigest())
            size += len(chunk)
            if len(chunk) < CHUNK_SIZE:
                break
    return Node("file", mode & 0o777, size, "".join(digests))


def open_file(path: Path) -> BinaryIO:
    """Open a regular file. If a link or a pipe has taken its place, it counts as gone, and nothing blocks."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise FileNotFoundError(errno.ENOENT, "It is no longer a file")
    return os.fdopen(descriptor, "rb")


def unreadable(path: Path, error: OSError) -> FolderError:
    return FolderError(printable(f"Cannot read {path} ({error.strerror}). Make it readable, or ignore it."))
