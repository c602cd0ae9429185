"""What a folder holds at one moment, as a flat dict by path. Paths are relative, and use `/`."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

from .._codec import Json
from .._text import printable

CHUNK_SIZE = 4 * 2**20
# The commit that git's HEAD names is kept in a tree under this key, which no file can have.
HEAD = "/HEAD"

_DIGESTS = re.compile(r"(?:[0-9a-f]{64})*")
_NAMES_SHOWN = 8


class Node(NamedTuple):
    """One path of a tree. Of an `ignored` one, only the name is known.

    Attributes:
        content: For a file, the SHA-256 digests of its chunks, joined. For a link, its target.
    """

    kind: Literal["file", "link", "folder", "ignored", "commit"]
    mode: int = 0
    size: int = 0
    content: str = ""

    @property
    def chunks(self) -> list[str]:
        return [self.content[at : at + 64] for at in range(0, len(self.content), 64)] if self.kind == "file" else []


Tree: TypeAlias = dict[str, Node]
# The new node at each path that has changed, or `None` if it is gone.
Changes: TypeAlias = dict[str, Node | None]
Essence: TypeAlias = tuple[str, bool, str] | None

IGNORED = Node("ignored")
PLAIN_FOLDER = Node("folder", 0o755)


def essence(node: Node | None) -> Essence:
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
    parents = {above for path in tree if path != HEAD for above in ancestors(path)}
    return tree | {path: PLAIN_FOLDER for path in parents if tree.get(path, IGNORED).kind != "folder"}


def ancestors(path: str) -> Iterator[str]:
    """The folders above a path, innermost first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def chunks_of(nodes: Iterable[Node | None]) -> set[str]:
    return {digest for node in nodes if node for digest in node.chunks}


def encode(changes: Mapping[str, Node | None]) -> Json:
    return {path: node and list(node) for path, node in sorted(changes.items())}


def decode(encoded: Json) -> Changes:
    """The inverse of `encode`. Raises `ValueError` for anything that a scan cannot have found."""
    try:
        changes = {path: None if node is None else Node(*node) for path, node in (encoded or {}).items()}
        for path, node in changes.items():
            if path != HEAD and (b"\0" in os.fsencode(path) or {"", ".", ".."} & set(path.split("/"))):
                raise ValueError(f"the path {path!r} does not stay inside the folder")
            if node and not (_is_valid(node) and (path == HEAD) == (node.kind == "commit")):
                raise ValueError(f"the record of {path!r} is not that of a file, a folder or a link")
    except (AttributeError, TypeError) as error:
        raise ValueError("it is not a list of files") from error
    return changes


def _is_valid(node: Node) -> bool:
    if not (type(node.mode) is type(node.size) is int and 0 <= node.mode <= 0o777 and isinstance(node.content, str)):
        return False
    if node.kind == "file":
        return bool(_DIGESTS.fullmatch(node.content)) and len(node.chunks) == -(-node.size // CHUNK_SIZE)
    return node.kind in ("link", "folder", "ignored", "commit") and b"\0" not in os.fsencode(node.content)


def named(paths: Iterable[str]) -> str:
    """Name some paths in a message, with git's own files last."""
    ordered = sorted(paths, key=lambda path: (".git" in path.split("/"), path))
    names = ["git's HEAD commit" if path == HEAD else f"`{printable(path)}`" for path in ordered[:_NAMES_SHOWN]]
    return ", ".join(names) + (f" and {len(ordered) - len(names):,} more" if len(ordered) > len(names) else "")
