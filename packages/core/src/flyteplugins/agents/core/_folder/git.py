"""What we need to know about git's own files. They are read directly, so git need not be installed."""

import os
from dataclasses import dataclass
from pathlib import Path

FOLDER = ".git"
_SETTINGS = ("config", "config.lock", "config.worktree", "hooks")
_BOOKKEEPING = ("index", "index.lock", "logs", "objects", "COMMIT_EDITMSG", "FETCH_HEAD", "HEAD", "ORIG_HEAD")


def _inside(path: str) -> list[str] | None:
    parts = path.lower().split("/")  # Some file systems ignore case.
    return path.split("/")[parts.index(FOLDER) + 1 :] if FOLDER in parts else None


def is_own_file(path: str) -> bool:
    """Whether a path is a `.git`, of the folder's repository or of one within it, or lies in one."""
    return _inside(path) is not None


def is_private(path: str) -> bool:
    """Whether a path is a repository's settings or hooks, which may hold tokens and code. Submodules have their own."""
    for part in _inside(path) or ():
        if part in ("refs", "logs"):  # A branch may have any name.
            return False
        if part.lower() in _SETTINGS:
            return True
    return False


def is_object(path: str) -> bool:
    return "objects" in (_inside(path) or ())


def is_ref(path: str) -> bool:
    return (_inside(path) or [])[:1] in (["refs"], ["HEAD"])


def is_bookkeeping(path: str) -> bool:
    """Whether git rewrites this file by itself, so that it differs between any two clones."""
    return (_inside(path) or [""])[0] in _BOOKKEEPING


@dataclass(frozen=True)
class Head:
    """The commit that is checked out, the files that say so, and the path that its branch has in a tree."""

    commit: str
    files: list[Path]
    ref: str = ""


def read_head(root: Path) -> Head | None:
    """Return `None` unless `root` is the top of a repository that has a commit."""
    own = root / FOLDER
    if pointer := _text(own):  # A worktree or a submodule.
        own = root / pointer.removeprefix("gitdir: ")
    head = _text(own / "HEAD")
    if not head.startswith("ref: "):
        return Head(head, [own / "HEAD"]) if head else None
    shared, ref = own / _text(own / "commondir"), head.removeprefix("ref: ")
    if commit := _text(shared / ref):
        return Head(commit, [own / "HEAD", shared / ref], f"{FOLDER}/{ref}")
    packed = (line.partition(" ") for line in _text(shared / "packed-refs").splitlines())
    commit = next((commit for commit, _, name in packed if name == ref), "")
    return Head(commit, [own / "HEAD", shared / "packed-refs"]) if commit else None


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).replace("\0", "").strip() if path.is_file() else ""
    except OSError:  # If the file is in the folder, the scan reports it.
        return ""
