"""Undoing what a call had changed by the time that it was interrupted."""

from collections.abc import Collection
from dataclasses import dataclass

from .._flyte.private import run_in_thread
from .._folder import git, tree
from .._folder.blame import Blame
from .._folder.heartbeat import Writing
from .._folder.judge import Comparison, Verdict
from .._folder.recorder import Recorder
from .._text import logger


@dataclass(frozen=True)
class Interruption:
    """A call's last heartbeat, and what a comparison with the captures that are not `dropped` blames it for."""

    folder: Recorder
    writing: Writing
    dropped: Collection[int]
    comparison: Comparison
    blame: Blame

    @classmethod
    async def of(cls, folder: Recorder, writing: Writing, dropped: Collection[int], now: Comparison) -> "Interruption":
        blame = await run_in_thread(lambda: Blame(writing, folder.root, now.found, now.target, now.differing))
        return cls(folder, writing, dropped, now, blame)

    async def roll_back(self, verdict: Verdict) -> None:
        """Restore all that the verdict says, and warn of what may be left of the call."""
        await self.folder.restore(self.comparison, verdict.restore, self.blame.moves)
        if verdict.restore:
            await self._roll_back_hidden()
        for paths, outcome in (
            (self.blame.unsure & verdict.restore, "put back"),
            (self.blame.unsure - verdict.restore - verdict.kept, "left as they are"),
        ):
            if paths:
                logger.warning(
                    "It cannot be told whether the interrupted call of run %r, or somebody since, has changed or "
                    "deleted %s. These were %s.",
                    *(self.folder.run_id, tree.named(paths), outcome),
                )
        if left := await run_in_thread(lambda: self._folders_left(verdict)):
            logger.warning(
                "The interrupted call of run %r had made %s. These stay, because they hold files that are ignored or "
                "somebody's, so the call will find them there when it runs again.",
                *(self.folder.run_id, tree.named(left)),
            )

    async def _roll_back_hidden(self) -> None:
        """The call may have changed a file and then ignored it. That shows once the rest is rolled back."""
        first = self.comparison
        ignored = (path for path, node in first.found.tree.items() if tree.is_ignored(node))
        if hidden := {path for path in ignored if not tree.is_ignored(first.target.get(path))}:
            second = await self.of(self.folder, self.writing, self.dropped, await self.folder.compare(self.dropped))
            paths = {path for path in second.blame.calls if tree.is_under(path, hidden)}
            await self.folder.restore(second.comparison, paths)

    def _folders_left(self, verdict: Verdict) -> set[str]:
        made = (verdict.restore & self.blame.calls) - self.comparison.target.keys()
        tops = (path for path in made if path.rpartition("/")[0] not in made and not git.is_own_file(path))
        return {path for path in tops if not tree.is_pointer(path) and (self.folder.root / path).is_dir()}
