"""The guard for a run that edits files without `folder=`: a retry must not tell the model of a missing edit."""

import contextlib
import itertools
from collections.abc import Iterable
from pathlib import Path

from .._codec import digest
from .._errors import drift_error
from .._flyte.private import run_in_thread
from .._folder import git
from .._folder.recorder import Recorder
from .._folder.scan import read_node
from .._folder.stamps import MODE, FileCache
from .._folder.tree import Node, content_key, named
from .._records.state import RunState
from .._text import logger
from .options import RunOptions

_MISSING = ""
_SAMPLE = 100


class EditedFiles:
    """The files that a run's calls are known to edit.

    Each later call records how it changed them too, since a command may undo an edit or delete its file.

    Attributes:
        base: The folder that the calls work in. Names within it are recorded relative to it, so that it may move.
        versions: A digest of each file, as the log has it so far.
    """

    def __init__(self) -> None:
        self.base: Path | None = None
        self.versions: dict[Path, str] = {}
        self._is_checked = False
        self._cache = FileCache[str]()

    async def watch(self, paths: Iterable[Path]) -> None:
        """Note what these files are like, before a call edits them."""
        if new := [path for path in paths if path not in self.versions]:
            self.versions |= await run_in_thread(lambda: {path: self._version(path) for path in new})

    async def changes(self) -> dict[str, list[str]] | None:
        """Return the old and the new digest of each file that has changed since this was last called."""
        now, base = await self._read(list(self.versions)), self.base or Path.cwd()
        changed = {path: [self.versions[path], new] for path, new in now.items() if new != self.versions[path]}
        self.versions |= now
        names = {path: path.relative_to(base) if path.is_relative_to(base) else path for path in changed}
        return {str(names[path]): versions for path, versions in changed.items()} or None

    async def check(self, run_id: str, state: RunState, options: RunOptions) -> None:
        """Before the first live step, raise if a recorded edit is missing from its file."""
        if self._is_checked or not state.edits:
            self._is_checked = True
            return
        recorded = self.recorded(state)
        now = await self._read(recorded)
        differing = {
            str(path): now[path] in versions for path, versions in recorded.items() if now[path] != versions[-1]
        }
        undone = [path for path, is_earlier in differing.items() if is_earlier]
        if undone and not (options._accepts_drift or options.on_drift == "rerun"):
            raise drift_error(
                f"Run {run_id!r} has edited {named(undone)}, but those edits are not there, and the model would be "
                "told that they are.",
                "Resume where the edited files are, or start a new run with folder=, which records the files and "
                'restores them. To go on all the same, pass on_drift="continue".',
            )
        if differing and not self._is_checked:
            logger.warning(
                "Run %r has edited %s, which differ now. With folder=, its files would be recorded and restored.",
                *(run_id, named(differing)),
            )
        self.versions, self._is_checked = now | self.versions, True

    async def warn_if_missing(self, run_id: str, state: RunState) -> None:
        """For a run that was replayed to its end. This is no error, since later code may have undone the edits."""
        if self._is_checked or not state.edits:
            return
        recorded = self.recorded(state)
        now = await self._read(recorded)
        if undone := [str(path) for path, was in recorded.items() if now[path] != was[-1] and now[path] in was]:
            logger.warning(
                "Run %r has edited %s, but those edits are not there, and a replay does not make them again. "
                "With folder=, its files would be recorded and restored.",
                *(run_id, named(undone)),
            )

    def recorded(self, state: RunState) -> dict[Path, list[str]]:
        """Every version that the log has of each file, oldest first."""
        return {(self.base or Path.cwd()) / name: versions for name, versions in state.edits.items()}

    def take_over(self, first_versions: dict[Path, str]) -> None:
        """Watch what a nested run has edited, since a retry skips that run once the call around it has finished."""
        self.versions = first_versions | self.versions

    async def _read(self, paths: Iterable[Path]) -> dict[Path, str]:
        return await run_in_thread(lambda: {path: self._version(path) for path in paths})

    def _version(self, path: Path) -> str:
        with contextlib.suppress(OSError, ValueError):
            return self._cache.get(path, lambda stamp: _version_of(read_node(path.resolve(), stamp[MODE])))
        return _MISSING


def _version_of(node: Node | None) -> str:
    return digest(node.content, 16) if node and node.kind == "file" else _MISSING


def first_versions(folder: Recorder) -> dict[Path, str]:
    """Some of the files that a run has changed in its folder, as they were at its start."""
    start = folder.history.captures[0].changes if folder.history.captures else {}
    changed = (path for path, node in folder.tree.items() if node.kind == "file" and not git.is_own_file(path))
    changed = (path for path in changed if content_key(start.get(path)) != content_key(folder.tree[path]))
    return {folder.root / path: _version_of(start.get(path)) for path in itertools.islice(changed, _SAMPLE)}
