"""Reads what git's files mean: where each ref points, and what is tracked and staged. Git need not be installed.

Two clones in the same state have different bytes, as do a repository before and after `git gc`. So a tree has this
state beside the files, as pointers. See `tree.pointer`.
"""

import hashlib
import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from . import git
from .stamps import FileCache
from .tree import HEAD, OUTER_HEAD, Node, Tree, ancestors, pointer

T = TypeVar("T")
_SHA256_LENGTH = 64


@dataclass(frozen=True)
class Head:
    """The commit that is checked out, and the files that say so."""

    commit: str
    files: list[Path]


@dataclass(frozen=True)
class _Index:
    """The tracked paths, with the folders above them, and a digest of what is staged."""

    paths: frozenset[str]
    digest: str


@dataclass(frozen=True)
class _Packed:
    """A `packed-refs` file, and the commit of each ref in it."""

    content: bytes
    refs: dict[str, str]


class GitReader:
    """Reads the repositories in one folder, again and again. A file is parsed only if it has changed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._parsed = FileCache[Any]()

    def head(self, folder: Path) -> Head | None:
        """Return `None` unless `folder` is the top of a checkout that has a commit."""
        return self._head_in(self._repository_of(folder))

    def tracked(self, folder: str) -> frozenset[str]:
        """The paths that the checkout at `folder` tracks, relative to it, with the folders above them."""
        return self._index(self._repository_of(self._root / folder)).paths

    def packed_refs(self, repository: str) -> bytes:
        return self._packed(self._root / repository).content

    def pointers(self, listings: Mapping[str, Tree], tree: Tree, head: Head | None) -> Tree:
        """Return the pointers of a tree, whose nodes `listings` has by folder."""
        values = {HEAD: head.commit} if head else {}
        if git.FOLDER not in tree:
            outer = next(filter(None, map(self.head, self._root.parents)), None)
            values |= {OUTER_HEAD: outer.commit} if outer else {}
        for repository in git.repositories(listings, tree):
            values |= {pointer(f"{repository}/{name}"): it for name, it in self._state(repository, listings).items()}
        return {key: Node("pointer", content=value) for key, value in values.items() if value}

    def _state(self, repository: str, listings: Mapping[str, Tree]) -> dict[str, str]:
        own, prefix = self._root / repository, f"{repository}/"
        state = self._packed(own).refs | {"index": self._index(own).digest}
        for folder, nodes in listings.items():
            if folder == repository or folder.startswith(f"{prefix}ref"):
                names = (path.removeprefix(prefix) for path, node in nodes.items() if node.kind == "file")
                state |= {name: self._parse(own / name, _text) for name in names if name == "HEAD" or git.is_ref(name)}
        return state

    def _repository_of(self, folder: Path) -> Path:
        elsewhere = _text(_content(folder / git.FOLDER))  # As in a worktree or a submodule.
        return Path(os.path.normpath(folder / (elsewhere.removeprefix("gitdir: ") or git.FOLDER)))

    def _head_in(self, own: Path) -> Head | None:
        head = _text(_content(own / "HEAD"))
        if not head.startswith("ref: "):
            return Head(head, [own / "HEAD"]) if head else None
        shared, ref = own / _text(_content(own / "commondir")), head.removeprefix("ref: ")
        if commit := _text(_content(shared / ref)):
            return Head(commit, [own / "HEAD", shared / ref])
        commit = self._packed(shared).refs.get(ref, "")
        return Head(commit, [own / "HEAD", shared / git.PACKED_REFS]) if commit else None

    def _packed(self, own: Path) -> _Packed:
        return self._parse(own / git.PACKED_REFS, _parse_packed)

    def _index(self, own: Path) -> _Index:
        return self._parse(own / "index", lambda content: _parse_index(content, self._head_in(own)))

    def _parse(self, path: Path, parse: Callable[[bytes], T]) -> T:
        try:
            parsed: T = self._parsed.get(path, lambda _: parse(_content(path)))
        except OSError:
            return parse(b"")
        return parsed


def without_refs(packed: bytes, names: set[str]) -> bytes:
    """Take some refs out of a `packed-refs` file. A line that starts with `^` belongs to the one above it."""
    lines, is_kept = [], True
    for line in packed.splitlines(keepends=True):
        if not line.startswith(b"^"):
            is_kept = _text(line).partition(" ")[2] not in names
        lines += [line] if is_kept else []
    return b"".join(lines)


def _parse_packed(content: bytes) -> _Packed:
    lines = (line.partition(" ") for line in _text(content).split("\n"))
    refs = {name: commit for commit, _, name in lines if git.is_ref(name) and ".." not in name and "//" not in name}
    return _Packed(content, refs)


def _parse_index(content: bytes, head: Head | None) -> _Index:
    if not content:
        return _Index(frozenset(), "")
    from dulwich.index import read_index  # Most programs never need it.
    from dulwich.object_format import SHA1, SHA256

    try:
        entries = list(read_index(io.BytesIO(content), SHA256 if head and len(head.commit) == _SHA256_LENGTH else SHA1))
    except Exception:  # noqa: BLE001 - a damaged index gives any error, and is then compared by its bytes
        return _Index(frozenset(), hashlib.sha256(content).hexdigest())
    staged = repr([(one.name, one.mode, one.sha, one.flags, one.extended_flags) for one in entries])
    files = {os.fsdecode(one.name) for one in entries}
    folders = {path.rpartition("/")[0] for path in files}
    paths = files.union(folders, *map(ancestors, folders))
    return _Index(frozenset(paths), hashlib.sha256(staged.encode()).hexdigest())


def _text(content: bytes) -> str:
    return os.fsdecode(content).replace("\0", "").strip()


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes() if path.is_file() else b""
    except OSError:  # If the file is in the folder, the scan reports it.
        return b""
