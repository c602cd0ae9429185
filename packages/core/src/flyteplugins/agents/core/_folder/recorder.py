"""A run's folder while an attempt has it: takes captures, and carries out restores."""

import contextlib
import itertools
import os
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from pathlib import Path

from .._flyte.private import run_in_thread
from .._journal.choice import store_flag
from .._journal.protocol import Store
from .._records.entries import Captured, Entry, RestoreStarted
from .._text import logger, printable
from . import content, git, tree
from .heartbeat import Heartbeat
from .history import Capture, History, Steps, call_of
from .ignore import Rules
from .judge import Comparison
from .locks import WriterQueue
from .plan import Plan
from .restore import restore
from .scan import Scanner, Snapshot
from .settings import Folder, root_of
from .tree import Changes, Tree

_TRIES = 5


class Recorder:
    """Captures and restores one run's folder. The caller of a method that scans or writes must hold `writers`.

    Attributes:
        tree: The folder as the captures have it, without the captures that were dropped.
        postponed: As in `History.postponed`.
        when_live: The callbacks to await before the attempt's first live step.
        changed_since_end: The paths that were changed after the run had finished, and before this attempt.
    """

    def __init__(
        self,
        folder: Folder,
        history: History,
        *,
        store: Store,
        run_id: str,
        generation: int,
        write: Callable[[Entry], Awaitable[object]],
        store_folders: Iterable[Path],
    ) -> None:
        self.root = root_of(folder)
        self.store = store
        self.run_id = run_id
        self.history = history
        self.tree = history.tree()
        self.postponed = history.postponed()
        self.when_live: list[Callable[[], Awaitable[None]]] = []
        self.changed_since_end: set[str] = set()
        self.writers = WriterQueue()
        self.heartbeat = Heartbeat(store, run_id)
        self._generation = generation
        self._write = write
        self._rules = Rules(self.root, folder.ignore, store_folders)
        self._scanner = Scanner(self.root, self._rules, folder.max_bytes)
        self._last_root = history.roots[-1:]

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Hold `writers` for the length of a block."""
        await self.writers.acquire(token := object())
        try:
            yield
        finally:
            self.writers.release(token)

    async def scan(self) -> Snapshot:
        return await run_in_thread(self._scanner.scan)

    async def compare(self, dropped: Collection[int] = (), history: History | None = None) -> Comparison:
        found = await self.scan()
        return await run_in_thread(lambda: Comparison(found, history or self.history, self._rules, dropped))

    async def capture(
        self,
        steps: Steps = (),
        *,
        only: Collection[str] | None = None,
        dropped: Collection[int] = (),
        postponed: Collection[int] = (),
        repeats: Collection[int] = (),
    ) -> tuple[Changes, Changes]:
        """Record what has changed, as the work of `steps`. Return the old nodes and the new ones.

        With `only`, other paths are left for the next capture. For the other arguments, see `Captured`.
        """
        base = self.history.tree(dropped) if dropped else self.tree
        changes = await self._store_changes(base, only)
        before = {path: base.get(path) for path in changes}
        moved = self._last_root != [str(self.root)]
        is_redone = any(one.entry.generation < self._generation for one in self.history.captures[-1:])
        if changes or dropped or repeats or moved or is_redone or self.history.unfinished:
            entry = Captured(
                path=call_of(steps),
                generation=self._generation,
                number=len(self.history.captures) + 1,
                steps=[list(step) for step in steps] or None,
                root=str(self.root) if moved else None,
                dropped=sorted(dropped) or None,
                postponed=sorted(postponed) or None,
                repeats=sorted(repeats) or None,
                changes=tree.encode(changes),
            )
            # First, because the entry is written even if this task is cancelled.
            self.history.add_capture(Capture(entry, steps, changes))
            tree.apply(base, changes)
            self.tree, self._last_root = base, [str(self.root)]
            if postponed or repeats:
                self.postponed = self.history.postponed()
            await self._write(entry)
        return before, changes

    async def _store_changes(self, base: Tree, only: Collection[str] | None) -> Changes:
        for number in itertools.count(1):
            changes = await run_in_thread(lambda: tree.changes_between(base, self._scanner.scan().tree))
            if only is not None:
                changes = {path: node for path, node in changes.items() if path in only}
            try:
                await content.save(self.store, self.run_id, self.root, changes)
                break
            except content.ChangedMeanwhileError:
                if number == _TRIES:
                    raise
        return changes

    async def restore(
        self, comparison: Comparison, paths: Collection[str], moves: Mapping[str, str] | None = None
    ) -> None:
        """Set some paths to the comparison's target, after storing what would be lost. Take a capture afterwards.

        For `moves`, see `Plan`.
        """
        moved = dict(moves or {})
        paths = [path for path in paths if not tree.is_under(path, moved)]
        found, plan = comparison.found, comparison.plan(paths)
        plan.moves = moved
        if not (plan.changes or plan.moves):
            return
        await self._relink_worktrees(plan)
        replaced: Changes = {path: found.tree[path] for path in plan.changes if path in found.tree}
        rescued = comparison.to_rescue(replaced)
        await content.save(self.store, self.run_id, self.root, {path: replaced[path] for path in rescued})
        work = {path for path in rescued if not git.is_bookkeeping(path)}
        entry = RestoreStarted(replaced=tree.encode(replaced), rescued=rescued or None, spares_run=bool(work))
        await self._write(entry)
        self.history.add(entry)
        if rescued and (named := work | comparison.unknown_pointers(paths)):
            logger.warning(
                "Restoring the files of run %r overwrites or deletes %s. They were stored first. To get them back: "
                "flyte agents files %s --at rescue-%d --output DIR%s",
                *(self.run_id, tree.named(named), printable(shlex.quote(self.run_id))),
                *(len(self.history.rescues), store_flag(self.store)),
            )
        await restore(self.store, self.root, found, plan)

    async def _relink_worktrees(self, plan: Plan) -> None:
        """A worktree within a folder that has moved must not commit to the repository in the old place."""
        links = {path: node for path, node in plan.changes.items() if git.is_link_file(path)}
        pieces = [piece for piece in content.pieces_of(links) if piece.is_last and not piece.offset]
        stored = await content.load(self.store, pieces) if pieces else {}
        for piece in pieces:
            label, slash, path = os.fsdecode(stored[piece.digest]).partition("/")
            roots = [root for root in self.history.roots if f"/{path}".startswith(f"{root}/")]
            if slash and label in ("", "gitdir: ") and roots:
                rest = f"/{path}".removeprefix(max(roots, key=len))
                plan.write(piece.path, os.fsencode(f"{label}{self.root}{rest}"))
