"""`Runs.watch`: a run's recorded events and its live text, until it ends."""

import time
import zlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace

from .._codec import digest
from .._errors import NotFoundError
from .._events import AgentEvent
from .._journal import signals
from .._journal.protocol import Store
from .._journal.watchers import TextPiece, text_folder
from .._records.entries import Entry
from .._records.paths import StepPath
from .._records.state import Ending
from .cursors import Cursors, Marks, Move, apply
from .follow import Follower, Numbered
from .info import RunStatus
from .tree import get_run, load_tree, locate

_TEXT_POLL_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 5
_POLLS_BETWEEN_CHECKS = 20  # How often to check that an idle run has not been deleted.
_SECONDS_TO_CANCEL = 3  # How long `Runs.cancel` may take to go from one nested run to the next.


async def watch(store: Store, run_id: str, after: str | None) -> AsyncGenerator[AgentEvent, None]:
    found = await get_run(store, run_id)
    outermost, _ = await locate(store, found.state)
    cursors = Cursors(store, found.state, outermost)
    watcher = _Watcher(store, run_id, outermost, {} if after is None else await cursors.resume(after))
    with signals.listening((store.location, run_id), text_folder(outermost)) as bell:
        while True:
            began = time.monotonic()
            news = await watcher.poll()
            took = time.monotonic() - began
            for (event, _), cursor in zip(news, await cursors.after_each([move for _, move in news]), strict=True):
                yield replace(event, cursor=cursor)
            if watcher.is_over:
                return
            # A poll of many open runs is slow, and must not take up the process when it finds nothing.
            await bell.wait(max(watcher.pause, 0 if news else min(4 * took, _LONGEST_PAUSE_SECONDS)))


class _Watcher:
    """Finds the events that lie beyond a position, and how each of them moves it.

    Attributes:
        pause: How many seconds to wait before the next poll.
    """

    def __init__(self, store: Store, run_id: str, outermost: str, marks: Marks) -> None:
        self.is_over = False
        self.pause = 0.0
        self._store = store
        self._marks = marks
        self._family: dict[str, Follower] = {}
        self._root = Follower(store, run_id, self._family)
        self._folder = text_folder(outermost)
        self._pieces: dict[str, TextPiece] = {}
        self._end: list[Numbered] = []
        self._polls = 0
        self._changed_at = time.monotonic()

    async def poll(self) -> list[tuple[AgentEvent, Move]]:
        root, is_local = self._root, not signals.is_remote(self._store)
        length, last = root.state.length, root.last_entry
        # Text is read before the logs, so that they have everything that came before it.
        if reads_text := is_local and root.state.ending is None:
            await self._read_pieces()
        found, now = await root.read(), time.monotonic()
        self._polls += 1
        if root.state.length > length or last is None or self._polls % _POLLS_BETWEEN_CHECKS == 0:
            await self._check_still_stored(length, last)
        self._changed_at = now if found else self._changed_at
        found = self._with_end_held_back(found)
        if self._end and await self._has_ended():
            self.is_over = True
            found = [*found, *self._end] if self._is_unseen(self._end[0]) else []
        news = [pair for one in found if self._is_unseen(one) for pair in self._recorded(one)]
        if is_live := is_local and root.state.ending is None and not self.is_over:
            news += self._live_text()
        self.pause = _TEXT_POLL_SECONDS if is_live else signals.poll_seconds(self._store)
        if root.has_more or (is_live and not reads_text):
            self.pause = 0
        return news

    async def _check_still_stored(self, length: int, last: Entry | None) -> None:
        """Check that the log still has the entry that was its last, when it had this length."""
        state = self._root.state
        again = (await self._store.read(state.id, after=length - 1)).entries if last else []
        if not state.length or (last and not (again and again[0].time == last.time)):
            raise NotFoundError(f"Run {state.id!r} was deleted from {self._store.location} while it was being watched.")

    def _with_end_held_back(self, found: list[Numbered]) -> list[Numbered]:
        """Keep the run's own `agent_end` for the last, unless another event of the run follows it."""
        root = self._root
        if self._end and self._end[0].number < root.count:
            found, self._end = [*self._end, *found], []
        if found and (last := found[-1]).event.type == "agent_end" and last.event.run_id == root.state.id:
            found, self._end = found[:-1], [last]
        return found

    async def _has_ended(self) -> bool:
        state = self._root.state
        if state.cancelled:  # Its nested runs are cancelled after it.
            left = any(one.state.length and not one.state.has_ended for one in self._family.values())
            return not left or time.monotonic() > self._changed_at + _SECONDS_TO_CANCEL
        if state.finished or state.ending is not Ending.RAISED:
            return state.finished
        if state.job:
            return state.job.due is None
        return (await load_tree(self._store, state.id, summary=True)).status is RunStatus.FAILED

    def _is_unseen(self, one: Numbered) -> bool:
        return one.number > int(self._marks.get(_run_key(one.event.run_id), 0))

    def _recorded(self, one: Numbered) -> Iterator[tuple[AgentEvent, Move]]:
        event = one.event
        move: Move = {_run_key(event.run_id): str(one.number)}
        if event.type == "turn_end":
            yield from self._text(event, event.data["model"], event.data["text"], event.data["seconds"])
            move[_turn_key(event)] = None
        yield self._moved(event, move)

    async def _read_pieces(self) -> None:
        records, known = self._store.records, self._pieces
        names = await records.names(self._folder)
        if unread := [name for name in names if name not in known]:
            known |= {name: TextPiece(**value) for name, value in (await records.read(self._folder, unread)).items()}
        self._pieces = {name: known[name] for name in names if name in known}

    def _live_text(self) -> Iterator[tuple[AgentEvent, Move]]:
        turns: dict[tuple[str, str], list[TextPiece]] = {}
        for piece in self._pieces.values():
            before = turns.get(key := (piece.run_id, piece.path))
            if piece.offset == 0:
                turns[key] = [piece]
            elif before and piece.offset == before[-1].offset + len(before[-1].text):
                before.append(piece)
        for (run_id, path), pieces in turns.items():
            run = self._family.get(run_id)
            if run and run.state.ending is None and run.state.attempts == pieces[0].attempt and path not in run.turns:
                yield from self._text(run.event("text_delta", path), pieces[0].model, "".join(p.text for p in pieces))

    def _text(self, like: AgentEvent, model: str, text: str, seconds: float = 0) -> Iterator[tuple[AgentEvent, Move]]:
        """Bring a turn's text up to date. If the watcher has had text that this does not start with, start anew."""
        key, turn = _turn_key(like), StepPath(like.path).turn_number
        given = int(self._marks.get(key, "0").partition("-")[0])
        if self._marks.get(key) != _text_mark(text[:given]):
            start = replace(like, type="turn_start", data={"turn": turn, "model": model}, time=like.time - seconds)
            yield self._moved(start, {key: _text_mark("")})
            given = 0
        if rest := text[given:]:
            delta = replace(like, type="text_delta", data={"turn": turn, "text": rest})
            yield self._moved(delta, {key: _text_mark(text)})

    def _moved(self, event: AgentEvent, move: Move) -> tuple[AgentEvent, Move]:
        apply(self._marks, move)
        return event, move


def _run_key(run_id: str) -> str:
    return digest(run_id, 12)


def _turn_key(event: AgentEvent) -> str:
    return digest([event.run_id, event.path], 12)


def _text_mark(text: str) -> str:
    return f"{len(text)}-{zlib.crc32(text.encode(errors='surrogatepass')):x}"
