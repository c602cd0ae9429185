"""What the paths of git's own files tell. A repository is named by the path of its own folder, such as `.git`."""

import itertools
import re
from collections.abc import Collection, Container, Iterable

FOLDER = ".git"
PACKED_REFS = "packed-refs"
REF_TABLES = "reftable/tables.list"  # Where a repository has this, it stands for all the refs.

_SETTINGS = ("config", "config.lock", "config.worktree")
_BOOKKEEPING = re.compile(
    r"(modules/.+/)?((logs|objects|refs|reftable)/.*|.*\.lock"
    r"|index|packed-refs|info/refs|gc\.(log|pid)|COMMIT_EDITMSG|AUTO_MERGE|(FETCH_|ORIG_)?HEAD)",
    re.DOTALL,
)
_REFS = re.compile(r"(^|/)refs/(heads|tags|remotes|notes)/.*", re.DOTALL)
_SHA256_NAME = re.compile(r"[/-][0-9a-f]{62}[^/]*$")


def _inside(path: str) -> list[str] | None:
    parts = path.lower().split("/")  # Some file systems ignore case.
    return path.split("/")[parts.index(FOLDER) + 1 :] if FOLDER in parts else None


def is_own_file(path: str) -> bool:
    """Whether a path is a `.git`, of the folder's repository or of one within it, or lies in one."""
    return _inside(path) is not None


def is_private(path: str, *, is_folder: bool) -> bool:
    """Whether a path is a repository's settings or hooks, which may hold tokens and code. Submodules have their own."""
    parts = _REFS.sub(r"\1refs", "/".join(_inside(path) or ())).lower().split("/")  # A branch may have any name.
    if parts[0] != "modules":
        return any(part == "hooks" or part in _SETTINGS for part in parts)
    hooks = any(part == "hooks" and above != "modules" for above, part in itertools.pairwise(parts))
    return hooks or (parts[-1] in _SETTINGS and not is_folder)  # So may a submodule.


def is_bookkeeping(path: str) -> bool:
    """Whether git rewrites this file by itself, so that it differs between any two clones."""
    return bool(_BOOKKEEPING.fullmatch("/".join(_inside(path) or ())))


def is_link_file(path: str) -> bool:
    """Whether a file ties a worktree to its repository, or the other way round. It holds an absolute path."""
    inside = _inside(path)
    return inside == [] or (inside is not None and inside[-3::2] == ["worktrees", "gitdir"])


def is_ref(name: str) -> bool:
    """Whether a path within a repository is a branch, a tag, the stash or the like."""
    return (name.startswith("refs/") and not name.endswith(".lock")) or name == REF_TABLES


def repositories(folders: Iterable[str], tree: Container[str]) -> set[str]:
    """Find the repositories among some paths of a tree."""
    found = (path.removesuffix("/objects") for path in folders if path.endswith("/objects"))
    return {path for path in found if is_own_file(path) and f"{path}/HEAD" in tree}


def needed_settings(repository: str, tree: Collection[str]) -> bytes:
    """The `config` without which git cannot read a repository. It is empty for the oldest format."""
    objects = (path for path in tree if path.startswith(f"{repository}/objects/"))
    lines = b"\tobjectFormat = sha256\n" if any(map(_SHA256_NAME.search, objects)) else b""
    lines += b"\trefStorage = reftable\n" if f"{repository}/{REF_TABLES}" in tree else b""
    return lines and b"[core]\n\trepositoryFormatVersion = 1\n[extensions]\n" + lines
