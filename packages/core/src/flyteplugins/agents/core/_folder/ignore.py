"""Which paths are left out."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._errors import ConfigError
from . import git
from .tree import ancestors

FILE_NAME = ".gitignore"
_SECRETS = ".env*"


@dataclass(frozen=True)
class _Line:
    regex: re.Pattern[str]
    ignores: bool
    only_folders: bool


def _compile(line: str) -> list[_Line]:
    """Return a line's pattern, if it has one. Raises `ValueError` if it is malformed.

    pathspec's expressions also match whatever is below a match. Git decides on each folder first, and so do we. So the
    line is made to end in a name, and then a full match of its expression is a match of the path itself.
    """
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern  # Most programs never need it.

    only_folders = line.rstrip(" ").endswith("/")
    line = line.rstrip(" ").removesuffix("/") if only_folders else line
    line = re.sub(r"(^!?|/)\*\* *$", r"\1**/*", line)
    pattern = GitIgnoreSpecPattern(re.sub(r"(^!?|/)\* *$", r"\1?*", line))
    if pattern.regex is None or pattern.include is None:
        return []
    return [_Line(re.compile(pattern.regex.pattern, re.DOTALL), pattern.include, only_folders)]


@dataclass(frozen=True)
class Patterns:
    """The lines of one ignore file. They apply to the paths that start with `prefix`."""

    prefix: str
    lines: tuple[_Line, ...]

    @classmethod
    def of_file(cls, prefix: str, content: bytes) -> "Patterns":
        lines: list[_Line] = []
        for line in content.removeprefix(codecs.BOM_UTF8).splitlines():
            with contextlib.suppress(ValueError, re.error):  # Git also passes over a line that it cannot read.
                lines += _compile(os.fsdecode(line))
        return cls(prefix, tuple(lines))

    @classmethod
    def everything(cls) -> "Patterns":
        return cls.of_file("", b"*")

    def verdict(self, path: str, *, is_folder: bool) -> bool | None:
        """Whether the last line that matches ignores the path, or `None` if no line matches."""
        name = path.removeprefix(self.prefix)
        for line in reversed(self.lines):
            if (is_folder or not line.only_folders) and line.regex.fullmatch(name):
                return line.ignores
        return None


class Rules:
    """What a run ignores, apart from the `.gitignore` files that a scan finds.

    Args:
        root: The folder.
        patterns: The user's `ignore=` patterns, or `None` to obey `.gitignore` files.
        stores: The folders that hold the journal.
    """

    def __init__(self, root: Path, patterns: Sequence[str] | None, stores: Iterable[Path]) -> None:
        lines: list[_Line] = []
        for line in (_SECRETS, *(patterns or ())):
            try:
                lines += _compile(line)
            except (ValueError, re.error) as error:
                raise ConfigError(f"ignore= has {line!r}, which is not a gitignore pattern.") from error
        self.reads_gitignore = patterns is None
        self._own = Patterns("", tuple(lines))
        self._stores = {store.relative_to(root).as_posix() for store in stores if store.is_relative_to(root)}
        if "." in self._stores:
            raise ConfigError(f"folder= names {root}, which is the journal's own folder. Keep the two apart.")

    def ignores(self, path: str, found: Sequence[Patterns] = (), *, is_folder: bool) -> bool:
        """Decide on a path whose folder is not ignored. `found` are the ignore files above it, outermost first."""
        if path in self._stores:
            return True
        if git.is_own_file(path):  # Patterns such as `logs/` and `*.pack` are not meant for these.
            if path.rpartition("/")[2] != git.FOLDER:
                return git.is_private(path, is_folder=is_folder)
            if path == git.FOLDER and not is_folder:  # It points to a place on this machine.
                return True
            found = ()
        verdicts = (patterns.verdict(path, is_folder=is_folder) for patterns in (self._own, *reversed(found)))
        return next((verdict for verdict in verdicts if verdict is not None), False)

    def forbids(self, path: str, *, is_folder: bool) -> bool:
        """Whether a recorded path must not be restored, whatever the folder's `.gitignore` files say today."""
        above = (self.ignores(folder, is_folder=True) for folder in ancestors(path))
        return self.ignores(path, is_folder=is_folder) or any(above)
