"""What `folder=` takes."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from .._errors import ConfigError


@dataclass(frozen=True)
class Folder:
    """A folder whose files are recorded with a run, and put back when the run is resumed.

    Attributes:
        path: The folder. It may be another one in each attempt.
        ignore: Patterns in gitignore syntax, for files that are never stored, restored or deleted. They take the place
            of the folder's own `.gitignore` files. `.env*` is always ignored, unless a pattern such as `!.env.example`
            says otherwise.
        max_bytes: The run stops if the files that are not ignored are larger than this.

    Example:
        ```py
        await run_agent(prompt, folder=Folder("repo", ignore=["node_modules/", "*.log"]), run_id="fix-17")
        ```
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    ignore: Sequence[str] | None = None
    max_bytes: int = 2**30

    def __post_init__(self) -> None:
        path: object = os.fspath(self.path) if isinstance(self.path, os.PathLike) else self.path
        if not (isinstance(path, str) and path and "\0" not in path):
            raise ConfigError(f'folder= takes the path of a folder, such as "repo" or ".", not {self.path!r}.')
        patterns: object = () if self.ignore is None else self.ignore
        if not (isinstance(patterns, list | tuple) and all(isinstance(pattern, str) for pattern in patterns)):
            raise ConfigError(f'ignore= takes a list of gitignore patterns, such as ["*.log"], not {self.ignore!r}.')
        if self.ignore is not None:
            object.__setattr__(self, "ignore", tuple(self.ignore))
        if type(self.max_bytes) is not int or self.max_bytes < 1:
            raise ConfigError(f"max_bytes= takes a whole number of bytes, from 1, not {self.max_bytes!r}.")


def as_folder(given: Folder | str | os.PathLike[str]) -> Folder:
    return given if isinstance(given, Folder) else Folder(given)


def root_of(folder: Folder) -> Path:
    return Path(folder.path).expanduser().resolve()
