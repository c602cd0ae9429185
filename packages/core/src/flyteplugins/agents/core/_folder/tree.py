"""What a folder holds at one moment, as a flat dict by path. Paths are relative, and use `/`."""

import hashlib
import os
import re
import stat
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

from .._codec import Json
from .._text import printable

CHUNK_SIZE = 4 * 2**20
# The pointers to the commit that is checked out in the folder, or else in a repository around it.
HEAD, OUTER_HEAD = "/HEAD", "/OUTER_HEAD"

_DIGESTS = re.compile(r"(?:[0-9a-f]{64})*")
_NAMES_SHOWN = 8


class Node(NamedTuple):
    """One path of a tree. Nothing is known of an `ignored` one's content.

    Attributes:
        size: For an ignored path it is the inode, by which the path is known again if a call moves it.
        content: For a file, the SHA-256 digests of its chunks, joined. For a link, its target. For an ignored file, its
            modification time. For a pointer, its value.
    """

    kind: Literal["file", "link", "folder", "ignored", "pointer"]
    mode: int = 0
    size: int = 0
    content: str = ""

    @property
    def chunks(self) -> list[str]:
        return [self.content[at : at + 64] for at in range(0, len(self.content), 64)] if self.kind == "file" else []


Tree: TypeAlias = dict[str, Node]
# The new node at each path that has changed, or `None` if it is gone.
Changes: TypeAlias = dict[str, Node | None]
ContentKey: TypeAlias = tuple[str, bool, str] | None

IGNORED = Node("ignored")
PLAIN_FOLDER = Node("folder", 0o755)


def pointer(path: str) -> str:
    """The key under which a tree has what one of git's files means, such as a branch's commit. No path is like it."""
    return f"/{path}"


def is_pointer(path: str) -> bool:
    return path.startswith("/")


def file_of(path: str) -> str:
    return path.removeprefix("/")


def is_ignored(node: Node | None) -> bool:
    return node is not None and node.kind == "ignored"


def node_of(content: bytes) -> tuple[Node, dict[str, bytes]]:
    """The node of a plain file with this content, and its chunks by digest."""
    chunks = [content[at : at + CHUNK_SIZE] for at in range(0, len(content), CHUNK_SIZE)]
    digests = [hashlib.sha256(chunk).hexdigest() for chunk in chunks]
    return Node("file", 0o644, len(content), "".join(digests)), dict(zip(digests, chunks, strict=True))


def content_key(node: Node | None) -> ContentKey:
    """What counts when two folders are compared. Checkouts of one commit differ in empty folders and in permissions."""
    if node is None or node.kind in ("folder", "ignored"):
        return None
    return node.kind, bool(node.mode & stat.S_IXUSR), node.content


def changes_between(old: Tree, new: Tree) -> Changes:
    changes: Changes = {path: node for path, node in new.items() if old.get(path) != node}
    if len(old) + sum(path not in old for path in changes) != len(new):
        changes |= dict.fromkeys(old.keys() - new.keys())
    return changes


def apply(tree: Tree, changes: Changes) -> None:
    for path, node in changes.items():
        if node is None:
            tree.pop(path, None)
        else:
            tree[path] = node


def with_parents(tree: Tree) -> Tree:
    """Return the tree with a folder above every path, so that nothing is ever written through a link."""
    parents = {above for path in tree if not is_pointer(path) for above in ancestors(path)}
    return tree | {path: PLAIN_FOLDER for path in parents if tree.get(path, IGNORED).kind != "folder"}


def ancestors(path: str) -> Iterator[str]:
    """The folders above a path, innermost first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def is_under(path: str, tops: Container[str]) -> bool:
    """Whether a path is one of `tops`, or lies in one."""
    return path in tops or any(above in tops for above in ancestors(path))


def chunks_of(nodes: Iterable[Node | None]) -> set[str]:
    return {digest for node in nodes if node for digest in node.chunks}


def encode(changes: Mapping[str, Node | None]) -> Json:
    return {path: node and list(node) for path, node in sorted(changes.items())}


def decode(encoded: Json) -> Changes:
    """The inverse of `encode`. Raises `ValueError` for anything that a scan cannot have found."""
    try:
        changes = {path: None if node is None else Node(*node) for path, node in (encoded or {}).items()}
        for path, node in changes.items():
            is_a_pointer = is_pointer(path) and (node is None or node.kind == "pointer")
            parts = (file_of(path) if is_a_pointer else path).split("/")
            if b"\0" in os.fsencode(path) or {"", ".", ".."} & set(parts):
                raise ValueError(f"the path {path!r} does not stay inside the folder")
            if node and not (_is_valid(node) and is_a_pointer == (node.kind == "pointer")):
                raise ValueError(f"the record of {path!r} is not that of a file, a folder or a link")
    except (AttributeError, TypeError) as error:
        raise ValueError("it is not a list of files") from error
    return changes


def _is_valid(node: Node) -> bool:
    if not (type(node.mode) is type(node.size) is int and 0 <= node.mode <= 0o777 and isinstance(node.content, str)):
        return False
    if node.kind == "file":
        return bool(_DIGESTS.fullmatch(node.content)) and len(node.chunks) == -(-node.size // CHUNK_SIZE)
    return node.kind in ("link", "folder", "ignored", "pointer") and b"\0" not in os.fsencode(node.content)


def named(paths: Iterable[str]) -> str:
    """Name some paths in a message, with git's own files last."""
    ordered = sorted(paths, key=lambda path: (".git" in path.split("/"), path))
    special = {HEAD: "git's HEAD commit", OUTER_HEAD: "the HEAD commit of the repository around the folder"}
    shown = (file_of(path) if "/.git/" in path else path for path in ordered[:_NAMES_SHOWN])
    names = [special.get(path) or f"`{printable(path)}`" for path in shown]
    return ", ".join(names) + (f" and {len(ordered) - len(names):,} more" if len(ordered) > len(names) else "")
