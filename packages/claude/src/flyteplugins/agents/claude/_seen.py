"""Keep the CLI's guard against overwriting a file that has changed since the model saw it.

The CLI remembers those files only in its process. A new one never makes the finished edits, and makes the finished
reads again, of whatever the files hold by then. So each call records a digest of its file, and we check that instead.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from flyteplugins.agents.core.adapter import Json

from . import _cli
from ._calls import Step


@dataclass(frozen=True)
class _Version:
    """A file as the model last saw it. `replayed` says that this CLI does not know that version."""

    digest: str
    written: bool
    replayed: bool


def file_of(event: Json) -> Path | None:
    """Return the file that the call in a hook's event reads or edits, if it is a call of that kind."""
    if event["tool_name"] not in (_cli.READ_TOOL, *_cli.WRITING_TOOLS):
        return None
    names = (event["tool_input"].get(argument) for argument in _cli.EDITED_FILE)
    return next((Path(event["cwd"], name).expanduser().resolve() for name in names if isinstance(name, str)), None)


class SeenFiles:
    """The files that one conversation has read or written. Names are recorded relative to `root`, which may move."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._versions: dict[Path, _Version] = {}

    def learn_from(self, steps: Iterable[Step]) -> None:
        """Take what the finished calls of a turn have recorded."""
        for step in steps:
            for name, digest in step.recorded("seen", {}).items():
                written = step.call.name in _cli.WRITING_TOOLS
                self._versions[self._root / name] = _Version(digest, written, step.was_finished)
            for name, digest in step.recorded("rewritten", {}).items():
                if known := self._versions.get(self._root / name):
                    self._versions[self._root / name] = replace(known, digest=digest)

    async def has_changed(self, file: Path) -> bool:
        """Whether the file is no longer as a replayed call saw it."""
        known = self._versions.get(file)
        return bool(known and known.replayed and (await _digests([file])).get(file, known.digest) != known.digest)

    async def intact(self) -> dict[Path, str]:
        """Return the files that are as the model wrote them. The CLI lets its commands change these unnoticed."""
        now = await _digests([file for file, known in self._versions.items() if known.written])
        return {file: digest for file, digest in now.items() if digest == self._versions[file].digest}

    async def to_record(self, file: Path | None, intact: dict[Path, str]) -> dict[str, Json]:
        """Return what to record with a call that has read or edited `file`, or may have changed the `intact` files."""
        now = await _digests([file] if file else list(intact))
        changed = {self._name(path): digest for path, digest in now.items() if digest != intact.get(path)}
        return {"seen" if file else "rewritten": changed} if changed else {}

    def _name(self, file: Path) -> str:
        return str(file.relative_to(self._root) if file.is_relative_to(self._root) else file)


async def _digests(files: list[Path]) -> dict[Path, str]:
    def read() -> dict[Path, str]:
        found = {}
        for file in files:
            with contextlib.suppress(OSError):
                if file.is_file():
                    with file.open("rb") as content:
                        found[file] = hashlib.file_digest(content, "sha256").hexdigest()[:16]
        return found

    return await asyncio.to_thread(read) if files else {}
